// The row operations with one thread for each row. They take any layout, and any mix of types.
#pragma once

#include "kernels/rows/elements.hpp"

namespace tilewright {

struct NormalizeRows {
  RmsNormProblem problem;

  [[nodiscard]] TW_FN int64_t count() const { return problem.rows; }

  TW_FN void operator()(int64_t row) const {
    const rows::NormRows own{row_of(problem.axes, problem.x, row), row_of(problem.axes, problem.residual, row),
                             row_of(problem.axes, problem.out, row), row_of(problem.axes, problem.sum, row),
                             row_of(problem.weight)};
    const float squares = rows::sum_of_squares(own.x, own.residual, 0, 1, problem.cols);
    const float factor = rows::inverse_rms(squares, static_cast<float>(problem.cols), problem.eps);
    for (int64_t col = 0; col < problem.cols; ++col) {
      rows::normalize(own, col, factor, problem.weight_offset, problem.activation);
    }
  }
};

struct RotateHeads {
  RotaryProblem problem;

  [[nodiscard]] TW_FN int64_t count() const { return problem.rows(); }

  TW_FN void operator()(int64_t row) const {
    const int64_t token = row / problem.heads();
    const HeadRows own = rows_of_head(problem, token / problem.tokens, token % problem.tokens, row % problem.heads());
    float factor = 1;
    if (problem.normalizes()) {
      const float squares = rows::sum_of_squares(own.in, RowRef{}, 0, 1, problem.cols);
      factor = rows::inverse_rms(squares, static_cast<float>(problem.cols), problem.eps);
    }
    for (int64_t i = 0, j = problem.cols / 2; j < problem.cols; ++i, ++j) {
      const float a = rows::load(own.in, i) * factor * (problem.weight_offset + rows::load(own.weight, i));
      const float b = rows::load(own.in, j) * factor * (problem.weight_offset + rows::load(own.weight, j));
      rows::store(own.out, i, (a * rows::load(own.cos, i)) - (b * rows::load(own.sin, i)));
      rows::store(own.out, j, (b * rows::load(own.cos, j)) + (a * rows::load(own.sin, j)));
    }
  }
};

struct SelectTopK {
  TopKProblem problem;

  [[nodiscard]] TW_FN int64_t count() const { return problem.rows; }

  TW_FN void operator()(int64_t row) const {
    const RowRef logits = row_of(problem.axes, problem.logits, row);
    const RowRef weights = row_of(problem.axes, problem.weights, row);
    const RowRef ids = row_of(problem.axes, problem.ids, row);
    // A key with the column's complement below it is unique, so each pass finds the largest below the last.
    uint64_t last = ~uint64_t{0};
    for (int32_t slot = 0; slot < problem.k; ++slot) {
      uint64_t best = 0;
      for (int32_t col = 0; col < problem.cols; ++col) {
        const uint64_t key = (uint64_t{rows::key_of(rows::load(logits, col))} << 32) | ~static_cast<uint32_t>(col);
        if (key < last) best = greater(best, key);
      }
      last = best;
      rows::store_id(ids, slot, ~static_cast<uint32_t>(best));
      rows::store(weights, slot, rows::logit_of(static_cast<uint32_t>(best >> 32)));
    }
    const float largest = rows::load(weights, 0);
    float total = 0;
    for (int32_t col = 0; col < (problem.renormalize ? problem.k : problem.cols); ++col) {
      total += rows::softmax_term(rows::load(problem.renormalize ? weights : logits, col), largest);
    }
    for (int32_t slot = 0; slot < problem.k; ++slot) {
      rows::store(weights, slot, rows::softmax_term(rows::load(weights, slot), largest) / total);
    }
  }
};

}  // namespace tilewright
