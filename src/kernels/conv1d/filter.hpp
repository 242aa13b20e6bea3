// The arithmetic of causal conv1d. Every GPU kernel adds its taps here, so all of them give the same bits.
#pragma once

#include "kernels/common/arithmetic.hpp"

namespace tilewright::conv1d {

/// One channel's filter. A filter narrower than `Taps` takes the last places.
template <int Taps>
struct Filter {
  float taps[Taps];
  float bias;

  /// `window` holds the latest inputs, with the newest last. The first `unused` places are skipped rather than
  /// multiplied by zero, because 0 * NaN is not 0.
  [[nodiscard]] TW_FN float apply(const TW_THREAD float* window, int unused) const {
    float accumulator = bias;
    TW_UNROLL
    for (int i = 0; i < Taps; ++i) {
      if (i == Taps - 1 || i >= unused) accumulator = fused_multiply_add(taps[i], window[i], accumulator);
    }
    return accumulator;
  }
};

}  // namespace tilewright::conv1d
