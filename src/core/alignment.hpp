// Whether an operand can be moved in aligned vectors of 16 bytes, as TMA, cp.async and vector loads all require.
#pragma once

#include <utility>

#include "core/problem.hpp"

namespace tilewright {

/// A GPU moves memory in sectors of this size.
inline constexpr int kSectorBytes = 32;

/// A stride along an axis of extent 1 is never stepped over, so it may be anything.
[[nodiscard]] inline bool keeps_alignment(int64_t stride, int64_t extent, DType dtype) {
  return extent <= 1 || stride * size_of(dtype) % kChunkBytes == 0;
}

[[nodiscard]] inline MatrixRef transposed(MatrixRef matrix) {
  std::swap(matrix.row_stride, matrix.col_stride);
  return matrix;
}

/// Whether rows are dense and start on 16-byte boundaries.
[[nodiscard]] inline bool has_vector_rows(const MatrixRef& matrix, int64_t batch, int64_t rows) {
  return matrix.col_stride == 1 && is_aligned(matrix.data, kChunkBytes) &&
         keeps_alignment(matrix.row_stride, rows, matrix.dtype) &&
         keeps_alignment(matrix.batch_stride, batch, matrix.dtype);
}

/// Whether each pixel of a convolution's image starts on a 16-byte boundary.
[[nodiscard]] inline bool has_aligned_pixels(const GemmProblem& problem) {
  const ConvGeometry& conv = problem.conv;
  const DType dtype = problem.a.dtype;
  return is_aligned(problem.a.data, kChunkBytes) && keeps_alignment(conv.image_stride, conv.images, dtype) &&
         keeps_alignment(conv.frame_stride, conv.depth, dtype) &&
         keeps_alignment(conv.row_stride, conv.height, dtype) && keeps_alignment(conv.pixel_stride, conv.width, dtype);
}

/// Whether, moreover, each group's channels are whole vectors of `bytes`, which is 16 or more.
[[nodiscard]] inline bool has_vector_pixels(const GemmProblem& problem, int bytes = kChunkBytes) {
  return has_aligned_pixels(problem) && int64_t{problem.conv.channels} * size_of(problem.a.dtype) % bytes == 0;
}

}  // namespace tilewright
