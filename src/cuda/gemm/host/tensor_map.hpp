// Encoding TMA descriptors. The driver's functions are looked up at run time, so nothing links against it.
#pragma once

#include <array>

#include "cuda/gemm/loader/params.hpp"
#include "kernels/common/operands.hpp"

namespace tilewright::cuda {

inline constexpr int kMapRank = 4;
inline constexpr int kMostMapAxes = 5;
inline constexpr int kNoSwizzle = 16;

/// Axis 0 is dense. Axes of extent 1 need no stride.
struct MapShape {
  const void* data = nullptr;
  DType dtype = DType::u8;
  std::array<int64_t, kMostMapAxes> extents{1, 1, 1, 1};
  std::array<int64_t, kMostMapAxes> strides{};  ///< These count elements.
  std::array<int, kMostMapAxes> box{1, 1, 1, 1};
  int swizzle_bytes = 128;
  int rank = kMapRank;
  bool fetches_ahead = false;  ///< L2 fetches the next line along with each.
};

TensorMap encode_tiled(const MapShape& shape);

/// This map is over (channel, x, y, image) or (channel, x, y, z, image). Its box is `box[0]` channels of `box[1]`
/// output pixels.
TensorMap encode_im2col(const MapShape& shape, const ConvGeometry& conv);

/// How far the filter's first tap travels past the last pixel of a row or column. It is negative if the tap stops
/// short.
constexpr int64_t upper_corner(int64_t extent, int64_t out_extent, int64_t pad, int64_t stride) {
  return ((out_extent - 1) * stride) + 1 - pad - extent;
}

}  // namespace tilewright::cuda
