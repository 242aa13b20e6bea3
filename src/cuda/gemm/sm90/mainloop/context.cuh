// What every mainloop works with, and the loop for a consumer that has nothing to multiply.
#pragma once

#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/scheduler/work_tile.hpp"
#include "cuda/gemm/sm90/tile.hpp"
#include "cuda/ptx/wgmma.cuh"

namespace tilewright::cuda::sm90 {

template <Tile T, class Hooks>
struct MainloopContext {
  const WorkTile& work;
  Pipeline& pipeline;
  Hooks& hooks;
  int first_mma_tile;  ///< This consumer's rows of A start at this MMA tile of the CTA's.

  [[nodiscard]] TW_DEVICE int first_row() const { return work.m_begin + (first_mma_tile * kMmaM); }
  [[nodiscard]] TW_DEVICE bool is_past_the_edge() const {
    return first_row() >= work.m_end || work.n_begin >= work.n_end;
  }

  // These are the low words of shared-memory descriptors, which count in units of 16 bytes.
  [[nodiscard]] TW_DEVICE uint32_t b_desc() const { return ptx::make_smem_desc(pipeline.stage().data); }
  template <int N = T.n, int RowBytes = kSwizzleBytes>
  [[nodiscard]] TW_DEVICE uint32_t a_desc(int mma_tile) const {
    return b_desc() + ((T.b_bytes(N) + ((first_mma_tile + mma_tile) * kMmaM * RowBytes)) / 16);
  }

  /// By the fourth k-tile the epilogue's loads have arrived, and the tensor cores have enough queued to hide its work.
  TW_DEVICE void overlap_at(int k_tile) const {
    if (k_tile == lesser(3, work.k_tiles - 1)) hooks.on_overlap_point();
  }
};

/// An MMA k-step moves a descriptor on by 32 bytes, or by 16 rows if k runs down the tile.
TW_DEVICE constexpr int k_step_offset(int k_step, bool transposed = false) {
  return k_step * (transposed ? 16 * kSwizzleBytes : 32) / 16;
}

template <int MmaTiles, int Count>
TW_DEVICE void fence_accumulators(uint32_t (&acc)[MmaTiles][Count]) {
  TW_UNROLL
  for (auto& mma_tile : acc) ptx::fence_operand(mma_tile);
}

template <int MmaTiles, int Count>
TW_DEVICE void clear(uint32_t (&acc)[MmaTiles][Count]) {
  TW_UNROLL
  for (int i = 0; i < MmaTiles * Count; ++i) acc[i / Count][i % Count] = 0;
}

/// Large products are limited by power, so it pays not to multiply past the edge. The stages must still be released.
template <Tile T, class Hooks>
TW_DEVICE void mainloop_idle(const MainloopContext<T, Hooks>& context, Accumulators<T>& acc) {
  Pipeline& pipeline = context.pipeline;
  TW_NO_UNROLL
  for (int k_tile = 0; k_tile < context.work.k_tiles; ++k_tile, pipeline.advance()) {
    pipeline.consumer_wait();
    __syncwarp();
    pipeline.consumer_release(pipeline.index());
    context.overlap_at(k_tile);
  }
  context.hooks.on_last_mma_issued();
  clear(acc);
}

}  // namespace tilewright::cuda::sm90
