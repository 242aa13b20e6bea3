// The four mainloop parts. Each holds a loop for every element type, weight format and width that its tile serves, and
// picks one at run time for each tile. That keeps the kernels few, and the build short.
#pragma once

#include "cuda/gemm/sm90/mainloop/bf16x6.cuh"
#include "cuda/gemm/sm90/mainloop/fp8.cuh"
#include "cuda/gemm/sm90/mainloop/rs_dequant.cuh"
#include "cuda/gemm/sm90/mainloop/ss.cuh"

namespace tilewright::cuda::sm90 {

/// Calls the visitor with `n` as a constant. This is a binary search, since every branch that is taken may miss the
/// instruction cache.
template <int Least, int Most, int Step, class Visitor>
TW_DEVICE void visit_width(int n, Visitor visitor) {
  if constexpr (Least == Most) {
    visitor(std::integral_constant<int, Most>{});
  } else {
    constexpr int kMiddle = (Least + Most) / 2 / Step * Step;
    n > kMiddle ? visit_width<kMiddle + Step, Most, Step>(n, visitor) : visit_width<Least, kMiddle, Step>(n, visitor);
  }
}

/// It supplies `run` from `Derived::multiply`, and describes accumulators that are plain fp32.
template <Tile T, class Derived>
struct MainloopBase {
  using Accumulators = sm90::Accumulators<T>;

  template <class Params, class Hooks>
  static TW_DEVICE void run(const Params& params, const WorkTile& work, Pipeline& pipeline, int warpgroup, Hooks& hooks,
                            Accumulators& acc) {
    const MainloopContext<T, Hooks> context{work, pipeline, hooks, warpgroup * T.mma_tiles_m()};
    context.is_past_the_edge() ? mainloop_idle(context, acc) : Derived::multiply(params, context, acc);
  }

  static TW_DEVICE bool accumulates_integers(const auto& /*params*/) { return false; }
  static TW_DEVICE float finalize(const auto& /*params*/, Accumulators& /*acc*/) { return 1.0F; }

 private:
  MainloopBase() = default;
  friend Derived;
};

/// It takes bf16, fp16, int8, TF32, and E4M3 without promotion.
template <Tile T>
struct DenseMainloop : MainloopBase<T, DenseMainloop<T>> {
  static TW_DEVICE void multiply(const auto& params, const auto& context, Accumulators<T>& acc) {
    const DType type = params.mainloop.type;
    if constexpr (T.writes_moments()) {
      type == DType::bf16 ? mainloop_ss<DType::bf16, T.n>(context, acc) : mainloop_ss<DType::f16, T.n>(context, acc);
    } else if (type == DType::bf16) {
      dispatch_16bit<DType::bf16>(params, context, acc);
    } else if constexpr (T.grouped()) {
      dispatch_16bit<DType::f16>(params, context, acc);
    } else if (type == DType::i8) {
      dispatch_n<DType::i8>(params.tile_n, context, acc);
    } else if (type == DType::f16) {
      dispatch_16bit<DType::f16>(params, context, acc);
    } else if (type == DType::e4m3) {
      mainloop_ss<DType::e4m3, T.n>(context, acc);
    } else {
      mainloop_ss<DType::f32, T.n>(context, acc);
    }
  }

  static TW_DEVICE bool accumulates_integers(const auto& params) {
    return !T.grouped() && params.mainloop.type == DType::i8;
  }

  static TW_DEVICE float finalize(const auto& params, Accumulators<T>& acc) {
    if (accumulates_integers(params)) {
      TW_UNROLL
      for (int i = 0; i < T.mma_tiles_m() * T.n / 2; ++i) {
        uint32_t& bits = acc[i / (T.n / 2)][i % (T.n / 2)];
        bits = __float_as_uint(static_cast<float>(static_cast<int>(bits)));
      }
    }
    return 1.0F;
  }

 private:
  /// Transposed operands have loops only at the tile's whole width.
  template <DType Type>
  static TW_DEVICE void dispatch_16bit(const auto& params, const auto& context, Accumulators<T>& acc) {
    if constexpr (T.has_short_k_tiles()) {
      if (const int period = params.mainloop.short_k_tile_period; period != 0) {
        return visit_width<round_up(T.min_n(), kShortNStep), T.n, kShortNStep>(params.tile_n, [&](auto n) {
          mainloop_ss<Type, decltype(n)::value>(context, acc, ShortKTiles(period, context.work));
        });
      }
    }
    const bool a_transposed = !T.grouped() && params.mainloop.a_transposed;
    if constexpr (T.n % 64 == 0) {
      if (params.mainloop.b_transposed) {
        a_transposed ? mainloop_ss<Type, T.n, true, true>(context, acc)
                     : mainloop_ss<Type, T.n, false, true>(context, acc);
        return;
      }
    }
    a_transposed ? mainloop_ss<Type, T.n, true>(context, acc) : dispatch_n<Type>(params.tile_n, context, acc);
  }

  template <DType Type>
  static TW_DEVICE void dispatch_n(int tile_n, const auto& context, Accumulators<T>& acc) {
    visit_width<round_up(T.min_n(), n_step(Type)), T.n, n_step(Type)>(
        tile_n, [&](auto n) { mainloop_ss<Type, decltype(n)::value>(context, acc); });
  }
};

template <Tile T>
struct Fp8Mainloop : MainloopBase<T, Fp8Mainloop<T>> {
  static TW_DEVICE void multiply(const auto& params, const auto& context, Accumulators<T>& acc) {
    T.grouped() || params.mainloop.packed_codes ? multiply_as<true>(params, context, acc)
                                                : multiply_as<false>(params, context, acc);
  }

 private:
  template <bool Packed>
  static TW_DEVICE void multiply_as(const auto& params, const auto& context, Accumulators<T>& acc) {
    if constexpr (!T.block_scaled()) {
      promote_by<Packed, PlainPromotion>(context, acc);
    } else if constexpr (T.swap_ab()) {
      params.output.gated ? promote_by<Packed, SwappedBlockPromotion<T, true>>(context, acc)
                          : promote_by<Packed, SwappedBlockPromotion<T, false>>(context, acc);
    } else {
      params.output.gated ? promote_by<Packed, BlockPromotion<T, true>>(context, acc)
                          : promote_by<Packed, BlockPromotion<T, false>>(context, acc);
    }
  }

  template <bool Packed, class Promotion>
  static TW_DEVICE void promote_by(const auto& context, Accumulators<T>& acc) {
    if constexpr (T.m == 128 && T.n == 128 && !Promotion::kReadsLate) {
      mainloop_fp8_2stage<Packed, Promotion>(context, acc);
    } else {
      mainloop_fp8<Packed, Promotion>(context, acc);
    }
  }
};

template <Tile T>
struct Bf16x6Mainloop : MainloopBase<T, Bf16x6Mainloop<T>> {
  static TW_DEVICE void multiply(const auto& params, const auto& context, Accumulators<T>& acc) {
    params.mainloop.a_transposed ? mainloop_bf16x6<true>(context, acc) : mainloop_bf16x6<false>(context, acc);
  }
};

template <Tile T>
struct DequantMainloop : MainloopBase<T, DequantMainloop<T>> {
  static TW_DEVICE void multiply(const auto& params, const auto& context, Accumulators<T>& acc) {
    params.mainloop.type == DType::bf16 ? multiply_as<DType::bf16>(params, context, acc)
                                        : multiply_as<DType::f16>(params, context, acc);
  }

  static TW_DEVICE float finalize(const auto& params, Accumulators<T>& /*acc*/) {
    if (T.may_round_weights() && params.mainloop.packed.rounds) return 1.0F;
    return visit(params.mainloop.format,
                 []<class Format>(Format) { return pairs::Decoder<Format, DType::bf16>::kPrescale; });
  }

 private:
  template <DType Type, class Hooks>
  static TW_DEVICE void multiply_as(const auto& params, const MainloopContext<T, Hooks>& context,
                                    Accumulators<T>& acc) {
    const PackedScales& scales = [&]() -> decltype(auto) {
      if constexpr (T.grouped())
        return params.mainloop.packed.of_expert(context.work.batch);
      else
        return (params.mainloop.packed);
    }();
    visit_valid(params.mainloop.format, [&]<class Format>(Format) {
      constexpr Scaling kScaling = Format::info().scaling;
      if constexpr (kScaling == Scaling::affine_groups) {
        if constexpr (T.may_round_weights()) {
          if (scales.rounds) return dispatch_n<Format, Type, Rescaling::never>(params.tile_n, context, scales, acc);
        }
        // Such small groups are rare, so they have a loop only at the tile's whole width.
        if (scales.groups_per_k_tile > 1) {
          return mainloop_rs_dequant<Format, Type, T.n, Rescaling::every_32_k>(context, scales, acc);
        }
      } else if constexpr (kScaling == Scaling::rows_or_blocks && T.k_atoms() == 2) {
        // With few tokens even a branch that is not taken shows, so row scales have a loop of their own.
        if (!scales.changes_units)
          return mainloop_rs_dequant<Format, Type, T.n, Rescaling::never>(context, scales, acc);
      }
      constexpr bool kMayRescale = kScaling == Scaling::affine_groups || kScaling == Scaling::rows_or_blocks;
      constexpr Rescaling kWhen = kMayRescale ? Rescaling::between_k_tiles : Rescaling::never;
      dispatch_n<Format, Type, kWhen>(params.tile_n, context, scales, acc);
    });
  }

  template <class Format, DType Type, Rescaling When>
  static TW_DEVICE void dispatch_n(int tile_n, const auto& context, const PackedScales& scales, Accumulators<T>& acc) {
    visit_width<T.min_n(), T.n, kPackedNStep>(
        tile_n, [&](auto n) { mainloop_rs_dequant<Format, Type, decltype(n)::value, When>(context, scales, acc); });
  }
};

}  // namespace tilewright::cuda::sm90
