// rms_norm, with the arithmetic of kernels/rows/elements.hpp on vectors.
#pragma once

#include <algorithm>

#include "cpu/simd/elementwise.hpp"
#include "kernels/rows/elements.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// A run of elements along a row, or across neighbouring rows, in each of the problem's tensors.
class NormRun {
 public:
  static constexpr int kLongest = 8192;

  static float* buffer(Scratch& scratch, int index) {
    constexpr int kPitch = kLongest + (2 * kSlack);
    static_assert(5 * kPitch <= kPackedWords);
    return scratch.packed + (index * kPitch);
  }

  /// It uses the first two buffers.
  TW_SIMD_INLINE NormRun(RowRef x, RowRef residual, int count, Scratch& scratch)
      : count_(count), values_(buffer(scratch, 0)), sums_(floats_at(values_)) {
    if (residual.data == nullptr) {
      sums_ = with_vectors(x, count, values_);
      return;
    }
    float* const residuals = buffer(scratch, 1);
    widen_row(x, count, values_);
    widen_row(residual, count, residuals);
    for (int i = 0; i < count; i += kLanes) store(load(values_ + i) + load(residuals + i), values_ + i);
  }

  /// These are x plus the residual.
  [[nodiscard]] RowRef sums() const { return sums_; }

  template <class Map>
  TW_SIMD_INLINE void write(RowRef sum, RowRef out, Activation activation, const Map& map) const {
    if (sum.data != nullptr) narrow_row(values_, count_, sum);
    map_row(sums_, out, count_, activation, values_, map);
  }

 private:
  int count_;
  float* values_;
  RowRef sums_;
};

/// Rows [first, first + count) along the fastest axis, in each of the problem's tensors.
struct NormRows {
  NormRows(const RmsNormProblem& problem, int64_t first, int64_t last)
      : count(lesser(last - first, problem.axes.extents[0] - (first % problem.axes.extents[0]))),
        x(at(problem.axes, problem.x, first)),
        residual(at(problem.axes, problem.residual, first)),
        out(at(problem.axes, problem.out, first)),
        sum(at(problem.axes, problem.sum, first)) {}

  struct Matrix {
    RowRef first;
    int64_t pitch;

    [[nodiscard]] RowRef along(int64_t row, int64_t col) const {
      return {first.data, first.start + (row * pitch) + (col * first.stride), first.stride, first.dtype};
    }
    [[nodiscard]] RowRef across(int64_t col) const { return {first.data, along(0, col).start, pitch, first.dtype}; }
  };

  static Matrix at(const RowAxes& axes, const RowsRef& tensor, int64_t row) {
    return {row_of(axes, tensor, row), tensor.strides[0]};
  }

  int64_t count;
  Matrix x, residual, out, sum;
};

/// Vectors run along rows. A row that is longer than a run is read twice, and so is its weight for each row.
__attribute__((flatten)) inline void normalize_along(const RmsNormProblem& problem, const NormRows& rows,
                                                     Scratch& scratch) {
  constexpr int kPiece = NormRun::kLongest;
  float* const weights = NormRun::buffer(scratch, 2);
  const bool is_one_piece = problem.cols <= kPiece;
  const auto count_at = [&](int64_t col) { return static_cast<int>(lesser<int64_t>(kPiece, problem.cols - col)); };
  const Floats offset = splat(problem.weight_offset);
  if (is_one_piece) load_terms(problem.weight, 0, 0, count_at(0), 0.0F, weights);
  for (int64_t row = 0; row < rows.count; ++row) {
    const auto run_at = [&](int64_t col) TW_TARGET_LAMBDA {
      return NormRun(rows.x.along(row, col), rows.residual.along(row, col), count_at(col), scratch);
    };
    NormRun run = run_at(0);
    float squares = 0;
    for (int64_t col = 0; col < problem.cols; col += kPiece) {
      if (col > 0) run = run_at(col);
      Bundle sums(0.0F);
      for_each_vector(run.sums(), count_at(col), splat(0.0F),
                      [&](int v, Floats values) TW_TARGET_LAMBDA { sums[v] = mul_add(values, values, sums[v]); });
      squares += total_of(sums);
    }
    const Floats factor = splat(rows::inverse_rms(squares, static_cast<float>(problem.cols), problem.eps));
    for (int64_t col = 0; col < problem.cols; col += kPiece) {
      if (!is_one_piece) {
        run = run_at(col);
        load_terms(problem.weight, 0, col, count_at(col), 0.0F, weights);
      }
      run.write(rows.sum.along(row, col), rows.out.along(row, col), problem.activation,
                [&](int64_t i, Floats values)
                    TW_TARGET_LAMBDA { return (values * factor) * (offset + load(weights + i)); });
    }
  }
}

/// A vector holds one column of neighbouring rows.
__attribute__((flatten)) inline void normalize_across(const RmsNormProblem& problem, const NormRows& rows,
                                                      Scratch& scratch) {
  constexpr int kPiece = 128;  // So many columns are summed apart, which keeps the rounding of long rows small.
  const auto count = static_cast<int>(rows.count);
  float* const weights = NormRun::buffer(scratch, 2);
  float* const parts = NormRun::buffer(scratch, 3);
  float* const factors = NormRun::buffer(scratch, 4);
  const auto run_at = [&](int64_t col) TW_TARGET_LAMBDA {
    return NormRun(rows.x.across(col), rows.residual.across(col), count, scratch);
  };
  // The runs lie too far apart for the hardware to follow.
  const auto fetch = [&](RowRef run) TW_TARGET_LAMBDA {
    const uintptr_t start = reinterpret_cast<uintptr_t>(run.data) + (run.start * size_of(run.dtype));
    for (int byte = 0; byte < count * size_of(run.dtype); byte += 64) prefetch(start + byte);
  };
  constexpr int kAhead = 4;
  fill(factors, count + kLanes, 0.0F);
  for (int64_t first = 0; first < problem.cols; first += kPiece) {
    fill(parts, count + kLanes, 0.0F);
    for (int64_t col = first; col < lesser(first + kPiece, problem.cols); ++col) {
      fetch(rows.x.across(col + kAhead));
      map_row(run_at(col).sums(), floats_at(parts), greater(count, kLanes), Activation::none, parts,
              [&](int64_t i, Floats values) TW_TARGET_LAMBDA { return mul_add(values, values, load(parts + i)); });
    }
    for (int i = 0; i < count; i += kLanes) store(load(factors + i) + load(parts + i), factors + i);
  }
  for (int i = 0; i < count; ++i)
    factors[i] = rows::inverse_rms(factors[i], static_cast<float>(problem.cols), problem.eps);
  for (int64_t col = 0; col < problem.cols; ++col) {
    if (col % kPiece == 0) {
      load_terms(problem.weight, 0, col, static_cast<int>(lesser<int64_t>(kPiece, problem.cols - col)), 0.0F, weights);
    }
    const Floats weight = splat(problem.weight_offset + weights[col % kPiece]);
    fetch(rows.out.across(col + kAhead));
    run_at(col).write(rows.sum.across(col), rows.out.across(col), problem.activation,
                      [&](int64_t i, Floats values) TW_TARGET_LAMBDA { return (values * load(factors + i)) * weight; });
  }
}

inline void rms_norm_rows(const RmsNormProblem& problem, int64_t first, int64_t last, Scratch& scratch) {
  const bool is_across = normalizes_across_rows(problem);
  // A block of rows should stay in L2, but its runs must be long enough to read memory well.
  const int64_t most = is_across ? std::clamp<int64_t>(64 * 1024 / problem.cols / kSlack * kSlack, 512, 2048) : last;
  while (first < last) {
    const NormRows rows(problem, first, lesser(last, first + most));
    (is_across ? normalize_across : normalize_along)(problem, rows, scratch);
    first += rows.count;
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
