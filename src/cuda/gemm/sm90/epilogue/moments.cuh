// The moments of a swapped tile's output. There a thread holds many pixels of a few channels, so it sums them alone.
#pragma once

#include "cuda/gemm/scheduler/work_tile.hpp"
#include "cuda/gemm/sm90/params.hpp"
#include "cuda/gemm/sm90/tile.hpp"
#include "kernels/group_norm/moments.hpp"

namespace tilewright::cuda::sm90 {

/// Each half of a warp holds one part for each eight rows of A. `first_m` is the warp's.
template <Tile T>
TW_DEVICE void write_moments(const OutputParams& output, const WorkTile& work, int first_m,
                             const Accumulators<T>& acc) {
  static_assert(T.swap_ab() && T.n == moments::kPartRows && moments::kPartCols == 4);
  constexpr int kLanes = 16;
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const int pixels = lesser(work.n_end - work.n_begin, T.n);
  TW_UNROLL
  for (int row = 0; row < 2 * T.mma_tiles_m(); ++row) {
    const uint32_t* const own = &acc[row / 2][row % 2 * 2];
    moments::ShiftedSums sums{.shift = __shfl_sync(0xFFFFFFFFU, __uint_as_float(own[0]), 0, kLanes),
                              .count = static_cast<float>(pixels * moments::kPartCols)};
    TW_UNROLL
    for (int i = 0; i < T.n / 4; ++i) {
      const bool is_inside = (i / 2 * 8) + (i % 2) < pixels - (lane % 4 * 2);
      const float distance = is_inside ? __uint_as_float(own[(i / 2 * 4) + (i % 2)]) - sums.shift : 0.0F;
      sums.sum += distance;
      sums.squares = fmaf(distance, distance, sums.squares);
    }
    TW_UNROLL
    for (int distance = kLanes / 2; distance > 0; distance /= 2) {
      sums.sum += __shfl_xor_sync(0xFFFFFFFFU, sums.sum, distance);
      sums.squares += __shfl_xor_sync(0xFFFFFFFFU, sums.squares, distance);
    }
    const int channel = first_m + (row / 2 * kMmaM) + (row % 2 * 8) + (lane / 4);
    if (lane % kLanes != 0 || channel >= work.m_end || pixels <= 0) continue;
    output.moments[(int64_t{channel / moments::kPartCols} * ceil_div(work.n_end, T.n)) + work.n_tile] = sums.moments();
  }
}

}  // namespace tilewright::cuda::sm90
