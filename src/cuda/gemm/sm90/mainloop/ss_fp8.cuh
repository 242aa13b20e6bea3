// The mainloops for E4M3 operands. FP8 tensor cores keep only about 14 bits of a sum, so each k-tile is summed from
// zero in a partial accumulator, which is then promoted: added to the real one in fp32.
// Both operands stay in shared memory, because taking A from registers and B in parts of 64 or 96 rows is slower.
#pragma once

#include "cuda/gemm/sm90/mainloop/context.cuh"

namespace tilewright::cuda::sm90 {

template <Tile T>
using PartialAccumulators = uint32_t[T.n / 2];

template <Tile T, class Hooks>
TW_DEVICE void issue_fp8_k_tile(const MainloopContext<T, Hooks>& context, int mma_tile,
                                PartialAccumulators<T>& partial) {
  ptx::fence_operand(partial);
  ptx::wgmma_fence();
  TW_UNROLL
  for (int k_step = 0; k_step < kStepsPerAtom; ++k_step) {
    ptx::wgmma<DType::e4m3>(partial, context.a_desc(mma_tile) + k_step_offset(k_step),
                            context.b_desc() + k_step_offset(k_step), k_step > 0);
  }
  ptx::wgmma_commit_group();
}

template <int Count>
TW_DEVICE void promote(uint32_t (&acc)[Count], uint32_t (&partial)[Count]) {
  ptx::fence_operand(partial);
  TW_UNROLL
  for (int i = 0; i < Count; ++i) acc[i] = __float_as_uint(__uint_as_float(acc[i]) + __uint_as_float(partial[i]));
}

/// Another consumer keeps the tensor cores busy while this one promotes.
template <Tile T, class Hooks>
TW_DEVICE void mainloop_fp8(const MainloopContext<T, Hooks>& context, Accumulators<T>& acc) {
  Pipeline& pipeline = context.pipeline;
  clear(acc);
  PartialAccumulators<T> partial;
  int k_tile = 0;
  TW_NO_UNROLL
  do {
    pipeline.consumer_wait();
    TW_UNROLL
    for (int mma_tile = 0; mma_tile < T.mma_tiles_m(); ++mma_tile) {
      issue_fp8_k_tile(context, mma_tile, partial);
      ptx::wgmma_wait_group<0>();
      if (mma_tile == T.mma_tiles_m() - 1) pipeline.consumer_release(pipeline.index());
      promote(acc[mma_tile], partial);
    }
    pipeline.advance();
  } while (++k_tile < context.work.k_tiles);
  context.hooks.on_overlap_point();
}

/// With registers for two partial accumulators, one is promoted while the other is being summed.
template <Tile T, class Hooks>
TW_DEVICE void mainloop_fp8_2stage(const MainloopContext<T, Hooks>& context, Accumulators<T>& acc) {
  static_assert(T.mma_tiles_m() == 1);
  Pipeline& pipeline = context.pipeline;
  clear(acc);
  PartialAccumulators<T> even;
  PartialAccumulators<T> odd;
  int latest = 0;
  const auto issue = [&](PartialAccumulators<T>& partial) {
    pipeline.consumer_wait();
    issue_fp8_k_tile(context, 0, partial);
    latest = pipeline.index();
    pipeline.advance();
  };
  const auto issue_and_promote = [&](PartialAccumulators<T>& next, PartialAccumulators<T>& last) {
    const int finished = latest;
    issue(next);
    ptx::wgmma_wait_group<1>();
    pipeline.consumer_release(finished);
    promote(acc[0], last);
  };
  const auto drain = [&](PartialAccumulators<T>& last) {
    ptx::wgmma_wait_group<0>();
    pipeline.consumer_release(latest);
    promote(acc[0], last);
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
