// Folding nearest-neighbour upsampling into a filter. Along one axis, the even outputs are one convolution of the small
// image and the odd outputs another. These are the two phases. In each, taps that meet the same pixel become one.
#pragma once

#include "kernels/common/numeric.hpp"
#include "kernels/common/operands.hpp"

namespace tilewright {

struct FoldedAxis {
  int64_t tap_stride;  ///< This is the source's.
  int32_t taps;
  int32_t stride, before;
  bool merges;  ///< The dilation is 1. With an even one, no two taps meet the same pixel.

  /// It is 1 if the phase's first tap falls on the second copy of a pixel, which it then has to itself.
  [[nodiscard]] TW_FN int32_t parity(int32_t phase) const { return ((phase * stride) + before) & 1; }

  [[nodiscard]] TW_FN int32_t folded_taps(int32_t phase) const {
    return merges ? (parity(phase) + taps + 1) / 2 : taps;
  }

  /// A folded tap is the sum of the source's from this one up to that of the next.
  [[nodiscard]] TW_FN int32_t first_of(int32_t phase, int32_t folded) const {
    return merges ? lesser(greater((2 * folded) - parity(phase), 0), taps) : folded;
  }
};

/// Writes a dense (F, R', S', C) filter for each of the four phases, `phase_pitch` elements apart.
struct FoldFilter {
  MatrixRef source;  ///< This is (F, C) at the first tap.
  TW_GLOBAL void* target;
  FoldedAxis down, across;
  int64_t filters, channels, phase_pitch;

  [[nodiscard]] TW_FN int64_t count() const { return 4 * filters * channels; }

  TW_FN void operator()(int64_t index) const {
    const int64_t channel = index % channels;
    const int64_t filter = index / channels / 4;
    const auto phase = static_cast<int32_t>(index / channels % 4);
    const int32_t rows = down.folded_taps(phase / 2);
    const int32_t cols = across.folded_taps(phase % 2);
    const int64_t first = offset_of(source, 0, filter, channel);
    int64_t place = (phase * phase_pitch) + (filter * rows * cols * channels) + channel;
    for (int32_t row = 0; row < rows; ++row) {
      for (int32_t col = 0; col < cols; ++col, place += channels) {
        float sum = 0;
        for (int32_t r = down.first_of(phase / 2, row); r < down.first_of(phase / 2, row + 1); ++r) {
          for (int32_t s = across.first_of(phase % 2, col); s < across.first_of(phase % 2, col + 1); ++s) {
            sum += load_float(source.data, source.dtype, first + (r * down.tap_stride) + (s * across.tap_stride));
          }
        }
        store_float(target, source.dtype, place, sum);
      }
    }
  }
};

}  // namespace tilewright
