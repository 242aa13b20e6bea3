// The tiles of a channels-last convolution, for kernels that first widen and pad a tile's inputs into a patch.
#pragma once

#include "cpu/simd/vectors.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// The input positions that a tile needs along one axis. They are a plain interval, unless a large stride or dilation
/// would leave most of it unused. Then each tap has its own position for each output.
struct PatchAxis {
  PatchAxis(int outputs, int taps, int stride, int dilation) : outputs(outputs), stride(stride), dilation(dilation) {
    const int64_t span = ((outputs - 1) * int64_t{stride}) + ((taps - 1) * int64_t{dilation}) + 1;
    is_interval = span <= outputs * taps;
    extent = is_interval ? static_cast<int>(span) : outputs * taps;
  }

  [[nodiscard]] int of_output(int output) const { return is_interval ? output * stride : output; }
  [[nodiscard]] int of_tap(int tap) const { return tap * (is_interval ? dilation : outputs); }
  [[nodiscard]] int64_t input_at(int position) const {
    return is_interval ? position : (position % outputs * int64_t{stride}) + (position / outputs * int64_t{dilation});
  }

  int outputs, stride, dilation, extent;
  bool is_interval;
};

inline PatchAxis down(const ConvGeometry& conv, int rows) {
  return {rows, conv.filter_height, conv.stride_h, conv.dilation_h};
}
inline PatchAxis across(const ConvGeometry& conv, int cols) {
  return {cols, conv.filter_width, conv.stride_w, conv.dilation_w};
}

/// Cuts pixels [pixel, last) into rectangles, and gives each to the kernel's `tile`.
template <class Kernel>
void for_each_tile(const Kernel& kernel, const ConvGeometry& conv, int64_t pixel, int64_t last, int most_rows,
                   int most_cols) {
  const int width = conv.out_width;
  while (pixel < last) {
    // A band has several lines only if they are whole, and in one image.
    const auto cols = static_cast<int>(lesser(width - (pixel % width), last - pixel));
    const int64_t lines = lesser((last - pixel) / width, conv.out_height - (pixel / width % conv.out_height));
    const int rows = cols == width ? static_cast<int>(lesser<int64_t>(most_rows, lines)) : 1;
    for (int col = 0; col < cols; col += most_cols) {
      kernel.tile(pixel + col, down(conv, rows), across(conv, lesser(most_cols, cols - col)));
    }
    pixel += int64_t{rows} * cols;
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
