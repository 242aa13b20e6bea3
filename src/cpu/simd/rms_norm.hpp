// rms_norm, with the arithmetic of kernels/rows/elements.hpp on vectors.
#pragma once

#include "cpu/simd/epilogue.hpp"
#include "kernels/rows/elements.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// Fills whole vectors, with zeros after `count` elements.
inline void widen_row(RowRef row, int64_t col, int count, float* to) {
  widen(row.data, row.dtype, row.start + (col * row.stride), row.stride, count, to);
  store(splat(0.0F), to + count);
}

inline void narrow_row(const float* from, int count, RowRef row, int64_t col) {
  narrow(from, count, row.data, row.dtype, row.start + (col * row.stride), row.stride);
}

/// A row that is longer than a piece is read twice, and so is its weight for each row.
inline void rms_norm_rows(const RmsNormProblem& problem, int64_t first, int64_t last, Scratch& scratch) {
  constexpr int kPiece = 8192;
  constexpr int kPitch = kPiece + (2 * kSlack);
  static_assert(3 * kPitch <= kPackedWords);
  float* const values = scratch.packed;
  float* const residuals = values + kPitch;
  float* const weights = residuals + kPitch;
  const bool is_one_piece = problem.cols <= kPiece;
  const auto count_at = [&](int64_t col) { return static_cast<int>(lesser<int64_t>(kPiece, problem.cols - col)); };
  if (is_one_piece) load_terms(problem.weight, 0, 0, count_at(0), 0.0F, weights);

  for (int64_t row = first; row < last; ++row) {
    const RowRef x = row_of(problem.axes, problem.x, row);
    const RowRef residual = row_of(problem.axes, problem.residual, row);
    const auto load_sums = [&](int64_t col, int count) TW_TARGET_LAMBDA {
      widen_row(x, col, count, values);
      if (residual.data == nullptr) return;
      widen_row(residual, col, count, residuals);
      for (int i = 0; i < count; i += kLanes) store(load(values + i) + load(residuals + i), values + i);
    };
    float squares = 0;
    for (int64_t col = 0; col < problem.cols; col += kPiece) {
      const int count = count_at(col);
      load_sums(col, count);
      Floats sums = splat(0.0F);
      for (int i = 0; i < count; i += kLanes) sums = mul_add(load(values + i), load(values + i), sums);
      squares += sum_in_every_lane(sums)[0];
    }
    const Floats factor = splat(rows::inverse_rms(squares, static_cast<float>(problem.cols), problem.eps));
    const Floats offset = splat(problem.weight_offset);
    for (int64_t col = 0; col < problem.cols; col += kPiece) {
      const int count = count_at(col);
      if (!is_one_piece) {
        load_sums(col, count);
        load_terms(problem.weight, 0, col, count, 0.0F, weights);
      }
      if (problem.sum.data != nullptr) narrow_row(values, count, row_of(problem.axes, problem.sum, row), col);
      for (int i = 0; i < count; i += kLanes) {
        store((load(values + i) * factor) * (offset + load(weights + i)), values + i);
      }
      activate(problem.activation, values, count);
      narrow_row(values, count, row_of(problem.axes, problem.out, row), col);
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
