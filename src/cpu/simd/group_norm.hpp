// group_norm's two passes. Both take a block in lines, each of which is evenly spaced in x and in the output.
#pragma once

#include <algorithm>

#include "cpu/simd/epilogue.hpp"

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

  /// Fills whole vectors, with zeros after the line.
  void read(const Line& line, float* to) const {
    widen(x_.data, x_.dtype, offset_of(x_, 0, line.row, line.col), x_.col_stride, line.length(), to);
    store(splat(0.0F), to + line.length());
  }

  void write(const Line& line, Activation activation, float* from) const {
    activate(activation, from, line.length());
    narrow(from, line.length(), out_.data, out_.dtype, offset_of(out_, 0, line.row, line.col), out_.col_stride);
  }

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

/// The distances are from a rough mean. The buffer has zeros after the line.
inline GroupSums sums_of_line(float* values, int length) {
  const int padded = round_up(length, 2 * kLanes);
  store(splat(0.0F), values + length + kLanes);
  Floats sums[2] = {};
  Floats squares[2] = {};
  for (int i = 0; i < padded; i += 2 * kLanes) {
    for (int half = 0; half < 2; ++half) sums[half] += load(values + i + (half * kLanes));
  }
  const Floats mean = sum_in_every_lane(sums[0] + sums[1]) / splat(static_cast<float>(length));
  for (int half = 0; half < 2; ++half) {
    store(mean, values + length + (half * kLanes));
    sums[half] = splat(0.0F);
  }
  for (int i = 0; i < padded; i += 2 * kLanes) {
    for (int half = 0; half < 2; ++half) {
      const Floats distances = load(values + i + (half * kLanes)) - mean;
      sums[half] += distances;
      squares[half] = mul_add(distances, distances, squares[half]);
    }
  }
  return {mean[0], static_cast<double>(length), sum_in_every_lane(sums[0] + sums[1])[0],
          sum_in_every_lane(squares[0] + squares[1])[0]};
}

/// Each column of a run of lines has its own sums, of distances from the first line.
inline void sum_columns(const NormLines& lines, NormLines::Line first, int64_t group_channels, GroupSums* groups) {
  float* const values = lines.buffer(0);
  float* const origins = lines.buffer(1);
  float* const sums = lines.buffer(2);
  float* const squares = lines.buffer(3);
  const int length = first.length();
  lines.read(first, origins);
  for (float* buffer : {sums, squares}) fill(buffer, round_up(length, kLanes), 0.0F);
  const int64_t end = lesser(first.row + (int64_t{kNormRun} * lines.joined), lines.rows);
  for (int64_t row = first.row + lines.joined; row < end; row += lines.joined) {
    const NormLines::Line line = lines.line(row, first.col);
    lines.read(line, values);
    std::copy(origins + line.length(), origins + length, values + line.length());
    for (int i = 0; i < length; i += kLanes) {
      const Floats distances = load(values + i) - load(origins + i);
      store(load(sums + i) + distances, sums + i);
      store(mul_add(distances, distances, load(squares + i)), squares + i);
    }
  }
  for (int row = 0; row < first.rows; ++row) {
    const auto count = static_cast<double>(ceil_div(end - first.row - row, lines.joined));
    const int start = row * first.cols;
    for_each_group(group_channels, first.col, first.cols, [&](int64_t group, int from, int to) {
      GroupSums own = groups[group];
      for (int i = start + from; i < start + to; ++i) own.add({origins[i], count, sums[i], squares[i]});
      groups[group] = own;
    });
  }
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
        lines.read(line, lines.buffer(0));
        groups->add(sums_of_line(lines.buffer(0), line.length()));
      }
    }
  }
}

inline void normalize_columns(const GroupNormProblem& problem, const NormLines& lines, int64_t first_channel,
                              int64_t col, const GroupTerms* groups) {
  float* const values = lines.buffer(0);
  float* const means = lines.buffer(1);
  float* const scales = lines.buffer(2);
  float* const biases = lines.buffer(3);
  const int cols = lines.line(0, col).cols;
  load_terms(problem.weight, 0, first_channel + col, cols, 1.0F, scales);
  load_terms(problem.bias, 0, first_channel + col, cols, 0.0F, biases);
  for_each_group(problem.group_channels, col, cols, [&](int64_t group, int from, int to) {
    const GroupTerms terms = groups[group];
    for (int i = from; i < to; ++i) {
      means[i] = terms.mean;
      biases[i] += terms.offset * scales[i];
      scales[i] *= terms.scale;
    }
  });
  for (float* terms : {means, scales, biases}) {
    for (int row = 1; row < lines.joined; ++row) std::copy_n(terms, cols, terms + (int64_t{row} * cols));
    store(splat(0.0F), terms + (int64_t{lines.joined} * cols));
  }
  for (int64_t row = 0; row < lines.rows; row += lines.joined) {
    const NormLines::Line line = lines.line(row, col);
    lines.read(line, values);
    for (int i = 0; i < line.length(); i += kLanes) {
      store(mul_add(load(values + i) - load(means + i), load(scales + i), load(biases + i)), values + i);
    }
    lines.write(line, problem.activation, values);
  }
}

/// Each row is a channel of one group. Its last vector runs on into the next row, which then overwrites that.
inline void normalize_line(const GroupNormProblem& problem, const NormLines& lines, const NormLines::Line& line,
                           int64_t first_channel, GroupTerms terms) {
  float* const values = lines.buffer(0);
  float* const results = lines.buffer(1);
  lines.read(line, values);
  for (int row = 0; row < line.rows; ++row) {
    const float weight = element_or(problem.weight, 0, first_channel + line.row + row, 1.0F);
    const Floats scale = splat(terms.scale * weight);
    const Floats bias =
        splat(element_or(problem.bias, 0, first_channel + line.row + row, 0.0F) + (terms.offset * weight));
    for (int i = row * line.cols; i < (row + 1) * line.cols; i += kLanes) {
      store(mul_add(load(values + i) - splat(terms.mean), scale, bias), results + i);
    }
  }
  lines.write(line, problem.activation, results);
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
