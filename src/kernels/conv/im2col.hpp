// Addresses of a convolution's im2col matrix, which is never stored.
// Geometry is always an argument: Metal's compiler is known to crash on a loader that holds a copy of it.
#pragma once

#include "kernels/common/operands.hpp"

namespace tilewright::im2col {

/// A row: where the filter's first tap falls for one output pixel.
struct Anchor {
  int64_t offset;
  int32_t y, x;
};

/// A column. It is carried along k, so the main loop never divides.
struct Tap {
  int32_t r, s, c;
};

/// Rows past the last get an anchor that no tap brings into the image.
TW_FN Anchor anchor_of(const TW_THREAD ConvGeometry& conv, int64_t row) {
  const int64_t line = row / conv.out_width;
  const int64_t image = line / conv.out_height;
  if (image >= conv.images) return {0, conv.height, 0};
  const int32_t y = (static_cast<int32_t>(line - (image * conv.out_height)) * conv.stride_h) - conv.pad_top;
  const int32_t x = (static_cast<int32_t>(row - (line * conv.out_width)) * conv.stride_w) - conv.pad_left;
  return {(image * conv.image_stride) + (y * conv.row_stride) + (x * conv.pixel_stride), y, x};
}

TW_FN Tap tap_of(const TW_THREAD ConvGeometry& conv, int64_t k) {
  if (conv.channels == 0) return {conv.filter_height, 0, 0};
  const auto position = static_cast<int32_t>(k / conv.channels);
  return {position / conv.filter_width, position % conv.filter_width,
          static_cast<int32_t>(k - (int64_t{position} * conv.channels))};
}

TW_FN Tap advance(const TW_THREAD ConvGeometry& conv, Tap tap, int steps) {
  TW_NO_UNROLL
  for (tap.c += steps; tap.c >= conv.channels && tap.r < conv.filter_height; tap.c -= conv.channels) {
    if (++tap.s == conv.filter_width) tap = {tap.r + 1, 0, tap.c};
  }
  return tap;
}

/// False in the padding, and past the last row or column.
TW_FN bool in_image(const TW_THREAD ConvGeometry& conv, Anchor anchor, Tap tap) {
  const uint32_t y = static_cast<uint32_t>(anchor.y) + static_cast<uint32_t>(tap.r * conv.dilation_h);
  const uint32_t x = static_cast<uint32_t>(anchor.x) + static_cast<uint32_t>(tap.s * conv.dilation_w);
  return tap.r < conv.filter_height && y < static_cast<uint32_t>(conv.height) && x < static_cast<uint32_t>(conv.width);
}

/// To be added to an anchor's offset.
TW_FN int64_t offset_of(const TW_THREAD ConvGeometry& conv, Tap tap) {
  return (conv.row_stride * conv.dilation_h * tap.r) + (conv.pixel_stride * conv.dilation_w * tap.s) + tap.c;
}

}  // namespace tilewright::im2col
