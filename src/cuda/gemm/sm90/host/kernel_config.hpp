// One way of running a problem on the Hopper body, its name, and the sizes that follow from it.
#pragma once

#include <string>
#include <string_view>

#include "cuda/gemm/scheduler/persistent.hpp"
#include "cuda/gemm/sm90/host/can_implement.hpp"
#include "cuda/gemm/sm90/tile.hpp"

namespace tilewright::hopper {

inline constexpr int kOpen = -1;  ///< a setting that the planner has yet to fill in

struct KernelConfig {
  int tile = 0;  ///< index into kTiles
  int cluster_p = 1, cluster_q = 1, cluster_k = 1;
  int splits = 1;  ///< of k, through the workspace
  int stages = kOpen;
  int band = kOpen;
  int blocks = kOpen;  ///< the most that are launched, unless clusters split k
  int prefetch = kOpen;
  int lead = kOpen;
  int streams = kOpen;  ///< 1 if the weights should be the first to leave L2
  int width = kOpen;    ///< at most the tile's, which it is if open

  [[nodiscard]] int cluster_size() const { return cluster_p * cluster_q * cluster_k; }
};

/// "<rows>x<width>[-trait]...[,setting=value]...", such as "128x256,p=2". Open settings are left out.
std::string name_of(const KernelConfig& choice);

/// Throws std::invalid_argument.
KernelConfig parse_choice(std::string_view name);

struct DerivedSizes {
  Tile tile;
  int width;
  int64_t p_extent, q_extent;
  int64_t p_units, q_units, units;  ///< in clusters' tiles
  int step_k;
  int64_t tap_steps, steps;
  int p_bytes, q_bytes, stage_bytes;
  bool uses_workspace_split_k;  ///< sums go to the workspace, and a second kernel finishes them

  DerivedSizes(const ProblemKey& shape, const KernelConfig& choice);

  [[nodiscard]] int shared_bytes(int stages) const { return (stages * stage_bytes) + tile.fixed_bytes(); }
  /// How many stages fit when `residents` blocks share a multiprocessor.
  [[nodiscard]] int most_stages(const ProblemKey& shape, int ctas_per_sm) const;
  [[nodiscard]] int fewest_stages(const KernelConfig& choice) const;
};

/// Blocks that can run at once, in clusters of `cluster_size` and `residents` to a multiprocessor.
int resident_blocks(const ProblemKey& shape, int cluster_size, int ctas_per_sm);

/// Why the choice cannot run the shape; empty if it can. Open settings pass.
std::string_view why_invalid(const KernelConfig& choice, const ProblemKey& shape);

Schedule schedule_of(const KernelConfig& choice, const ProblemKey& shape);

}  // namespace tilewright::hopper
