// The mainloops for E4M3 operands. FP8 tensor cores keep only about 14 bits of a sum, so each k-tile is summed from
// zero in a partial accumulator, which is then promoted: added to the real one in fp32, times any block scales.
#pragma once

#include "cuda/gemm/sm90/mainloop/promotion.cuh"
#include "kernels/formats/layout.hpp"

namespace tilewright::cuda::sm90 {

/// A `Packed` weight's k-tile is two blocks of the `fragments` layout for each 64 rows, with all the first ones in
/// front. Those permute each 16 k, and the kernel that rounds x permutes it to match.
template <bool Packed, Tile T, class Hooks>
TW_DEVICE void issue_fp8_k_tile(const MainloopContext<T, Hooks>& context, int mma_tile,
                                PartialAccumulators<T>& partial) {
  constexpr int kRowOfA = Packed && T.swap_ab() ? fragments::kLineBytes : kSwizzleBytes;
  constexpr int kRowOfB = Packed && !T.swap_ab() ? fragments::kLineBytes : kSwizzleBytes;
  const auto offset = [](int k_step, int row_bytes, int rows) {
    return ((32 * k_step / row_bytes * rows * row_bytes) + (32 * k_step % row_bytes)) / 16;
  };
  ptx::fence_operand(partial);
  ptx::wgmma_fence();
  TW_UNROLL
  for (int k_step = 0; k_step < kStepsPerAtom; ++k_step) {
    ptx::wgmma<DType::e4m3, false, false, kRowOfA, kRowOfB>(
        partial, context.template a_desc<T.n, kRowOfA>(mma_tile) + offset(k_step, kRowOfA, T.m),
        context.b_desc() + offset(k_step, kRowOfB, T.n), k_step > 0);
  }
  ptx::wgmma_commit_group();
}

/// The first k-tile is summed in the accumulators themselves, so all its MMAs are queued at once. The epilogue's work
/// hides behind them.
template <bool Packed, class Promotion, Tile T, class Hooks>
TW_DEVICE void multiply_first_fp8_k_tile(const MainloopContext<T, Hooks>& context, Accumulators<T>& acc) {
  Pipeline& pipeline = context.pipeline;
  pipeline.consumer_wait();
  TW_UNROLL
  for (int mma_tile = 0; mma_tile < T.mma_tiles_m(); ++mma_tile)
    issue_fp8_k_tile<Packed>(context, mma_tile, acc[mma_tile]);
  context.hooks.on_overlap_point();
  ptx::wgmma_wait_group<0>();
  fence_accumulators(acc);
  if constexpr (T.block_scaled()) {
    TW_UNROLL
    for (int mma_tile = 0; mma_tile < T.mma_tiles_m(); ++mma_tile) {
      Promotion promotion;
      promotion.read(context, mma_tile);
      PartialAccumulators<T> scaled = {};
      promotion.add(scaled, acc[mma_tile]);
      TW_UNROLL
      for (int i = 0; i < T.n / 2; ++i) acc[mma_tile][i] = scaled[i];
    }
    __syncwarp();
  }
  pipeline.consumer_release(pipeline.index());
  pipeline.advance();
}

/// Another consumer keeps the tensor cores busy while this one promotes.
template <bool Packed, class Promotion, Tile T, class Hooks>
TW_DEVICE void mainloop_fp8(const MainloopContext<T, Hooks>& context, Accumulators<T>& acc) {
  Pipeline& pipeline = context.pipeline;
  int left = context.work.k_tiles;
  if constexpr (T.stores_during_first_k_tile()) {
    multiply_first_fp8_k_tile<Packed, Promotion>(context, acc);
    --left;
  } else {
    clear(acc);
    __builtin_assume(left > 0);
  }
  PartialAccumulators<T> partial;
  Promotion promotion;
  TW_NO_UNROLL
  for (; left > 0; --left) {
    pipeline.consumer_wait();
    TW_UNROLL
    for (int mma_tile = 0; mma_tile < T.mma_tiles_m(); ++mma_tile) {
      const bool last = mma_tile == T.mma_tiles_m() - 1;
      issue_fp8_k_tile<Packed>(context, mma_tile, partial);
      promotion.read(context, mma_tile);
      ptx::wgmma_wait_group<0>();
      if (last && !Promotion::kReadsLate) pipeline.consumer_release(pipeline.index());
      ptx::fence_operand(partial);
      promotion.add(acc[mma_tile], partial);
    }
    if constexpr (Promotion::kReadsLate) {
      // One lane releases the stage for the whole warp, and no wgmma has made it wait for the others' last reads.
      __syncwarp();
      pipeline.consumer_release(pipeline.index());
    }
    pipeline.advance();
  }
  if constexpr (!T.stores_during_first_k_tile()) context.hooks.on_overlap_point();
}

/// With registers for two partial accumulators, one is promoted while the other is being summed.
template <bool Packed, class Promotion, Tile T, class Hooks>
TW_DEVICE void mainloop_fp8_2stage(const MainloopContext<T, Hooks>& context, Accumulators<T>& acc) {
  static_assert(T.mma_tiles_m() == 1 && !Promotion::kReadsLate);
  struct Buffer {
    PartialAccumulators<T> partial;
    Promotion promotion;
  };
  Pipeline& pipeline = context.pipeline;
  clear(acc);
  Buffer even;
  Buffer odd;
  int latest = 0;
  const auto issue = [&](Buffer& buffer) {
    pipeline.consumer_wait();
    issue_fp8_k_tile<Packed>(context, 0, buffer.partial);
    buffer.promotion.read(context, 0);
    latest = pipeline.index();
    pipeline.advance();
  };
  const auto promote = [&](Buffer& buffer, int finished) {
    pipeline.consumer_release(finished);
    ptx::fence_operand(buffer.partial);
    buffer.promotion.add(acc[0], buffer.partial);
  };
  const auto issue_and_promote = [&](Buffer& next, Buffer& last) {
    const int finished = latest;
    issue(next);
    ptx::wgmma_wait_group<1>();
    promote(last, finished);
  };
  const auto drain = [&](Buffer& last) {
    ptx::wgmma_wait_group<0>();
    promote(last, latest);
  };
  int left = context.work.k_tiles;
  TW_NO_UNROLL
  for (; left >= 4; left -= 4) {
    issue(even);
    issue_and_promote(odd, even);
    issue_and_promote(even, odd);
    issue_and_promote(odd, even);
    drain(odd);
  }
  TW_NO_UNROLL
  for (; left > 0; --left) {
    issue(even);
    drain(even);
  }
  context.hooks.on_overlap_point();
}

}  // namespace tilewright::cuda::sm90
