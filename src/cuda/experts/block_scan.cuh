// Prefix sums over a block of threads.
#pragma once

#include "kernels/common/portable.hpp"

namespace tilewright::cuda {

/// Every thread calls this, and gets `total` plus the values of the threads before it. `total` then grows by them all.
TW_DEVICE int exclusive_scan(int value, int& total) {
  __shared__ int warp_sums[32];
  const auto lane = static_cast<int>(threadIdx.x % 32);
  int inclusive = value;
  TW_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int earlier = __shfl_up_sync(~0U, inclusive, distance);
    if (lane >= distance) inclusive += earlier;
  }
  __syncthreads();
  if (lane == 31) warp_sums[threadIdx.x / 32] = inclusive;
  __syncthreads();
  const int own_warp = lane < blockDim.x / 32 ? warp_sums[lane] : 0;
  const int before =
      total + static_cast<int>(__reduce_add_sync(~0U, lane < threadIdx.x / 32 ? own_warp : 0)) + inclusive - value;
  total += static_cast<int>(__reduce_add_sync(~0U, own_warp));
  return before;
}

}  // namespace tilewright::cuda
