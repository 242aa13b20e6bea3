// group_norm's two passes, with the arithmetic of kernels/group_norm on vectors.
#pragma once

#include "cpu/simd/epilogue.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// A block as lines along its faster axis. A channel's pixels are cut into short lines, so that no sum is long.
struct BlockLines {
  static constexpr int kPitch = kNormBlockChannels + (2 * kSlack);

  bool channels_last;
  int count, length, last_length;

  BlockLines(const GroupNormProblem& problem, const NormBlock& block)
      : channels_last(problem.is_channels_last()),
        count(channels_last ? block.pixels : ceil_div(block.pixels, kNormLinePixels)),
        length(channels_last ? block.channels : lesser(block.pixels, kNormLinePixels)),
        last_length(channels_last ? length : block.pixels - ((count - 1) * length)) {}

  [[nodiscard]] int length_of(int line) const { return line + 1 < count ? length : last_length; }

  [[nodiscard]] int64_t start(const MatrixRef& matrix, const NormBlock& block, int line) const {
    return offset_of(matrix, block.image, block.pixel + (int64_t{line} * (channels_last ? 1 : length)), block.channel);
  }

  [[nodiscard]] int64_t step(const MatrixRef& matrix) const {
    return channels_last ? matrix.col_stride : matrix.row_stride;
  }
};

/// Writes the moments of each of the block's channels, `pitch` apart.
inline void group_norm_moments(const GroupNormProblem& problem, const NormBlock& block, moments::Moments* parts,
                               int64_t pitch, Scratch& scratch) {
  const BlockLines lines(problem, block);
  const MatrixRef& x = problem.x;
  float* const values = scratch.packed;
  float* const shifts = values + BlockLines::kPitch;
  float* const sums = shifts + BlockLines::kPitch;
  float* const squares = sums + BlockLines::kPitch;
  const int padded = round_up(lines.length, kLanes);
  for (float* row : {values, shifts, sums, squares}) fill(row, padded, 0.0F);
  widen(x.data, x.dtype, lines.start(x, block, 0), lines.step(x), lines.length, shifts);
  for (int line = 1; line < lines.count; ++line) {
    const int length = lines.length_of(line);
    widen(x.data, x.dtype, lines.start(x, block, line), lines.step(x), length, values);
    for (int i = length; i < lines.length; ++i) values[i] = shifts[i];
    for (int i = 0; i < padded; i += kLanes) {
      const Floats distances = load(values + i) - load(shifts + i);
      store(load(sums + i) + distances, sums + i);
      store(mul_add(distances, distances, load(squares + i)), squares + i);
    }
  }
  const auto column = [&](int i) {
    const int count = i < lines.last_length ? lines.count : lines.count - 1;
    return moments::ShiftedSums{shifts[i], static_cast<float>(count), sums[i], squares[i]}.moments();
  };
  if (lines.channels_last) {
    for (int i = 0; i < lines.length; ++i) parts[i * pitch] = column(i);
    return;
  }
  moments::ShiftedSums all{.shift = column(0).mean};
  for (int i = 0; i < lines.length; ++i) all.add(column(i));
  *parts = all.moments();
}

inline void group_norm_apply(const GroupNormProblem& problem, const NormBlock& block, ChannelTerms terms,
                             Scratch& scratch) {
  const BlockLines lines(problem, block);
  float* const values = scratch.packed;
  const auto row_of_terms = [&](int term) TW_TARGET_LAMBDA {
    float* const row = values + (int64_t{term + 1} * BlockLines::kPitch);
    const VectorRef vector{.data = terms.at(block.image, term, block.channel), .stride = lines.channels_last ? 1 : 0};
    load_terms(vector, 0, 0, lines.length, 0.0F, row);
    return row;
  };
  const float* const means = row_of_terms(ChannelTerms::kMean);
  const float* const scales = row_of_terms(ChannelTerms::kScale);
  const float* const biases = row_of_terms(ChannelTerms::kBias);
  fill(values, round_up(lines.length, kLanes), 0.0F);
  const MatrixRef& x = problem.x;
  const MatrixRef& out = problem.out;
  for (int line = 0; line < lines.count; ++line) {
    const int length = lines.length_of(line);
    widen(x.data, x.dtype, lines.start(x, block, line), lines.step(x), length, values);
    for (int i = 0; i < length; i += kLanes) {
      store(mul_add(load(values + i) - load(means + i), load(scales + i), load(biases + i)), values + i);
    }
    activate(problem.activation, values, length);
    narrow(values, length, out.data, out.dtype, lines.start(out, block, line), lines.step(out));
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
