// How the FP8 mainloops promote, with or without block scales.
#pragma once

#include "cuda/gemm/sm90/mainloop/context.cuh"
#include "kernels/common/arithmetic.hpp"

namespace tilewright::cuda::sm90 {

template <Tile T>
using PartialAccumulators = uint32_t[T.n / 2];

// A promotion's `read` runs while the MMAs do, and its `add` after them. Those with kReadsLate still read the stage in
// `add`. Block scales always promote by fma(partial, x's scale * the weight's scale, acc), so all tiles give the same
// bits.

struct PlainPromotion {
  static constexpr bool kReadsLate = false;

  TW_DEVICE void read(const auto& /*context*/, int /*mma_tile*/) {}

  template <int Count>
  TW_DEVICE void add(uint32_t (&acc)[Count], const uint32_t (&partial)[Count]) const {
    TW_UNROLL
    for (int i = 0; i < Count; ++i) acc[i] = __float_as_uint(__uint_as_float(acc[i]) + __uint_as_float(partial[i]));
  }
};

TW_DEVICE void promote_one(uint32_t& acc, uint32_t partial, float scale) {
  acc = __float_as_uint(fmaf(__uint_as_float(partial), scale, __uint_as_float(acc)));
}

/// Reads the scale of this thread's row `row` (0 or 1) of A.
template <Tile T, class Hooks>
TW_DEVICE float scale_along_m(const MainloopContext<T, Hooks>& context, int mma_tile, int row) {
  const int thread = static_cast<int>(threadIdx.x % kWarpgroupThreads);
  const int index = ((context.first_mma_tile + mma_tile) * kMmaM) + (thread / 32 * 16) + (thread % 32 / 4) + (row * 8);
  return ptx::shared_at<float>(context.pipeline.stage().data + T.block_scales_offset() + (4 * index));
}

/// The tokens lie along M. Each 64 or 128 rows of B have one scale, or two if they alternate between gate and up rows.
template <Tile T, bool Gated>
struct BlockPromotion {
  static constexpr bool kReadsLate = false;

  TW_DEVICE void read(const auto& context, int mma_tile) {
    const uint32_t along_n = context.pipeline.stage().data + T.block_scales_offset() + (4 * T.m);
    TW_UNROLL
    for (int i = 0; i < T.block_scales_along_n(); i += Gated ? 1 : 2) {
      for (int row = 0; row < 2; ++row)
        scales_[i][row] =
            unfused_multiply(scale_along_m(context, mma_tile, row), ptx::shared_at<float>(along_n + (4 * i)));
    }
  }

  TW_DEVICE void add(PartialAccumulators<T>& acc, const PartialAccumulators<T>& partial) const {
    TW_UNROLL
    for (int i = 0; i < T.n / 2; ++i)
      promote_one(acc[i], partial[i],
                  scales_[(i / (T.rows_per_block_scale() / 2) * 2) + (Gated ? i / 4 % 2 : 0)][i / 2 % 2]);
  }

 private:
  float scales_[T.block_scales_along_n()][2];
};

/// The tokens lie along N, so a thread needs more scales than its registers hold. Unless the weight is gated, a
/// thread's two rows lie in one block.
template <Tile T, bool Gated>
struct SwappedBlockPromotion {
  static constexpr bool kReadsLate = true;

  TW_DEVICE void read(const auto& context, int mma_tile) {
    for (int row = 0; row < 2; ++row) weight_scales_[row] = scale_along_m(context, mma_tile, Gated ? row : 0);
    token_scales_ = context.pipeline.stage().data + T.block_scales_offset() + (4 * T.m) + (threadIdx.x % 4 * 8);
  }

  TW_DEVICE void add(PartialAccumulators<T>& acc, const PartialAccumulators<T>& partial) const {
    TW_UNROLL
    for (int j = 0; j < T.n / 8; ++j) {
      const float2 tokens = ptx::shared_at<float2>(token_scales_ + (j * 32));
      TW_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float scale = unfused_multiply(i % 2 == 0 ? tokens.x : tokens.y, weight_scales_[Gated ? i / 2 : 0]);
        promote_one(acc[(4 * j) + i], partial[(4 * j) + i], scale);
      }
    }
  }

 private:
  float weight_scales_[2];
  uint32_t token_scales_;
};

}  // namespace tilewright::cuda::sm90
