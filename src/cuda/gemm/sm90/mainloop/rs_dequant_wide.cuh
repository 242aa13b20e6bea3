// The mainloop for packed weights and many tokens. The tensor cores limit it, so branches are cheap: one loop chooses
// the format and the width anew for each k-tile, and its code grows with their sum instead of their product.
#pragma once

#include "cuda/gemm/sm90/mainloop/packed_stage.cuh"

namespace tilewright::cuda::sm90 {

/// A k-tile of 64 is decoded while the one before it multiplies. Another consumer keeps the tensor cores busy while
/// this one waits for its last MMA and changes units.
template <Tile T, class Hooks>
class WideDequantLoop {
 public:
  TW_DEVICE WideDequantLoop(const MainloopContext<T, Hooks>& context, const MainloopParams& params, int tile_n)
      : context_(context), params_(params), scales_(params.packed), tile_n_(tile_n) {}

  TW_DEVICE void run(Accumulators<T>& acc) {
    const WorkTile& work = context_.work;
    Pipeline& pipeline = context_.pipeline;
    TW_UNROLL
    for (int i = 0; i < kMmaTiles; ++i)
      scale_[i].begin(scales_, context_.first_row() + (i * kMmaM), work.k_tile_begin * 64);
    // The loop starts one k-tile early, so that it needs no second copy of the decoders.
    Fragments current = {};
    TW_NO_UNROLL
    for (int k_tile = -1; k_tile < work.k_tiles; ++k_tile) {
      const int finished = pipeline.index();
      if (k_tile >= 0) {
        params_.type == DType::bf16 ? multiply<DType::bf16>(acc, current, k_tile > 0)
                                    : multiply<DType::f16>(acc, current, k_tile > 0);
        pipeline.advance();
      }
      Fragments next;
      const bool more = k_tile + 1 < work.k_tiles;
      const bool new_unit = more && (k_tile < 0 || ((work.k_tile_begin + k_tile + 1) & scales_.k_tile_mask) == 0);
      if (more) {
        pipeline.consumer_wait();
        visit_format_and_type(params_, [&](auto format, auto type) {
          decode<decltype(format), type>(next, work.k_tile_begin + k_tile + 1, new_unit);
        });
      }
      ptx::wgmma_wait_group<0>();
      fence_accumulators(acc);
      pipeline.consumer_release(finished, k_tile >= 0);
      if (new_unit && scales_.changes_units) {
        TW_UNROLL
        for (int i = 0; i < kMmaTiles; ++i) first_half_[i].convert(acc[i]);
      }
      TW_UNROLL
      for (int i = 0; i < kMmaTiles * kStepsPerAtom; ++i) {
        TW_UNROLL
        for (int reg = 0; reg < 4; ++reg) current[i][reg] = next[i][reg];
        ptx::fence_operand(current[i]);
      }
      fence_accumulators(acc);
      context_.overlap_at(k_tile);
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

  template <class Format, DType Type>
  TW_DEVICE void decode(Fragments& fragments, int k_tile, bool new_unit) {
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
      first_half_[i] = scale_[i];
      TW_UNROLL
      for (int k_step = 0; k_step < kStepsPerAtom; ++k_step) {
        if constexpr (kScaling == Scaling::affine_groups) {
          if (k_step == 2 && has_two_groups()) {
            (k_tile * 64) + 32 < scales_.k
                ? scale_[i].template enter_group<Block>(stage + group_words_offset(scales_, mma_tile, 1))
                : scale_[i].skip_group();
          }
        }
        block.decode(k_step, scale_[i].terms(), fragments[(k_step * kMmaTiles) + i]);
      }
    }
  }

  [[nodiscard]] TW_DEVICE bool has_two_groups() const { return scales_.groups_per_k_tile == 2; }

  template <DType Type, int Least = T.min_n(), int Most = T.n>
  TW_DEVICE void multiply(Accumulators<T>& acc, const Fragments& fragments, bool accumulate) const {
    if constexpr (Least < Most) {
      constexpr int kMiddle = (Least + Most) / 2 / kPackedNStep * kPackedNStep;
      tile_n_ > kMiddle ? multiply<Type, kMiddle + kPackedNStep, Most>(acc, fragments, accumulate)
                        : multiply<Type, Least, kMiddle>(acc, fragments, accumulate);
    } else {
      const auto used = [&](int mma_tile) -> auto& { return reinterpret_cast<uint32_t (&)[Most / 2]>(acc[mma_tile]); };
      ptx::wgmma_fence();
      TW_UNROLL
      for (int k_step = 0; k_step < kStepsPerAtom; ++k_step) {
        if (k_step == 2 && has_two_groups()) {
          ptx::wgmma_commit_group();
          ptx::wgmma_wait_group<0>();
          TW_UNROLL
          for (int i = 0; i < kMmaTiles; ++i) {
            ptx::fence_operand(used(i));
            scale_[i].convert(used(i));
            ptx::fence_operand(used(i));
          }
          ptx::wgmma_fence();
        }
        TW_UNROLL
        for (int i = 0; i < kMmaTiles; ++i) {
          ptx::wgmma<Type>(used(i), fragments[(k_step * kMmaTiles) + i], context_.b_desc() + k_step_offset(k_step),
                           accumulate || k_step > 0);
        }
      }
      ptx::wgmma_commit_group();
    }
  }

  const MainloopContext<T, Hooks>& context_;
  const MainloopParams& params_;
  const PackedScales& scales_;
  int tile_n_;
  AccumulatorScale scale_[kMmaTiles];
  AccumulatorScale first_half_[kMmaTiles];  ///< This is `scale_` as it was for the k-tile's first group.
};

}  // namespace tilewright::cuda::sm90
