// Folding nearest-neighbour upsampling into a filter. Along one axis, the even outputs are one convolution of the small
// image and the odd outputs another. These are the two phases. In each, taps that meet the same pixel become one.
#pragma once

#include "kernels/common/numeric.hpp"
#include "kernels/common/operands.hpp"
#include "kernels/common/registers.hpp"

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

/// Writes a dense (F, R', S', `padded_channels`) filter for each of the four phases, `phase_pitch` elements apart.
struct FoldFilter {
  MatrixRef source;  ///< This is (F, C) at the first tap.
  TW_GLOBAL void* target;
  FoldedAxis down, across;
  int64_t filters, channels, padded_channels, phase_pitch;

  [[nodiscard]] TW_FN int64_t count() const { return filters * padded_channels; }

  TW_FN void operator()(int64_t index) const {
    const int64_t filter = index / padded_channels;
    const int64_t channel = index - (filter * padded_channels);
    if (down.taps != 3 || across.taps != 3 || !down.merges || !across.merges) return fold_any(filter, channel);
    if (source.dtype == DType::bf16) return fold_3x3<DType::bf16>(filter, channel);
    if (source.dtype == DType::f16) return fold_3x3<DType::f16>(filter, channel);
    fold_3x3<DType::f32>(filter, channel);
  }

  [[nodiscard]] TW_FN float tap(DType dtype, int64_t filter, int64_t channel, int32_t r, int32_t s) const {
    const int64_t offset = offset_of(source, 0, filter, channel) + (r * down.tap_stride) + (s * across.tap_stride);
    return channel < channels ? load_float(source.data, dtype, offset) : 0.0F;
  }

  /// Nearly every model has this filter. Each tap is read once, and the middle one joins the first or the last.
  template <DType Type>
  TW_FN void fold_3x3(int64_t filter, int64_t channel) const {
    Array<float, 9> taps;
    TW_UNROLL
    for (int32_t i = 0; i < 9; ++i) taps[i] = tap(Type, filter, channel, i / 3, i % 3);
    TW_UNROLL
    for (int32_t phase = 0; phase < 4; ++phase) {
      const int64_t first = (phase * phase_pitch) + (filter * 4 * padded_channels) + channel;
      TW_UNROLL
      for (int32_t folded = 0; folded < 4; ++folded) {
        const int32_t r = folded / 2 * 2;
        const int32_t s = folded % 2 * 2;
        const bool has_middle_row = down.parity(phase / 2) == folded / 2;
        const bool has_middle_col = across.parity(phase % 2) == folded % 2;
        const float outer = taps[(3 * r) + s] + (has_middle_col ? taps[(3 * r) + 1] : 0.0F);
        const float middle = taps[3 + s] + (has_middle_col ? taps[4] : 0.0F);
        store_float(target, Type, first + (folded * padded_channels), outer + (has_middle_row ? middle : 0.0F));
      }
    }
  }

  TW_FN void fold_any(int64_t filter, int64_t channel) const {
    for (int32_t phase = 0; phase < 4; ++phase) {
      const int32_t rows = down.folded_taps(phase / 2);
      const int32_t cols = across.folded_taps(phase % 2);
      int64_t place = (phase * phase_pitch) + (filter * rows * cols * padded_channels) + channel;
      for (int32_t row = 0; row < rows; ++row) {
        for (int32_t col = 0; col < cols; ++col, place += padded_channels) {
          float sum = 0;
          for (int32_t r = down.first_of(phase / 2, row); r < down.first_of(phase / 2, row + 1); ++r) {
            for (int32_t s = across.first_of(phase % 2, col); s < across.first_of(phase % 2, col + 1); ++s)
              sum += tap(source.dtype, filter, channel, r, s);
          }
          store_float(target, source.dtype, place, sum);
        }
      }
    }
  }
};

}  // namespace tilewright
