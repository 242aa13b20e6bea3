// The mainloop that decodes packed weights in registers. Each format and width has a loop of its own, because a branch
// between two MMAs would leave the tensor cores idle.
#pragma once

#include "cuda/gemm/sm90/mainloop/packed_stage.cuh"

namespace tilewright::cuda::sm90 {

/// This says when the accumulators are rescaled, which accumulator_scale.cuh explains.
enum class Rescaling : unsigned char {
  never,            ///< Any affine groups are then rounded into the weights.
  between_k_tiles,  ///< It happens if the weight's scales change along k.
  every_32_k,       ///< A k-tile holds several affine groups.
};

/// A k-tile is multiplied in parts, and each is decoded while the one before it multiplies. Nothing stays in flight
/// from one k-tile to the next, because ptxas would reserve those registers separately for every loop.
template <class Format, DType Type, int N, Rescaling When, Tile T, class Hooks>
TW_DEVICE void mainloop_rs_dequant(const MainloopContext<T, Hooks>& context, const PackedScales& scales,
                                   Accumulators<T>& acc) {
  constexpr FormatInfo kInfo = Format::info();
  constexpr bool kHasGroups = kInfo.scaling == Scaling::affine_groups;
  constexpr bool kRounds = kHasGroups && When == Rescaling::never;
  using Block = Dequantizer<Format, Type, kRounds>;
  constexpr int kMmaTiles = T.mma_tiles_m();
  constexpr int kTileK = T.k_atoms() * fragments::kBlock;
  constexpr int kParts = When == Rescaling::every_32_k ? kTileK / 32 : 2;
  constexpr int kSteps = T.k_atoms() * kStepsPerAtom / kParts;
  constexpr bool kIsNormalized = Type == DType::f16 && !kInfo.fits_f16;
  // Only decoding overwrites the registers of an MMA in flight, so the next codes may load before it ends. That pays in
  // wide tiles with one MMA tile for each consumer, and slows the others.
  constexpr bool kLoadsEarly = T.k_atoms() == 1 && kMmaTiles == 1;
  const bool rescales = When != Rescaling::never && (kHasGroups || T.k_atoms() == 2 || scales.changes_units);
  const WorkTile& work = context.work;
  Pipeline& pipeline = context.pipeline;

  Block blocks[kMmaTiles][T.k_atoms()];
  uint32_t fragments[2][kSteps][kMmaTiles][4];
  AccumulatorScale scale[kMmaTiles];
  int k_tile = 0;

  const auto for_each_mma_tile = [](auto visit) {
    TW_UNROLL
    for (int i = 0; i < kMmaTiles; ++i) visit(i);
  };
  const auto used = [&](int i) -> auto& { return reinterpret_cast<uint32_t (&)[N / 2]>(acc[i]); };
  const auto enter = [&](int group) {
    for_each_mma_tile([&](int i) {
      if constexpr (kHasGroups) {
        scale[i].template enter_group<typename Block::Decoder>(
            pipeline.stage().data + group_words_offset(scales, context.first_mma_tile + i, group));
      } else {
        scale[i].enter_block(scales);
      }
    });
  };
  // Each block of codes has two halves of 32 k.
  const auto load_groups = [&](unsigned half) {
    const auto group = static_cast<int>(half * scales.groups_per_k_tile / (2 * T.k_atoms()));
    for_each_mma_tile([&](int i) {
      const uint32_t words = group_words_offset(scales, context.first_mma_tile + i, group);
      blocks[i][half / 2].load_groups(half % 2, pipeline.stage().data + words, threadIdx.x % kWarpgroupThreads);
    });
  };
  const auto decode = [&](int part) {
    TW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int k_step = (part * kSteps) + step;
      if (kRounds && T.k_atoms() == 2 && k_step % 2 == 0) load_groups(k_step / 2);
      for_each_mma_tile([&](int i) {
        auto& fragment = fragments[part % 2][step][i];
        blocks[i][k_step / kStepsPerAtom].decode(k_step % kStepsPerAtom, scale[i].terms(), fragment);
        ptx::fence_operand(fragment);
      });
    }
  };
  const auto begin_k_tile = [&](bool new_unit) {
    pipeline.consumer_wait();
    const uint32_t codes =
        pipeline.stage().data + codes_offset<Format>(T.b_bytes(N), context.first_mma_tile, T.k_atoms());
    TW_UNROLL
    for (int i = 0; i < kMmaTiles * T.k_atoms(); ++i) {
      blocks[i / T.k_atoms()][i % T.k_atoms()].load(codes + (i * fragments::block_bytes(kInfo)),
                                                    threadIdx.x % kWarpgroupThreads);
    }
    // Narrow tiles have no registers to hold the groups until they decode them.
    if constexpr (kRounds && T.k_atoms() == 1) {
      load_groups(0);
      load_groups(1);
    }
    if (new_unit) enter(0);
  };
  const auto multiply = [&](int part) {
    ptx::wgmma_fence();
    TW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      const int k_step = (part * kSteps) + step;
      const int offset = (k_step / kStepsPerAtom * N * kSwizzleBytes / 16) + k_step_offset(k_step % kStepsPerAtom);
      for_each_mma_tile([&](int i) {
        ptx::wgmma<Type>(used(i), fragments[part % 2][step][i], context.b_desc() + offset, k_tile > 0 || k_step > 0);
      });
    }
    ptx::wgmma_commit_group();
  };
  const auto drain = [&] {
    ptx::wgmma_wait_group<0>();
    for_each_mma_tile([&](int i) { ptx::fence_operand(used(i)); });
  };
  const auto rescale = [&] {
    for_each_mma_tile([&](int i) {
      scale[i].convert(used(i));
      ptx::fence_operand(used(i));
    });
  };

  if ((rescales && !kHasGroups) || kIsNormalized) {
    for_each_mma_tile(
        [&](int i) { scale[i].begin(scales, context.first_row() + (i * kMmaM), work.k_tile_begin * kTileK); });
  }
  begin_k_tile(rescales);
  decode(0);
  TW_NO_UNROLL
  do {
    multiply(0);
    TW_UNROLL
    for (int part = 1; part < kParts; ++part) {
      if constexpr (When == Rescaling::every_32_k) {
        if (((work.k_tile_begin + k_tile) * kTileK) + (part * 32) < scales.k) {
          enter(part * scales.groups_per_k_tile / kParts);
        } else {
          for_each_mma_tile([&](int i) { scale[i].skip_group(); });
        }
      }
      decode(part);
      if constexpr (When == Rescaling::every_32_k) {
        drain();
        rescale();
      }
      multiply(part);
    }
    const int finished = pipeline.index();
    const bool more = k_tile + 1 < work.k_tiles;
    const bool new_unit =
        rescales && (T.k_atoms() == 2 || ((work.k_tile_begin + k_tile + 1) & scales.k_tile_mask) == 0);
    pipeline.advance();
    if (more && kLoadsEarly) begin_k_tile(new_unit);
    ptx::wgmma_wait_group<1>();
    if (more && !kLoadsEarly) {
      begin_k_tile(new_unit);
      decode(0);
    }
    if (more && kLoadsEarly) decode(0);
    drain();
    pipeline.consumer_release(finished);
    if (more && new_unit) rescale();
    context.overlap_at(k_tile);
  } while (++k_tile < work.k_tiles);
  if (rescales || kIsNormalized) for_each_mma_tile([&](int i) { scale[i].finish(used(i)); });
}

}  // namespace tilewright::cuda::sm90
