// Addresses of a convolution's im2col matrix, which is never stored.
// Geometry is always an argument: Metal's compiler is known to crash on a loader that holds a copy of it.
#pragma once

#include "kernels/common/operands.hpp"

namespace tilewright::im2col {

/// A row: where the filter's first tap falls for one output pixel.
struct Anchor {
  int64_t offset;
  int32_t z, y, x;
};

/// A column. It is carried along k, so the main loop never divides.
struct Tap {
  int32_t t, r, s, c;
};

/// Rows past the last get an anchor that no tap brings into the image.
TW_FN Anchor anchor_of(const TW_THREAD ConvGeometry& conv, int64_t row) {
  const int64_t line = row / conv.out_width;
  const int64_t frame = line / conv.out_height;
  const int64_t image = conv.out_depth == 1 ? frame : frame / conv.out_depth;
  if (image >= conv.images) return {0, 0, conv.height, 0};
  const int32_t z = (static_cast<int32_t>(frame - (image * conv.out_depth)) * conv.stride_d) - conv.pad_front;
  const int32_t y = (static_cast<int32_t>(line - (frame * conv.out_height)) * conv.stride_h) - conv.pad_top;
  const int32_t x = (static_cast<int32_t>(row - (line * conv.out_width)) * conv.stride_w) - conv.pad_left;
  return {(image * conv.image_stride) + (z * conv.frame_stride) + (y * conv.row_stride) + (x * conv.pixel_stride), z, y,
          x};
}

TW_FN Tap tap_of(const TW_THREAD ConvGeometry& conv, int64_t k) {
  if (k < conv.channels) return {0, 0, 0, static_cast<int32_t>(k)};
  if (conv.channels == 0) return {conv.filter_depth, 0, 0, 0};
  const auto position = static_cast<int32_t>(k / conv.channels);
  const int32_t filter_row = position / conv.filter_width;
  return {filter_row / conv.filter_height, filter_row % conv.filter_height, position % conv.filter_width,
          static_cast<int32_t>(k - (int64_t{position} * conv.channels))};
}

/// The same channel of the first tap in the filter's next row.
TW_FN Tap next_filter_row(const TW_THREAD ConvGeometry& conv, Tap tap) {
  return tap.r + 1 == conv.filter_height ? Tap{tap.t + 1, 0, 0, tap.c} : Tap{tap.t, tap.r + 1, 0, tap.c};
}

TW_FN Tap advance(const TW_THREAD ConvGeometry& conv, Tap tap, int steps) {
  TW_NO_UNROLL
  for (tap.c += steps; tap.c >= conv.channels && tap.t < conv.filter_depth; tap.c -= conv.channels) {
    if (++tap.s == conv.filter_width) tap = next_filter_row(conv, tap);
  }
  return tap;
}

/// Whether the tap falls on a line of the image, though perhaps beyond its ends.
TW_FN bool on_a_line(const TW_THREAD ConvGeometry& conv, Anchor anchor, Tap tap) {
  const uint32_t z = static_cast<uint32_t>(anchor.z) + static_cast<uint32_t>(tap.t * conv.dilation_d);
  const uint32_t y = static_cast<uint32_t>(anchor.y) + static_cast<uint32_t>(tap.r * conv.dilation_h);
  return tap.t < conv.filter_depth && z < static_cast<uint32_t>(conv.depth) && y < static_cast<uint32_t>(conv.height);
}

/// False in the padding, and past the last row or column.
TW_FN bool in_image(const TW_THREAD ConvGeometry& conv, Anchor anchor, Tap tap) {
  const uint32_t x = static_cast<uint32_t>(anchor.x) + static_cast<uint32_t>(tap.s * conv.dilation_w);
  return on_a_line(conv, anchor, tap) && x < static_cast<uint32_t>(conv.width);
}

/// To be added to an anchor's offset.
TW_FN int64_t offset_of(const TW_THREAD ConvGeometry& conv, Tap tap) {
  return (conv.frame_stride * conv.dilation_d * tap.t) + (conv.row_stride * conv.dilation_h * tap.r) +
         (conv.pixel_stride * conv.dilation_w * tap.s) + tap.c;
}

}  // namespace tilewright::im2col
