// Plain descriptions of a GEMM's operands, as kernels receive them. Strides count elements and may be zero or negative.
#pragma once

#include "kernels/common/portable.hpp"

namespace tilewright {

struct MatrixRef {
  TW_GLOBAL void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t row_stride = 0;
  int64_t col_stride = 0;
  DType dtype = DType::f32;
};

TW_FN int64_t offset_of(MatrixRef matrix, int64_t batch, int64_t row, int64_t col) {
  return (batch * matrix.batch_stride) + (row * matrix.row_stride) + (col * matrix.col_stride);
}

/// Absent when `data` is null. A stride of zero repeats one value.
struct VectorRef {
  const TW_GLOBAL void* data = nullptr;
  int64_t batch_stride = 0;
  int64_t stride = 0;
  DType dtype = DType::f32;
};

/// A convolution seen as a GEMM: m = (image, p, q), k = (r, s, c) with c fastest, and one batch entry for each group.
/// The image's channel stride is 1.
struct ConvGeometry {
  int64_t image_stride = 0, row_stride = 0, pixel_stride = 0;
  int32_t images = 0, height = 0, width = 0;
  int32_t channels = 0;  ///< This counts the channels of one group.
  int32_t filter_height = 0, filter_width = 0;
  int32_t out_height = 0, out_width = 0;
  int32_t pad_top = 0, pad_left = 0;
  int32_t stride_h = 1, stride_w = 1;
  int32_t dilation_h = 1, dilation_w = 1;
};

}  // namespace tilewright
