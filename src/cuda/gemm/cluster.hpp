// A cluster's CTAs take neighbouring tiles along M and N, and share their operands by multicast, or split one tile's k.
#pragma once

#include "kernels/common/portable.hpp"

namespace tilewright::cuda {

/// A CTA's position in its cluster.
struct ClusterCoord {
  int m, n, k;
};

struct ClusterShape {
  int m = 1;  ///< It is 1, 2 or 4, so that shifts can stand for divisions.
  int n = 1;  ///< It is 1 or 2.
  int k = 1;

  [[nodiscard]] TW_FN int size() const { return m * n * k; }
  [[nodiscard]] TW_FN bool multicasts() const { return m * n > 1; }
  [[nodiscard]] TW_FN int rank_of(ClusterCoord at) const { return at.m + (m * (at.n + (n * at.k))); }

  [[nodiscard]] TW_FN ClusterCoord coord_of(int rank) const {
    const int rest = rank >> (m / 2);
    return {rank & (m - 1), rest & (n - 1), rest >> (n - 1)};
  }

  /// The CTAs that differ from `at` only along N share its tile of A. This is the mask of their ranks.
  [[nodiscard]] TW_FN uint32_t sharers_of_a(ClusterCoord at) const {
    return (1U << rank_of({at.m, 0, at.k})) * (n == 1 ? 1 : (1U << m) + 1);
  }

  [[nodiscard]] TW_FN uint32_t sharers_of_b(ClusterCoord at) const {
    return ((1U << m) - 1) << rank_of({0, at.n, at.k});
  }
};

}  // namespace tilewright::cuda
