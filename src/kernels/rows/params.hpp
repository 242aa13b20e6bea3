// The operations that work on each row by itself, as kernels receive them: rms_norm, rotary_embedding, softmax_top_k.
#pragma once

#include "kernels/common/operands.hpp"

namespace tilewright {

TW_CONSTANT int kMaxRowAxes = 7;

/// A tensor whose rows lie along several axes, the fastest first. It is absent when `data` is null.
struct RowsRef {
  TW_GLOBAL void* data = nullptr;
  int64_t strides[kMaxRowAxes] = {};
  int64_t col_stride = 0;
  DType dtype = DType::f32;
};

/// The axes along which the rows of a problem's tensors lie.
struct RowAxes {
  int64_t extents[kMaxRowAxes] = {1, 1, 1, 1, 1, 1, 1};
  int32_t count = 0;  ///< The extents after this many are 1.
};

/// out = activation(h / sqrt(mean(h^2) + eps) * (weight_offset + weight)), where h = x + residual, and sum = h.
/// `out` may be x itself, and `sum` may be the residual itself. Both have x's type.
struct RmsNormProblem {
  RowsRef x, residual, out, sum;
  VectorRef weight;  ///< If it is absent, it counts as zeros, and `weight_offset` is 1.
  RowAxes axes;
  int64_t rows = 0, cols = 0;
  float eps = 0, weight_offset = 0;
  Activation activation = Activation::none;
};

/// One row of a tensor.
struct RowRef {
  TW_GLOBAL void* data;
  int64_t start, stride;
  DType dtype;
};

TW_FN RowRef row_of(const TW_THREAD RowAxes& axes, const TW_THREAD RowsRef& tensor, int64_t row) {
  int64_t start = 0;
  for (int axis = 0; axis < axes.count; ++axis) {
    start += row % axes.extents[axis] * tensor.strides[axis];
    row /= axes.extents[axis];
  }
  return {tensor.data, start, tensor.col_stride, tensor.dtype};
}

TW_FN RowRef row_of(MatrixRef matrix, int64_t batch, int64_t row) {
  return {matrix.data, offset_of(matrix, batch, row, 0), matrix.col_stride, matrix.dtype};
}

TW_FN RowRef row_of(VectorRef vector) {
  return {const_cast<TW_GLOBAL void*>(vector.data), 0, vector.stride, vector.dtype};
}

/// The queries or the keys. Both matrices are (batch, token, column) of the first head.
struct Heads {
  MatrixRef in, out;
  int64_t in_head_stride = 0, out_head_stride = 0;
  VectorRef weight;  ///< If it is present, each head is normalised first.
  int64_t count = 0;
};

/// Columns i and i + cols / 2 of each head, a and b, become a * cos[i] - b * sin[i] and b * cos[j] + a * sin[j], where
/// j is the second column. Queries and keys have one type, and both or neither have a weight.
struct RotaryProblem {
  Heads q, k;
  MatrixRef cos, sin;  ///< These are (batch, token, column).
  int64_t batch = 0, tokens = 0, cols = 0;
  float eps = 0, weight_offset = 0;

  [[nodiscard]] TW_FN int64_t heads() const { return q.count + k.count; }
  [[nodiscard]] TW_FN int64_t rows() const { return batch * tokens * heads(); }
  [[nodiscard]] TW_FN bool normalizes() const { return q.weight.data != nullptr; }
};

/// The rows that one head of one token reads and writes.
struct HeadRows {
  RowRef in, out, weight, cos, sin;
};

TW_FN HeadRows rows_of_head(const TW_THREAD RotaryProblem& problem, int64_t batch, int64_t token, int64_t head) {
  const bool is_key = head >= problem.q.count;
  const TW_THREAD Heads& heads = is_key ? problem.k : problem.q;
  if (is_key) head -= problem.q.count;
  HeadRows rows{row_of(heads.in, batch, token), row_of(heads.out, batch, token), row_of(heads.weight),
                row_of(problem.cos, batch, token), row_of(problem.sin, batch, token)};
  rows.in.start += head * heads.in_head_stride;
  rows.out.start += head * heads.out_head_stride;
  return rows;
}

/// The k largest of each row's softmax, the largest first. Among equals the lower column wins, and NaN beats all.
struct TopKProblem {
  RowsRef logits;
  RowsRef weights;  ///< These are fp32.
  RowsRef ids;      ///< These are i64.
  RowAxes axes;
  int64_t rows = 0;
  int32_t cols = 0, k = 0;
  bool renormalize = false;  ///< If true, a row's k weights add up to 1.
};

}  // namespace tilewright
