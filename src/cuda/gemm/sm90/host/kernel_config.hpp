// One way of running a problem on the sm_90 kernel, its name, and the sizes that follow from it.
#pragma once

#include <string>
#include <string_view>

#include "cuda/gemm/scheduler/persistent.hpp"
#include "cuda/gemm/sm90/host/problem_key.hpp"
#include "cuda/gemm/sm90/tile.hpp"

namespace tilewright::cuda::sm90 {

/// A setting with this value is left for `completed` to fill in.
inline constexpr int kOpen = -1;

/// docs/hopper.md describes the settings.
struct KernelConfig {
  int tile = 0;        ///< This indexes kTiles.
  int tile_n = kOpen;  ///< It is at most the tile's own width, which it is if it stays open.
  int cluster_m = 1, cluster_n = 1, cluster_k = 1;
  int splits = 1;
  int stages = kOpen;
  int raster_group = kOpen;
  int ctas = kOpen;
  int prefetch = kOpen;
  int pdl_distance = kOpen;
  int streamed = kOpen;
  int idle_warps = kOpen;

  [[nodiscard]] ClusterShape cluster() const { return {cluster_m, cluster_n, cluster_k}; }
  [[nodiscard]] int cluster_size() const { return cluster().size(); }
};

/// The form is "<m>x<n>[-trait]...[,setting=value]...", such as "128x256,cluster_m=2". Open settings are left out.
std::string name_of(const KernelConfig& config);

/// Throws std::invalid_argument.
KernelConfig parse_config(std::string_view name);

/// M and N here are the MMA's axes. If the tile swaps A and B, they are the problem's n and m.
struct DerivedSizes {
  Tile tile;
  int tile_n;
  int64_t m, n;
  int64_t cluster_tiles_m, cluster_tiles_n, cluster_tiles;
  int tile_k;
  int64_t k_tiles_per_tap, k_tiles;
  int groups_per_k_tile;  ///< A stage holds this many words for each row of a weight with affine groups.
  int a_bytes, b_bytes, stage_bytes;
  bool uses_workspace_split_k;  ///< The accumulators go to the workspace, and a second kernel finishes them.
  bool rounds_input;            ///< A first kernel rounds x to E4M3, for an FP8 tile with a packed weight.

  DerivedSizes(const ProblemKey& key, const KernelConfig& config);

  [[nodiscard]] int tokens_per_tile() const { return tile.swap_ab() ? tile_n : tile.m; }
  [[nodiscard]] int shared_bytes(int stages) const { return (stages * stage_bytes) + tile.fixed_bytes(); }
  /// A first kernel writes this to the start of the workspace. It is empty unless the tile splits fp32.
  [[nodiscard]] split::Shape split_b(const ProblemKey& key) const;
  [[nodiscard]] int most_stages(const ProblemKey& key, int ctas_per_sm) const;
  [[nodiscard]] int fewest_stages(const KernelConfig& config) const;
};

/// How many CTAs can run at once. Clusters of more than two leave some multiprocessors unused.
int resident_ctas(const ProblemKey& key, int cluster_size, int ctas_per_sm);

bool suits_operands(const Tile& tile, const ProblemKey& key);

/// Why the configuration cannot run the problem. It is empty if it can, and open settings pass.
std::string_view why_invalid(const KernelConfig& config, const ProblemKey& key);

/// The configuration must have no open setting.
PersistentScheduler::Params scheduler_params(const KernelConfig& config, const ProblemKey& key,
                                             const DerivedSizes& sizes);

}  // namespace tilewright::cuda::sm90
