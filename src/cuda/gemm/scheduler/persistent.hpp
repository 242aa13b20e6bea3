// The static persistent scheduler: of C clusters, cluster c takes cluster tiles c, c + C, c + 2C and so on.
// It is plain C++, so that tests can run it on the host.
#pragma once

#include "cuda/gemm/cluster.hpp"
#include "cuda/gemm/scheduler/work_tile.hpp"
#include "kernels/common/fast_divmod.hpp"

namespace tilewright::cuda {

struct TokenTiles;

/// A cluster tile is the tiles that one cluster takes together. They are numbered down a raster group of a few rows
/// along M, then across N, and then by group, so that those in flight share their operands in L2.
class PersistentScheduler {
 public:
  struct Problem {
    int64_t m, n, batch, k_tiles;
    int tile_m, tile_n;
    ClusterShape cluster;
    int splits;  ///< This many clusters split each tile's k, through the workspace.
    int raster_group;
    int most_ctas;  ///< It is ignored if a cluster splits k, since its reduction leaves the pipeline unusable.
  };

  struct Params {
    int m = 0, n = 0;
    int tile_n = 0;
    int cluster_tiles = 0;
    int clusters = 0;  ///< This many are launched.
    int full_groups = 0;
    FastDivmod tiles_per_batch, tiles_per_group, group_rows, last_group_rows, batches;
    int k_tiles_each = 0;
    int longer_splits = 0;                    ///< The first splits take one more k-tile each.
    const TokenTiles* token_tiles = nullptr;  ///< Only the grouped scheduler has these two.
    FastDivmod weight_tiles;
  };

  static Params make_params(const Problem& problem) {
    const ClusterShape& cluster = problem.cluster;
    const int64_t down = ceil_div(problem.m, problem.tile_m * cluster.m);
    const int64_t across = ceil_div(problem.n, problem.tile_n * cluster.n);
    const int64_t tiles = down * across * problem.batch * problem.splits;
    const int64_t group = lesser<int64_t>(problem.raster_group, down);
    const int64_t parts = int64_t{cluster.k} * problem.splits;
    const int64_t resident = greater(problem.most_ctas / cluster.size(), 1);
    return {.m = static_cast<int>(problem.m),
            .n = static_cast<int>(problem.n),
            .tile_n = problem.tile_n,
            .cluster_tiles = static_cast<int>(tiles),
            .clusters = static_cast<int>(cluster.k > 1 ? tiles : lesser(tiles, resident)),
            .full_groups = static_cast<int>(down / group),
            .tiles_per_batch = FastDivmod::of(down * across),
            .tiles_per_group = FastDivmod::of(group * across),
            .group_rows = FastDivmod::of(group),
            .last_group_rows = FastDivmod::of(greater<int64_t>(down % group, 1)),
            .batches = FastDivmod::of(problem.batch),
            .k_tiles_each = static_cast<int>(problem.k_tiles / parts),
            .longer_splits = static_cast<int>(problem.k_tiles % parts)};
  }

  /// The host has counted the tiles, so nothing here waits for the previous kernel.
  static constexpr bool kReadsDeviceData = false;

  TW_FN PersistentScheduler(const Params& params, const ClusterShape& cluster, ClusterCoord coord, int cluster_index,
                            int tile_m)
      : params_(params), cluster_(cluster), coord_(coord), index_(cluster_index), tile_m_(tile_m) {}

  [[nodiscard]] TW_FN bool has_work() const { return index_ < params_.cluster_tiles; }
  [[nodiscard]] TW_FN bool has_next() const { return index_ + params_.clusters < params_.cluster_tiles; }
  TW_FN void advance() { index_ += params_.clusters; }

  /// Whether the present tile is one of the first `limit` that this cluster takes.
  [[nodiscard]] TW_FN bool is_among_first(int limit) const { return index_ < limit * params_.clusters; }

  [[nodiscard]] TW_FN WorkTile work() const {
    int out_batch = index_;
    int group = params_.tiles_per_batch.divmod(out_batch);
    int across = params_.tiles_per_group.divmod(group);
    const int within =
        group < params_.full_groups ? params_.group_rows.divmod(across) : params_.last_group_rows.divmod(across);
    const int down = (group * static_cast<int>(params_.group_rows.value)) + within;
    int split = out_batch;
    const int batch = params_.batches.divmod(split);
    split = (split * cluster_.k) + coord_.k;
    const int m_tile = (down * cluster_.m) + coord_.m;
    const int n_tile = (across * cluster_.n) + coord_.n;
    return {.m_tile = m_tile,
            .n_tile = n_tile,
            .m_begin = m_tile * tile_m_,
            .n_begin = n_tile * params_.tile_n,
            .m_end = params_.m,
            .n_end = params_.n,
            .batch = batch,
            .out_batch = out_batch,
            .k_tile_begin = (split * params_.k_tiles_each) + lesser(split, params_.longer_splits),
            .k_tiles = params_.k_tiles_each + (split < params_.longer_splits ? 1 : 0)};
  }

 private:
  const Params& params_;
  const ClusterShape& cluster_;
  ClusterCoord coord_;
  int index_;
  int tile_m_;
};

}  // namespace tilewright::cuda
