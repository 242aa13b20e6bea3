// Causal conv1d's arithmetic, on runs of outputs that are neighbours in memory. Every form gives the same bits.
#pragma once

#include <cstdlib>

#include "cpu/simd/epilogue.hpp"
#include "kernels/conv1d/params.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

inline constexpr int kTapPitch = kMaxConv1dChannels + kSlack;

/// `count` outputs that are neighbours along one axis.
struct OutputRun {
  const float* const* inputs;  ///< There is one row of inputs for each tap.
  const float* taps;
  const float* bias;
  int count;
  int64_t offset, stride;  ///< These locate the outputs in `out`.
  uintptr_t ahead;         ///< The next inputs are prefetched from here.
  int64_t out_ahead;       ///< The next outputs lie this many bytes on.
};

/// With PerLane, taps and biases are lines like the inputs. Separate passes are faster than one long chain of results.
template <bool PerLane>
TW_NOINLINE void convolve(const Conv1dParams& params, const OutputRun run) {
  constexpr int kPiece = 256;
  const int width = params.width;
  const int input_size = size_of(params.x.dtype);
  const int output_size = size_of(params.out.dtype);
  const uintptr_t out = reinterpret_cast<uintptr_t>(params.out.data) + (run.offset * output_size);
  alignas(64) float values[kPiece];
  for (int64_t first = 0; first < run.count; first += kPiece) {
    const auto count = static_cast<int>(lesser<int64_t>(kPiece, run.count - first));
    for (int64_t i = first; i < first + count; i += kBundleLanes) {
      TW_UNROLL_ALL
      for (int lane = 0; lane < kBundleLanes; lane += 32) {
        prefetch(run.ahead + ((i + lane) * input_size));
        prefetch(out + run.out_ahead + ((i + lane) * output_size));
      }
      Bundle acc;
      TW_EACH_V acc[v] = PerLane ? load(run.bias + i + (v * kLanes)) : splat(*run.bias);
      for (int tap = 0; tap < width; ++tap) {
        const float* const inputs = run.inputs[tap] + i;
        const float* const taps = PerLane ? run.taps + (tap * kTapPitch) + i : run.taps + tap;
        TW_EACH_V {
          acc[v] = mul_add(PerLane ? load(taps + (v * kLanes)) : splat(*taps), load(inputs + (v * kLanes)), acc[v]);
        }
      }
      TW_EACH_V store(acc[v], values + (i - first) + (v * kLanes));
    }
    activate(params.activation, values, count);
    narrow(values, count, params.out.data, params.out.dtype, run.offset + (first * run.stride), run.stride);
  }
}

// From bf16 to bf16, whole bundles go straight from x. Even and odd elements have vectors of their own, which needs no
// shuffle. Terms must be `tamed`, and per-lane ones split likewise.

inline constexpr int kPairsPiece = 512;
inline constexpr int kUsualWidth = 4;

/// Whether the functions below can run along this axis.
TW_SIMD_INLINE bool has_pairs(const Conv1dParams& params, int64_t MatrixRef::* axis) {
  return params.x.dtype == DType::bf16 && params.out.dtype == DType::bf16 && params.x.*axis == 1 &&
         params.out.*axis == 1;
}

/// Results carry their operands' NaNs, and with these none needs a test before it is rounded.
TW_SIMD_INLINE Floats tamed(Floats terms) { return nan_mask(terms) != 0U ? splat(quiet_nan()) : terms; }

inline void split_pairs(const float* from, int count, float* to) {
  for (int i = 0; i < count; i += 2 * kLanes) {
    store(tamed(shuffle<every_other<0>>(load(from + i), load(from + i + kLanes))), to + i);
    store(tamed(shuffle<every_other<1>>(load(from + i), load(from + i + kLanes))), to + i + kLanes);
  }
}

TW_SIMD_INLINE Floats load_half(const int16_t* pairs, int odd) {
  const auto bits = load<Words>(pairs);
  return from_bits(odd != 0 ? bits & ~0xFFFFU : bits << 16U);
}

/// Rounds to nearest, and ties to even, on the halves of both vectors at once. A NaN's lower half must be zero.
TW_SIMD_INLINE Shorts round_pairs_to_bf16(Floats even, Floats odd) {
  const Shorts upper = shuffle<alternating>(as<Shorts>(bits_of(even) >> 16U), as<Shorts>(odd));
  const Shorts lower = shuffle<alternating>(as<Shorts>(even), as<Shorts>(bits_of(odd) << 16U));
  return upper + (subtract_saturating(lower, ~upper & 1U) >> 15U);
}

/// Activates and stores one piece. The exponentials run some way ahead of the divisions, so that both units are busy.
template <bool Silu>
TW_NOINLINE __attribute__((flatten)) void finish_pairs_with(const float* values, int64_t count, int16_t* out,
                                                            uintptr_t ahead, int64_t out_ahead) {
  constexpr int kStep = 2 * kLanes;
  alignas(64) float numerators[kPairsPiece];
  alignas(64) float denominators[kPairsPiece];
  const auto start = [&](int64_t i) TW_TARGET_LAMBDA {
    const Exp2Ratio<2> power(values + i, kLog2E);
    TW_EACH_OF(2) {
      store(power.below[v], numerators + i + (v * kLanes));
      store(power.sigmoid_denominator(v), denominators + i + (v * kLanes));
    }
  };
  const auto finish = [&](int64_t i) TW_TARGET_LAMBDA {
    prefetch(ahead + (i * 2));
    prefetch(reinterpret_cast<uintptr_t>(out + i) + out_ahead);
    Floats y[2];
    TW_EACH_OF(2)
    y[v] = Silu ? load(numerators + i + (v * kLanes)) / load(denominators + i + (v * kLanes)) : splat(1.0F);
    TW_EACH_OF(2) y[v] *= load(values + i + (v * kLanes));
    store(round_pairs_to_bf16(y[0], y[1]), out + i);
  };
  const int64_t lead = Silu ? lesser<int64_t>(4 * kStep, count) : count;
  for (int64_t i = 0; Silu && i < lead; i += kStep) start(i);
  for (int64_t i = 0; i < count - lead; i += kStep) {
    start(i + lead);
    finish(i);
  }
  for (int64_t i = count - lead; i < count; i += kStep) finish(i);
}

/// The piece starts `first` elements after the run, in x as in the output.
TW_SIMD_INLINE void finish_pairs(const Conv1dParams& params, const OutputRun& run, const float* values, int64_t count,
                                 int64_t first) {
  (params.activation == Activation::silu
       ? finish_pairs_with<true>
       : finish_pairs_with<false>)(values, count, static_cast<int16_t*>(params.out.data) + run.offset + first,
                                   run.ahead + (2 * first), run.out_ahead);
}

/// `x` is the first tap's input. Even and odd outputs share all but one of their inputs.
template <int Width>
TW_NOINLINE void convolve_token_pairs(const Conv1dParams& params, const int16_t* x, const OutputRun run) {
  const int width = Width > 0 ? Width : params.width;
  const Floats bias = tamed(splat(*run.bias));
  Floats taps[kMaxConv1dWidth];
  TW_UNROLL_ALL
  for (int tap = 0; tap < kMaxConv1dWidth; ++tap) taps[tap] = tamed(splat(run.taps[tap]));
  alignas(64) float values[kPairsPiece];
  for (int64_t first = 0; first < run.count; first += kPairsPiece) {
    const int64_t count = lesser<int64_t>(kPairsPiece, run.count - first);
    for (int64_t i = 0; i < count; i += 2 * kLanes) {
      Floats even = bias;
      Floats odd = bias;
      Floats input = load_half(x + first + i, 0);
#pragma GCC unroll 4
      for (int tap = 0; tap < width; ++tap) {
        even = mul_add(taps[tap], input, even);
        input = load_half(x + first + i + tap, 1);
        odd = mul_add(taps[tap], input, odd);
      }
      store(even, values + i);
      store(odd, values + i + kLanes);
    }
    finish_pairs(params, run, values, count, first);
  }
}

/// `x` is the first tap's input for the first of `Tokens` tokens, which share their taps and most of their inputs.
template <int Width, int Tokens>
TW_NOINLINE void convolve_channel_pairs(const Conv1dParams& params, const int16_t* x, const OutputRun run) {
  const int width = Width > 0 ? Width : params.width;
  const int64_t step = params.x.col_stride;
  alignas(64) float values[Tokens][kPairsPiece];
  for (int64_t first = 0; first < run.count; first += kPairsPiece) {
    const int64_t count = lesser<int64_t>(kPairsPiece, run.count - first);
    for (int64_t i = first; i < first + count; i += 2 * kLanes) {
      TW_UNROLL_ALL
      for (int odd = 0; odd < 2; ++odd) {
        const int64_t at = i + (odd * kLanes);
        Floats acc[Tokens];
        TW_UNROLL_ALL
        for (Floats& sum : acc) sum = load(run.bias + at);
#pragma GCC unroll 4
        for (int tap = 0; tap < width; ++tap) {
          const Floats taps = load(run.taps + (tap * kTapPitch) + at);
          TW_UNROLL_ALL
          for (int t = 0; t < Tokens; ++t) acc[t] = mul_add(taps, load_half(x + ((tap + t) * step) + i, odd), acc[t]);
        }
        TW_UNROLL_ALL
        for (int t = 0; t < Tokens; ++t) store(acc[t], values[t] + (at - first));
      }
    }
    for (int t = 0; t < Tokens; ++t) {
      // The next tokens are prefetched in the order of memory, which is not that of these pieces.
      const auto [row, column] = std::div((first * Tokens) + (t * count), int64_t{run.count});
      OutputRun own = run;
      own.offset += t * params.out.col_stride;
      own.ahead += 2 * (((row + Tokens - 1) * step) + column - first);
      own.out_ahead = 2 * (((row + Tokens - t) * params.out.col_stride) + column - first);
      finish_pairs(params, own, values[t], count, first);
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
