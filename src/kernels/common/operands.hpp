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

/// Integers of i32 or i64, or one-byte flags. They are absent when `data` is null.
struct IndexRef {
  const TW_GLOBAL void* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::i32;
};

TW_FN int64_t index_or(IndexRef indices, int64_t at, int64_t absent) {
  if (indices.data == nullptr) return absent;
  if (indices.dtype == DType::i32) return static_cast<const TW_GLOBAL int32_t*>(indices.data)[at * indices.stride];
  if (indices.dtype == DType::i64) return static_cast<const TW_GLOBAL int64_t*>(indices.data)[at * indices.stride];
  return static_cast<const TW_GLOBAL uint8_t*>(indices.data)[at * indices.stride];
}

/// Rows offsets[e] to offsets[e + 1] of a product meet expert e. There are no groups when `offsets` is null.
/// Routes neither read nor write the rows that are in no group.
struct RowGroups {
  const TW_GLOBAL int32_t* offsets = nullptr;  ///< There are count + 1. They never decrease, and lie within [0, m].
  const TW_GLOBAL int32_t* sources = nullptr;  ///< If they are present, row i of the product reads row sources[i] of A.
  int32_t count = 0;
  int64_t source_rows = 0;  ///< With `sources`, A has this many rows.
};

/// A convolution seen as a GEMM: m = (image, o, p, q), k = (t, r, s, c) with c fastest, and one batch entry for each
/// group. The image's channel stride is 1. A 2-D convolution leaves the members for depth as they are.
struct ConvGeometry {
  int64_t image_stride = 0, row_stride = 0, pixel_stride = 0;
  int32_t images = 0, height = 0, width = 0;
  int32_t channels = 0;  ///< This counts the channels of one group.
  int32_t filter_height = 0, filter_width = 0;
  int32_t out_height = 0, out_width = 0;
  int32_t pad_top = 0, pad_left = 0;
  int32_t stride_h = 1, stride_w = 1;
  int32_t dilation_h = 1, dilation_w = 1;
  int64_t frame_stride = 0;
  int32_t depth = 1, filter_depth = 1, out_depth = 1;
  int32_t pad_front = 0, stride_d = 1, dilation_d = 1;

  [[nodiscard]] TW_FN bool is_3d() const { return depth > 1 || filter_depth > 1 || out_depth > 1 || pad_front > 0; }
};

}  // namespace tilewright
