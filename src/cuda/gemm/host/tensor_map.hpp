// Encoding TMA descriptors. The driver's functions are looked up at run time, so nothing links against it.
#pragma once

#include <array>

#include "cuda/gemm/sm90/params.hpp"

namespace tilewright::hopper {

inline constexpr int kMapRank = 4;

/// Axis 0 is dense. Axes of extent 1 need no stride.
struct MapShape {
  const void* data = nullptr;
  DType dtype = DType::u8;
  std::array<int64_t, 4> extents{1, 1, 1, 1};
  std::array<int64_t, 4> strides{};  ///< in elements
  std::array<int, 4> box{1, 1, 1, 1};
  int swizzle_bytes = 128;  ///< 16 for none
};

TensorMap encode_boxes(const MapShape& shape);

/// An im2col map over (channel, x, y, image), whose box is `box[0]` channels of `box[1]` output pixels.
TensorMap encode_pixels(const MapShape& shape, const ConvGeometry& conv);

/// How far the filter's first tap travels past the last pixel of a row or column; usually not that far, so negative.
constexpr int64_t upper_corner(int64_t extent, int64_t out_extent, int64_t pad, int64_t stride) {
  return ((out_extent - 1) * stride) + 1 - pad - extent;
}

}  // namespace tilewright::hopper
