// One way of running a problem on the Hopper body, its name, and the sizes that follow from it.
#pragma once

#include <string>
#include <string_view>

#include "cuda/hopper/fit.hpp"
#include "cuda/hopper/schedule.hpp"
#include "cuda/hopper/tiles.hpp"

namespace tilewright::hopper {

inline constexpr int kOpen = -1;  ///< a setting that the planner has yet to fill in

struct Choice {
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
std::string name_of(const Choice& choice);

/// Throws std::invalid_argument.
Choice parse_choice(std::string_view name);

struct Layout {
  Tile tile;
  int width;
  int64_t p_extent, q_extent;
  int64_t p_units, q_units, units;  ///< in clusters' tiles
  int step_k;
  int64_t tap_steps, steps;
  int p_bytes, q_bytes, stage_bytes;
  bool defers;  ///< sums go to the workspace, and a second kernel finishes them

  Layout(const Shape& shape, const Choice& choice);

  [[nodiscard]] int shared_bytes(int stages) const { return (stages * stage_bytes) + tile.fixed_bytes(); }
  /// How many stages fit when `residents` blocks share a multiprocessor.
  [[nodiscard]] int most_stages(const Shape& shape, int residents) const;
  [[nodiscard]] int fewest_stages(const Choice& choice) const;
};

/// Blocks that can run at once, in clusters of `cluster_size` and `residents` to a multiprocessor.
int resident_blocks(const Shape& shape, int cluster_size, int residents);

/// Why the choice cannot run the shape; empty if it can. Open settings pass.
std::string_view objection_to(const Choice& choice, const Shape& shape);

Schedule schedule_of(const Choice& choice, const Shape& shape);

}  // namespace tilewright::hopper
