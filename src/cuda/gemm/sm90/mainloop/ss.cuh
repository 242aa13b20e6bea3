// The mainloop that takes both operands from shared memory. One k-tile stays in flight while the next is issued.
#pragma once

#include "cuda/gemm/sm90/mainloop/context.cuh"

namespace tilewright::cuda::sm90 {

struct WholeKTiles {
  static TW_DEVICE constexpr bool next_is_short() { return false; }
};

/// The last k-tile of each of a filter's taps is short: only its first half is multiplied.
class ShortKTiles {
 public:
  TW_DEVICE ShortKTiles(int period, const WorkTile& work)
      : period_(period), left_(period - (work.k_tile_begin % period)) {}

  TW_DEVICE bool next_is_short() {
    if (--left_ != 0) return false;
    left_ = period_;
    return true;
  }

 private:
  int period_, left_;
};

/// It uses the first N / 2 accumulators of each MMA tile.
template <DType Type, int N, bool TransposeA = false, bool TransposeB = false, Tile T, class Hooks,
          class KTiles = WholeKTiles>
TW_DEVICE void mainloop_ss(const MainloopContext<T, Hooks>& context, Accumulators<T>& acc, KTiles k_tiles = {}) {
  static_assert(size_of(Type) == 2 || !(TransposeA || TransposeB), "wgmma transposes only 16-bit operands");
  Pipeline& pipeline = context.pipeline;
  int previous = 0;
  int k_tile = 0;
  const auto multiply = [&](int k_steps) {
    ptx::wgmma_fence();
    TW_UNROLL
    for (int k_step = 0; k_step < k_steps; ++k_step) {
      TW_UNROLL
      for (int mma_tile = 0; mma_tile < T.mma_tiles_m(); ++mma_tile) {
        // The first MMA overwrites the accumulators, so they need no clearing.
        ptx::wgmma<Type, TransposeA, TransposeB>(
            reinterpret_cast<uint32_t (&)[N / 2]>(acc[mma_tile]),
            context.template a_desc<N>(mma_tile) + k_step_offset(k_step, TransposeA),
            context.b_desc() + k_step_offset(k_step, TransposeB), k_step > 0 || k_tile > 0);
      }
    }
    ptx::wgmma_commit_group();
  };
  TW_NO_UNROLL
  do {
    pipeline.consumer_wait();
    k_tiles.next_is_short() ? multiply(kStepsPerAtom / 2) : multiply(kStepsPerAtom);
    ptx::wgmma_wait_group<1>();
    pipeline.consumer_release(previous, k_tile > 0);
    context.overlap_at(k_tile);
    previous = pipeline.index();
    pipeline.advance();
  } while (++k_tile < context.work.k_tiles);
  context.hooks.on_last_mma_issued();
  ptx::wgmma_wait_group<0>();
  fence_accumulators(acc);
  pipeline.consumer_release(previous);
}

}  // namespace tilewright::cuda::sm90
