// A depthwise filter would load a vector for every product. Neighbouring outputs along an axis share their loads
// instead, a chain of neighbouring taps at a time.
#pragma once

#include "cpu/simd/vectors.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

inline constexpr int kChainOutputs = 8;

/// Output i gains input i + r times tap r, for each r below `length`. Inputs lie `pitch` apart, and taps `step` apart.
/// A `Tap` is a float for all lanes, or a vector with one for each.
template <class Tap, int Length = kLongestChain>
TW_SIMD_INLINE void add_chain(int length, const float* inputs, int64_t pitch, const float* weights, int64_t step,
                              Floats (&acc)[kChainOutputs][1]) {
  if constexpr (Length > 1) {
    if (length < Length) return add_chain<Tap, Length - 1>(length, inputs, pitch, weights, step, acc);
  }
  asm volatile("" : "+r"(inputs));  // Otherwise GCC hoists the loads that all lengths share, and spills sums.
  Floats taps[Length];
  TW_UNROLL_ALL
  for (int r = 0; r < Length; ++r, weights += step)
    taps[r] = std::is_same_v<Tap, float> ? splat(*weights) : load(weights);
  TW_UNROLL_ALL
  for (int i = 0; i < kChainOutputs + Length - 1; ++i, inputs += pitch) {
    // Otherwise GCC keeps an offset for each input on the stack.
    if (!__builtin_constant_p(pitch)) asm("" : "+r"(inputs));
    const Floats values = load(inputs);
    TW_UNROLL_ALL
    for (int r = 0; r < Length; ++r) {
      if (i - r >= 0 && i - r < kChainOutputs) accumulate(taps[r], values, acc[i - r][0]);
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
