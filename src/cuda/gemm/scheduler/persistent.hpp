// The tile scheduler: which tiles and which steps of k each block takes. It runs on the host too, for tests.
#pragma once

#include "kernels/common/fast_divmod.hpp"

namespace tilewright::hopper {

/// A block's position in its cluster, along P, Q and k.
struct ClusterCoord {
  int p, q, k;
};

struct WorkTile {
  int p, q;  ///< tile indices; past the edge where a cluster overhangs it
  int batch;
  int plane;  ///< of the output: the batch entry, counted on through the planes of partial sums
  int first_step, steps;
};

/// A unit is one cluster's tiles. Units run down bands of P, so that those in flight share operands in L2.
struct Schedule {
  int cluster_p = 1;  ///< 1, 2 or 4
  int cluster_q = 1;  ///< 1 or 2
  int cluster_k = 1;
  int units = 0;
  int clusters = 0;  ///< launched; each takes every `clusters`-th unit
  int full_bands = 0;
  FastDivmod plane_units, band_units, band, last_band, batches;
  int steps_each = 0, longer_splits = 0;

  [[nodiscard]] TW_FN int cluster_size() const { return cluster_p * cluster_q * cluster_k; }
  [[nodiscard]] TW_FN bool multicasts() const { return cluster_p * cluster_q > 1; }
  [[nodiscard]] TW_FN int rank_of(ClusterCoord cluster_coord) const {
    return cluster_coord.p + (cluster_p * (cluster_coord.q + (cluster_q * cluster_coord.k)));
  }

  [[nodiscard]] TW_FN ClusterCoord coord_of(int rank) const {
    const int rest = rank >> (cluster_p / 2);
    return {rank & (cluster_p - 1), rest & (cluster_q - 1), rest >> (cluster_q - 1)};
  }

  [[nodiscard]] TW_FN WorkTile work_of(int unit, ClusterCoord cluster_coord) const {
    int plane = unit;
    int band_index = plane_units.divmod(plane);
    int q = band_units.divmod(band_index);
    const int p =
        (band_index * static_cast<int>(band.value)) + (band_index < full_bands ? band.divmod(q) : last_band.divmod(q));
    int split = plane;
    const int batch = batches.divmod(split);
    split = (split * cluster_k) + cluster_coord.k;
    return {.p = (p * cluster_p) + cluster_coord.p,
            .q = (q * cluster_q) + cluster_coord.q,
            .batch = batch,
            .plane = plane,
            .first_step = (split * steps_each) + lesser(split, longer_splits),
            .steps = steps_each + (split < longer_splits ? 1 : 0)};
  }
};

}  // namespace tilewright::hopper
