// The mainloop for packed weights. Only wgmma's A may come from registers, so the weights are A at every M, and are
// decoded on their way there from shared memory.
#pragma once

#include "cuda/gemm/sm90/dequant/fp4.cuh"
#include "cuda/gemm/sm90/dequant/int8_fp8.cuh"
#include "cuda/gemm/sm90/mainloop/context.cuh"
#include "cuda/gemm/sm90/params.hpp"

namespace tilewright::cuda::sm90 {

/// One consumer's weights for one k-tile, which it decodes and multiplies in two halves.
template <Tile T, class Format, DType Type>
class WeightFragments {
 public:
  explicit TW_DEVICE WeightFragments(int first_mma_tile)
      : offset_(T.b_bytes(T.n) + (first_mma_tile * T.k_atoms() * kBlockBytes)) {}

  TW_DEVICE void load(uint32_t stage) {
    TW_UNROLL
    for (int i = 0; i < T.mma_tiles_m() * T.k_atoms(); ++i) {
      blocks_[i / T.k_atoms()][i % T.k_atoms()].load(stage + offset_ + (i * kBlockBytes),
                                                     threadIdx.x % kWarpgroupThreads);
    }
  }

  TW_DEVICE void decode(int half) {
    TW_UNROLL
    for (int i = 0; i < kStepsPerHalf * T.mma_tiles_m(); ++i) {
      const int k_step = (half * kStepsPerHalf) + (i / T.mma_tiles_m());
      blocks_[i % T.mma_tiles_m()][k_step / kStepsPerAtom].decode(k_step % kStepsPerAtom, fragments_[half][i]);
      ptx::fence_operand(fragments_[half][i]);
    }
  }

  TW_DEVICE void multiply(int half, Accumulators<T>& acc, uint32_t b_desc, bool accumulate) const {
    ptx::wgmma_fence();
    TW_UNROLL
    for (int i = 0; i < kStepsPerHalf * T.mma_tiles_m(); ++i) {
      const int k_step = (half * kStepsPerHalf) + (i / T.mma_tiles_m());
      const int offset = (k_step / kStepsPerAtom * T.n * kSwizzleBytes / 16) + k_step_offset(k_step % kStepsPerAtom);
      ptx::wgmma<Type>(acc[i % T.mma_tiles_m()], fragments_[half][i], b_desc + offset, accumulate || k_step > 0);
    }
    ptx::wgmma_commit_group();
  }

 private:
  static constexpr int kBlockBytes = fragments::block_bytes(Format::info());
  static constexpr int kStepsPerHalf = kStepsPerAtom * T.k_atoms() / 2;

  int offset_;
  Dequantizer<Format, Type> blocks_[T.mma_tiles_m()][T.k_atoms()];
  uint32_t fragments_[2][kStepsPerHalf * T.mma_tiles_m()][4];
};

/// The scales along k of one row of A. Rows past the edge read the last row's.
TW_DEVICE const float* block_scales_of(const BlockScales& scales, int row) {
  if (scales.gated) row = gating::deinterleave(row, scales.weight_rows / 2);
  return scales.data + (int64_t{lesser(row, scales.weight_rows - 1) / kScaleBlock} * scales.pitch);
}

/// Each half of a k-tile is decoded while the other multiplies. Nothing stays in flight from one k-tile to the next,
/// because ptxas would reserve those registers separately for every format's loop.
template <class Format, DType Type, Tile T, class Hooks>
TW_DEVICE void mainloop_rs_dequant(const MainloopContext<T, Hooks>& context, const BlockScales& block_scales,
                                   Accumulators<T>& acc) {
  Pipeline& pipeline = context.pipeline;
  const WorkTile& work = context.work;
  Accumulators<T> partial;
  Accumulators<T>& target = T.promotes() ? partial : acc;
  const float* scale_rows[2] = {};
  if constexpr (T.promotes()) {
    clear(acc);
    const int thread = static_cast<int>(threadIdx.x % kWarpgroupThreads);
    const int row = context.first_row() + (thread / 32 * 16) + (thread % 32 / 4);
    for (int i = 0; i < 2; ++i) scale_rows[i] = block_scales_of(block_scales, row + (i * 8));
  }
  WeightFragments<T, Format, Type> weights(context.first_mma_tile);
  pipeline.consumer_wait();
  weights.load(pipeline.stage().data);
  weights.decode(0);
  int k_tile = 0;
  TW_NO_UNROLL
  do {
    float scales[2] = {};
    if constexpr (T.promotes()) {
      for (int i = 0; i < 2; ++i) scales[i] = scale_rows[i][(work.k_tile_begin + k_tile) * T.k_atoms() / 2];
    }
    weights.multiply(0, target, context.b_desc(), !T.promotes() && k_tile > 0);
    weights.decode(1);
    weights.multiply(1, target, context.b_desc(), true);
    const int finished = pipeline.index();
    pipeline.advance();
    ptx::wgmma_wait_group<1>();
    if (k_tile + 1 < work.k_tiles) {
      pipeline.consumer_wait();
      weights.load(pipeline.stage().data);
      weights.decode(0);
    }
    ptx::wgmma_wait_group<0>();
    fence_accumulators(target);
    pipeline.consumer_release(finished);
    if constexpr (T.promotes()) {
      TW_UNROLL
      for (int i = 0; i < T.n / 2; ++i) {
        acc[0][i] =
            __float_as_uint(fmaf(__uint_as_float(partial[0][i]), scales[i / 2 % 2], __uint_as_float(acc[0][i])));
      }
    }
    context.overlap_at(k_tile);
  } while (++k_tile < work.k_tiles);
}

}  // namespace tilewright::cuda::sm90
