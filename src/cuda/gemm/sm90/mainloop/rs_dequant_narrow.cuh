// The mainloop for packed weights and few tokens. Decoding is what limits it, so each format has a loop of its own.
#pragma once

#include "cuda/gemm/sm90/mainloop/packed_stage.cuh"

namespace tilewright::cuda::sm90 {

/// A k-tile of 128 is multiplied in `Parts` parts, and each is decoded while the one before it multiplies. With two
/// parts the k-tile is at most one group, and with four each part is a group. Nothing stays in flight from one k-tile
/// to the next, because ptxas would reserve those registers separately for every format's loop.
template <class Format, DType Type, int Parts, Tile T, class Hooks>
TW_DEVICE void mainloop_rs_dequant_narrow(const MainloopContext<T, Hooks>& context, const PackedScales& scales,
                                          Accumulators<T>& acc) {
  static_assert(T.k_atoms() == 2 && T.mma_tiles_m() == 1);
  using Block = Dequantizer<Format, Type>;
  constexpr FormatInfo kInfo = Format::info();
  constexpr int kSteps = 2 * kStepsPerAtom / Parts;
  constexpr bool kHasGroups = kInfo.scaling == Scaling::affine_groups;
  constexpr bool kIsNormalized = Type == DType::f16 && !kInfo.fits_f16;
  const bool has_blocks = kInfo.scaling == Scaling::rows_or_blocks && scales.blocks != nullptr;
  const WorkTile& work = context.work;
  Pipeline& pipeline = context.pipeline;

  Block blocks[2];
  uint32_t fragments[2][kSteps][4];
  int k_tile = 0;
  AccumulatorScale scale;
  if (has_blocks || kIsNormalized) scale.begin(scales, context.first_row(), work.k_tile_begin * 128);

  const auto decode = [&](int part) {
    if constexpr (kHasGroups) {
      if (part > 0 && Parts == 4 && ((work.k_tile_begin + k_tile) * 128) + (part * 32) >= scales.k) {
        scale.skip_group();
      } else if (part == 0 || Parts == 4) {
        const int group = scales.groups_per_k_tile == 4 ? part : part / 2;
        scale.enter_group<Block>(pipeline.stage().data + group_words_offset(scales, context.first_mma_tile, group));
      }
    }
    TW_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      const int k_step = (part * kSteps) + i;
      blocks[k_step / kStepsPerAtom].decode(k_step % kStepsPerAtom, scale.terms(), fragments[part % 2][i]);
      ptx::fence_operand(fragments[part % 2][i]);
    }
  };
  const auto begin_k_tile = [&] {
    pipeline.consumer_wait();
    const uint32_t codes = pipeline.stage().data + codes_offset<Format>(T.b_bytes(T.n), context.first_mma_tile, 2);
    for (int i = 0; i < 2; ++i)
      blocks[i].load(codes + (i * fragments::block_bytes(kInfo)), threadIdx.x % kWarpgroupThreads);
    if (has_blocks) scale.enter_block(scales);
    decode(0);
  };
  const auto multiply = [&](int part, bool accumulate) {
    ptx::wgmma_fence();
    TW_UNROLL
    for (int i = 0; i < kSteps; ++i) {
      const int k_step = (part * kSteps) + i;
      const int offset = (k_step / kStepsPerAtom * T.n * kSwizzleBytes / 16) + k_step_offset(k_step % kStepsPerAtom);
      ptx::wgmma<Type>(acc[0], fragments[part % 2][i], context.b_desc() + offset, accumulate || k_step > 0);
    }
    ptx::wgmma_commit_group();
  };
  const auto drain = [&] {
    ptx::wgmma_wait_group<0>();
    fence_accumulators(acc);
  };

  begin_k_tile();
  TW_NO_UNROLL
  while (true) {
    multiply(0, k_tile > 0);
    TW_UNROLL
    for (int part = 1; part < Parts; ++part) {
      decode(part);
      if constexpr (Parts == 4) {
        drain();
        scale.convert(acc[0]);
        fence_accumulators(acc);
      }
      multiply(part, true);
    }
    const int finished = pipeline.index();
    const bool more = k_tile + 1 < work.k_tiles;
    pipeline.advance();
    ptx::wgmma_wait_group<1>();
    if (more) begin_k_tile();
    drain();
    pipeline.consumer_release(finished);
    context.overlap_at(k_tile++);
    if (!more) break;
    if (kHasGroups || has_blocks) scale.convert(acc[0]);
    fence_accumulators(acc);
  }
  if (kHasGroups || has_blocks || kIsNormalized) scale.finish(acc[0]);
}

}  // namespace tilewright::cuda::sm90
