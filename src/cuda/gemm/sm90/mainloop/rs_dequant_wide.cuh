// The mainloop for packed weights and many tokens. The tensor cores limit it, so branches are cheap: each width has one
// loop, which chooses the format anew for each k-tile.
#pragma once

#include "cuda/gemm/sm90/mainloop/packed_stage.cuh"

namespace tilewright::cuda::sm90 {

/// A k-tile of 64 is decoded while the one before it multiplies. Another consumer keeps the tensor cores busy while
/// this one waits for its last MMA and changes units.
template <DType Type, Tile T, class Hooks>
class WideDequantLoop {
 public:
  TW_DEVICE WideDequantLoop(const MainloopContext<T, Hooks>& context, const MainloopParams& params, int tile_n)
      : context_(context), format_(params.format), scales_(params.packed), tile_n_(tile_n) {}

  TW_DEVICE void run(Accumulators<T>& acc) {
    const int first_k_tile = context_.work.k_tile_begin;
    TW_UNROLL
    for (int i = 0; i < kMmaTiles; ++i) scale_[i].begin(scales_, context_.first_row() + (i * kMmaM), first_k_tile * 64);
    Fragments fragments;
    if (scales_.groups_per_k_tile == 2) {
      // These are rare, so they have a loop only at the tile's whole width.
      decode<2>(fragments, first_k_tile, true);
      loop<T.n, 2>(acc, fragments);
    } else {
      decode<1>(fragments, first_k_tile, true);
      dispatch_n(acc, fragments);
    }
    if (scales_.changes_units || scales_.row_max_scales != nullptr) {
      TW_UNROLL
      for (int i = 0; i < kMmaTiles; ++i) scale_[i].finish(acc[i]);
    }
  }

 private:
  static constexpr int kMmaTiles = T.mma_tiles_m();
  static_assert(T.k_atoms() == 1 && T.consumers() > 1);

  /// Entry `k_step * kMmaTiles + mma_tile` is one wgmma's operand.
  using Fragments = uint32_t[kStepsPerAtom * kMmaTiles][4];

  template <int Least = T.min_n(), int Most = T.n>
  TW_DEVICE void dispatch_n(Accumulators<T>& acc, Fragments& fragments) {
    if constexpr (Least == Most) {
      loop<Most, 1>(acc, fragments);
    } else {
      constexpr int kMiddle = (Least + Most) / 2 / kPackedNStep * kPackedNStep;
      tile_n_ > kMiddle ? dispatch_n<kMiddle + kPackedNStep, Most>(acc, fragments)
                        : dispatch_n<Least, kMiddle>(acc, fragments);
    }
  }

  /// A k-tile holds `Groups` affine groups, or is part of one. `current` holds the first k-tile.
  template <int N, int Groups>
  TW_DEVICE void loop(Accumulators<T>& acc, Fragments& current) {
    const WorkTile& work = context_.work;
    Pipeline& pipeline = context_.pipeline;
    const auto used = [&](int mma_tile) -> auto& { return reinterpret_cast<uint32_t (&)[N / 2]>(acc[mma_tile]); };
    const auto drain_and_convert = [&](bool converts, const AccumulatorScale(&scale)[kMmaTiles], auto in_between) {
      ptx::wgmma_wait_group<0>();
      TW_UNROLL
      for (int i = 0; i < kMmaTiles; ++i) ptx::fence_operand(used(i));
      in_between();
      if (converts) {
        TW_UNROLL
        for (int i = 0; i < kMmaTiles; ++i) scale[i].convert(used(i));
      }
      TW_UNROLL
      for (int i = 0; i < kMmaTiles; ++i) ptx::fence_operand(used(i));
    };
    int k_tile = 0;
    TW_NO_UNROLL
    do {
      TW_UNROLL
      for (auto& fragment : current) ptx::fence_operand(fragment);
      TW_UNROLL
      for (int k_step = 0; k_step < kStepsPerAtom; ++k_step) {
        if (Groups == 2 && k_step == 2) {
          ptx::wgmma_commit_group();
          drain_and_convert(true, scale_, [] {});
        }
        if (k_step % (kStepsPerAtom / Groups) == 0) ptx::wgmma_fence();
        TW_UNROLL
        for (int i = 0; i < kMmaTiles; ++i) {
          ptx::wgmma<Type>(used(i), current[(k_step * kMmaTiles) + i], context_.b_desc() + k_step_offset(k_step),
                           k_tile > 0 || k_step > 0);
        }
      }
      ptx::wgmma_commit_group();
      const int finished = pipeline.index();
      pipeline.advance();

      Fragments next;
      const bool more = k_tile + 1 < work.k_tiles;
      const int next_k_tile = work.k_tile_begin + k_tile + 1;
      const bool new_unit = more && scales_.changes_units && (next_k_tile & scales_.k_tile_mask) == 0;
      if (more) decode<Groups>(next, next_k_tile, new_unit);
      drain_and_convert(new_unit, Groups == 2 ? first_group_ : scale_, [&] { pipeline.consumer_release(finished); });
      TW_UNROLL
      for (int i = 0; i < kMmaTiles * kStepsPerAtom * 4; ++i) current[i / 4][i % 4] = next[i / 4][i % 4];
      context_.overlap_at(k_tile);
    } while (++k_tile < work.k_tiles);
  }

  template <int Groups>
  TW_DEVICE void decode(Fragments& fragments, int k_tile, bool new_unit) {
    context_.pipeline.consumer_wait();
    visit_valid(format_, [&]<class Format>(Format) {
      if constexpr (Groups == 1 || Format::info().scaling == Scaling::affine_groups) {
        decode_as<Format, Groups>(fragments, k_tile, new_unit);
      } else {
        __builtin_unreachable();
      }
    });
  }

  template <class Format, int Groups>
  TW_DEVICE void decode_as(Fragments& fragments, int k_tile, bool new_unit) {
    using Block = Dequantizer<Format, Type>;
    constexpr Scaling kScaling = Format::info().scaling;
    const uint32_t stage = context_.pipeline.stage().data;
    TW_UNROLL
    for (int i = 0; i < kMmaTiles; ++i) {
      const int mma_tile = context_.first_mma_tile + i;
      Block block;
      block.load(stage + codes_offset<Format>(T.b_bytes(tile_n_), mma_tile, 1), threadIdx.x % kWarpgroupThreads);
      if constexpr (kScaling == Scaling::affine_groups) {
        if (new_unit) scale_[i].template enter_group<Block>(stage + group_words_offset(scales_, mma_tile, 0));
      } else if constexpr (kScaling == Scaling::rows_or_blocks) {
        if (new_unit && scales_.changes_units) scale_[i].enter_block(scales_);
      }
      TW_UNROLL
      for (int k_step = 0; k_step < kStepsPerAtom; ++k_step) {
        if constexpr (Groups == 2) {
          if (k_step == 2) {
            first_group_[i] = scale_[i];
            (k_tile * 64) + 32 < scales_.k
                ? scale_[i].template enter_group<Block>(stage + group_words_offset(scales_, mma_tile, 1))
                : scale_[i].skip_group();
          }
        }
        block.decode(k_step, scale_[i].terms(), fragments[(k_step * kMmaTiles) + i]);
      }
    }
  }

  const MainloopContext<T, Hooks>& context_;
  WeightFormat format_;
  const PackedScales& scales_;
  int tile_n_;
  AccumulatorScale scale_[kMmaTiles];
  AccumulatorScale first_group_[kMmaTiles];  ///< With two groups in a k-tile, this is `scale_` as it was for the first.
};

}  // namespace tilewright::cuda::sm90
