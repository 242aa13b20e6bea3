// group_norm's two passes. Both take a block in lines, each of which is evenly spaced in x and in the output.
#pragma once

#include <algorithm>

#include "cpu/simd/elementwise.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

inline constexpr int kNormLine = 1024;

/// Up to this many lines are summed in fp32.
inline constexpr int kNormRun = 64;

/// A block as rows along its faster axis. Long rows are cut into lines, and short ones that touch are joined.
class NormLines {
 public:
  /// It takes columns [col, col + cols) of `rows` rows.
  struct Line {
    int64_t row, col;
    int rows, cols;

    [[nodiscard]] int length() const { return rows * cols; }
  };

  NormLines(const GroupNormProblem& problem, const NormBlock& block, Scratch& scratch)
      : x_(rows_of(problem, problem.x, block)), out_(rows_of(problem, problem.out, block)), buffers_(scratch.packed) {
    const int64_t channels = block.groups * problem.group_channels;
    rows = problem.is_channels_last() ? block.pixels : channels;
    cols = problem.is_channels_last() ? channels : block.pixels;
    const bool rows_touch = x_.row_stride == cols * x_.col_stride && out_.row_stride == cols * out_.col_stride;
    // With channels last, each column of a line has a cost of its own, which a few lines must share.
    const int64_t most = problem.is_channels_last() ? rows / 16 : rows;
    joined = rows_touch ? static_cast<int>(greater<int64_t>(lesser(kNormLine / cols, most), 1)) : 1;
  }

  [[nodiscard]] Line line(int64_t row, int64_t col) const {
    return {row, col, static_cast<int>(lesser<int64_t>(joined, rows - row)),
            static_cast<int>(lesser<int64_t>(kNormLine, cols - col))};
  }

  [[nodiscard]] float* buffer(int index) const { return buffers_ + (int64_t{index} * (kNormLine + (2 * kSlack))); }

  [[nodiscard]] RowRef x(const Line& line) const { return from_element(row_of(x_, 0, line.row), line.col); }
  [[nodiscard]] RowRef out(const Line& line) const { return from_element(row_of(out_, 0, line.row), line.col); }

  /// Whole lines of x lie this many bytes apart.
  [[nodiscard]] int64_t line_bytes() const { return joined * x_.row_stride * size_of(x_.dtype); }

  int64_t rows, cols;
  int joined;

 private:
  static MatrixRef rows_of(const GroupNormProblem& problem, MatrixRef matrix, const NormBlock& block) {
    const int64_t first = offset_of(matrix, block.image, block.pixel, block.group * problem.group_channels);
    matrix.data = static_cast<std::byte*>(matrix.data) + (first * size_of(matrix.dtype));
    if (!problem.is_channels_last()) std::swap(matrix.row_stride, matrix.col_stride);
    return matrix;
  }

  MatrixRef x_, out_;
  float* buffers_;
};

/// Calls visit(group, first, last) for each group's columns of a row that starts at channel `col` of the block.
template <class Visit>
TW_SIMD_INLINE void for_each_group(int64_t group_channels, int64_t col, int cols, Visit visit) {
  int64_t group = col / group_channels;
  for (int first = 0; first < cols; ++group) {
    const auto last = static_cast<int>(lesser<int64_t>(((group + 1) * group_channels) - col, cols));
    visit(group, first, last);
    first = last;
  }
}

/// Fills a range, and perhaps part of a vector after it.
TW_SIMD_INLINE void spread(float value, float* values, int from, int to) {
  for (int i = from; i < to; i += kLanes) store(splat(value), values + i);
}

/// Repeats a row's terms for each row that is joined to it. Zeros follow.
inline void repeat_row(float* terms, int cols, int rows) {
  for (int row = 1; row < rows; ++row) std::copy_n(terms, cols, terms + (int64_t{row} * cols));
  store(splat(0.0F), terms + (int64_t{rows} * cols));
}

/// Leaves the sum of the joined rows in the first of them.
inline void add_rows_up(float* terms, int cols, int rows) {
  for (; rows > 1; rows -= rows / 2) {
    const int count = rows / 2 * cols;
    const float* const upper = terms + ((rows * cols) - count);
    int i = 0;
    for (; i + kLanes <= count; i += kLanes) store(load(terms + i) + load(upper + i), terms + i);
    for (; i < count; ++i) terms[i] += upper[i];
  }
}

TW_SIMD_INLINE float sum_of_range(const float* values, int from, int to) {
  float sum = 0;
  if (to - from >= kLanes) {
    Floats sums = splat(0.0F);
    for (; from + kLanes <= to; from += kLanes) sums += load(values + from);
    sum = sum_in_every_lane(sums)[0];
  }
  for (; from < to; ++from) sum += values[from];
  return sum;
}

/// The distances are from a rough mean.
__attribute__((flatten)) inline GroupSums sums_of_line(RowRef line, int length) {
  Bundle sums(0.0F);
  for_each_vector(line, length, splat(0.0F), [&](int v, Floats values) TW_TARGET_LAMBDA { sums[v] += values; });
  const float mean = total_of(sums) / static_cast<float>(length);
  Bundle squares = sums = Bundle(0.0F);
  for_each_vector(line, length, splat(mean), [&](int v, Floats distances) TW_TARGET_LAMBDA {
    sums[v] += distances;
    squares[v] = mul_add(distances, distances, squares[v]);
  });
  return {mean, static_cast<double>(length), total_of(sums), total_of(squares)};
}

/// Each column's sums of distances from its origin.
struct ColumnSums {
  float *origins, *sums, *squares;

  /// Reads whole vectors of `Count` lines, which lie `pitch` bytes apart, and prefetches as many again.
  template <DType Type, int Count>
  void add(const uint8_t* from, int64_t pitch, int length) const {
    const ColumnSums own = *this;  // The stores cannot alias a local copy.
    for (int i = 0; i < length; i += kLanes, from += kLanes * size_of(Type)) {
      const Floats origin = load(own.origins + i);
      Floats sum = load(own.sums + i);
      Floats square = load(own.squares + i);
      if (Count > 1 && i * size_of(Type) % 64 == 0) {
        TW_UNROLL_ALL
        for (int line = Count; line < 2 * Count; ++line) prefetch(reinterpret_cast<uintptr_t>(from) + (line * pitch));
      }
      TW_UNROLL_ALL
      for (int line = 0; line < Count; ++line) {
        const Floats distances = load_as<Type>(from + (line * pitch)) - origin;
        sum += distances;
        square = mul_add(distances, distances, square);
      }
      store(sum, own.sums + i);
      store(square, own.squares + i);
    }
  }
};

/// Sums a run of lines. A group's distances are from its mean in the first line.
inline void sum_columns(const NormLines& lines, NormLines::Line first, int64_t group_channels, GroupSums* groups) {
  constexpr int kTogether = 4;
  float* const values = lines.buffer(0);
  const ColumnSums columns{lines.buffer(1), lines.buffer(2), lines.buffer(3)};
  const int length = first.length();
  widen_row(lines.x(first), length, values);
  add_rows_up(values, first.cols, first.rows);
  for_each_group(group_channels, first.col, first.cols, [&](int64_t /*group*/, int from, int to) TW_TARGET_LAMBDA {
    spread(sum_of_range(values, from, to) / static_cast<float>((to - from) * first.rows), columns.origins, from, to);
  });
  repeat_row(columns.origins, first.cols, first.rows);
  for (float* buffer : {columns.sums, columns.squares}) fill(buffer, round_up(length, kLanes), 0.0F);
  const int64_t end = lesser(first.row + (int64_t{kNormRun} * lines.joined), lines.rows);
  int64_t row = first.row;
  if (const RowRef x = lines.x(first); x.stride == 1 && length % kLanes == 0) {
    visit_float_type(x.dtype, [&]<DType Type>(TypeTag<Type>) TW_TARGET_LAMBDA {
      for (const int rows = kTogether * lines.joined; row + rows <= end; row += rows) {
        columns.add<Type, kTogether>(start_of(lines.x(lines.line(row, first.col))), lines.line_bytes(), length);
      }
    });
  }
  for (; row < end; row += lines.joined) {
    const NormLines::Line line = lines.line(row, first.col);
    widen_row(lines.x(line), line.length(), values);
    std::copy(columns.origins + line.length(), columns.origins + length + kLanes, values + line.length());
    columns.add<DType::f32, 1>(reinterpret_cast<const uint8_t*>(values), 0, length);
  }
  for (float* terms : {columns.sums, columns.squares}) add_rows_up(terms, first.cols, first.rows);
  for_each_group(group_channels, first.col, first.cols, [&](int64_t group, int from, int to) TW_TARGET_LAMBDA {
    groups[group].add({columns.origins[from], static_cast<double>((end - first.row) * (to - from)),
                       sum_of_range(columns.sums, from, to), sum_of_range(columns.squares, from, to)});
  });
}

inline void group_norm_sums(const GroupNormProblem& problem, const NormBlock& block, GroupSums* groups,
                            Scratch& scratch) {
  const NormLines lines(problem, block, scratch);
  const bool channels_last = problem.is_channels_last();
  std::fill_n(groups, block.groups, GroupSums{});
  for (int64_t row = 0; row < lines.rows; row += int64_t{lines.joined} * (channels_last ? kNormRun : 1)) {
    for (int64_t col = 0; col < lines.cols; col += kNormLine) {
      const NormLines::Line line = lines.line(row, col);
      if (channels_last) {
        sum_columns(lines, line, problem.group_channels, groups);
      } else {
        groups->add(sums_of_line(with_vectors(lines.x(line), line.length(), lines.buffer(0)), line.length()));
      }
    }
  }
}

__attribute__((flatten)) inline void normalize_columns(const GroupNormProblem& problem, const NormLines& lines,
                                                       int64_t first_channel, int64_t col, const GroupTerms* groups) {
  float* const values = lines.buffer(0);
  float* const means = lines.buffer(1);
  float* const scales = lines.buffer(2);
  float* const biases = lines.buffer(3);
  float* const weights = lines.buffer(4);
  const int cols = lines.line(0, col).cols;
  load_terms(problem.weight, 0, first_channel + col, cols, 1.0F, weights);
  load_terms(problem.bias, 0, first_channel + col, cols, 0.0F, values);
  for_each_group(problem.group_channels, col, cols, [&](int64_t group, int from, int to) TW_TARGET_LAMBDA {
    spread(groups[group].mean, means, from, to);
    spread(groups[group].scale, scales, from, to);
    spread(groups[group].offset, biases, from, to);
  });
  for (int i = 0; i < cols; i += kLanes) {
    store(load(values + i) + (load(biases + i) * load(weights + i)), biases + i);
    store(load(scales + i) * load(weights + i), scales + i);
  }
  for (float* terms : {means, scales, biases}) repeat_row(terms, cols, lines.joined);
  for (int64_t row = 0; row < lines.rows; row += lines.joined) {
    const NormLines::Line line = lines.line(row, col);
    map_row(with_vectors(lines.x(line), line.length(), values), lines.out(line), line.length(), problem.activation,
            values, [&](int64_t i, Floats x) TW_TARGET_LAMBDA {
              return mul_add(x - load(means + i), load(scales + i), load(biases + i));
            });
  }
}

/// Each row is a channel of one group.
__attribute__((flatten)) inline void normalize_line(const GroupNormProblem& problem, const NormLines& lines,
                                                    const NormLines::Line& line, int64_t first_channel,
                                                    GroupTerms terms) {
  float* const values = lines.buffer(0);
  float* const results = lines.buffer(1);
  // Short rows meet in a buffer, where a row's vector may run on into the next row.
  const bool is_short = line.cols < (problem.activation == Activation::none ? kLanes : 4 * kBundleLanes);
  const bool reads_x = has_vectors(lines.x(line), line.cols);
  if (!reads_x) widen_row(lines.x(line), line.length(), values);
  const RowRef in = reads_x ? lines.x(line) : floats_at(values);
  for (int row = 0; row < line.rows; ++row) {
    const float weight = element_or(problem.weight, 0, first_channel + line.row + row, 1.0F);
    const Floats scale = splat(terms.scale * weight);
    const Floats bias =
        splat(element_or(problem.bias, 0, first_channel + line.row + row, 0.0F) + (terms.offset * weight));
    const int start = row * line.cols;
    map_row(from_element(in, start), is_short ? floats_at(results + start) : from_element(lines.out(line), start),
            line.cols, is_short ? Activation::none : problem.activation, results + (is_short ? start : 0),
            [&](int64_t /*i*/, Floats x) TW_TARGET_LAMBDA { return mul_add(x - splat(terms.mean), scale, bias); });
  }
  if (!is_short) return;
  activate(problem.activation, results, line.length());
  narrow_row(results, line.length(), lines.out(line));
}

inline void group_norm_apply(const GroupNormProblem& problem, const NormBlock& block, const GroupTerms* groups,
                             Scratch& scratch) {
  const NormLines lines(problem, block, scratch);
  const int64_t first_channel = block.group * problem.group_channels;
  if (problem.is_channels_last()) {
    for (int64_t col = 0; col < lines.cols; col += kNormLine)
      normalize_columns(problem, lines, first_channel, col, groups);
    return;
  }
  for (int64_t row = 0; row < lines.rows; row += lines.joined) {
    for (int64_t col = 0; col < lines.cols; col += kNormLine) {
      normalize_line(problem, lines, lines.line(row, col), first_channel, *groups);
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
