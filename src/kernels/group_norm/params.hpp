// group_norm, as kernels receive it.
#pragma once

#include "kernels/common/operands.hpp"
#include "kernels/epilogue/activations.hpp"

namespace tilewright {

namespace moments {

struct Moments;

/// A product can write the moments of its output, in parts of this many rows and columns.
TW_CONSTANT int kPartRows = 192;
TW_CONSTANT int kPartCols = 4;

}  // namespace moments

struct GroupNormProblem {
  MatrixRef x, out;        ///< These are (image, pixel, channel), and have one type. `out` may be x itself.
  VectorRef weight, bias;  ///< Either may be absent.
  int64_t batch = 0, pixels = 0, channels = 0;
  int64_t group_channels = 0;
  float eps = 0;
  Activation activation = Activation::none;

  /// Whether a pixel's channels lie closer together than a channel's pixels.
  [[nodiscard]] TW_FN bool is_channels_last() const {
    const int64_t pixel_step = greater(x.row_stride, -x.row_stride);
    return channels > 1 && (pixels == 1 || greater(x.col_stride, -x.col_stride) < pixel_step);
  }
};

}  // namespace tilewright
