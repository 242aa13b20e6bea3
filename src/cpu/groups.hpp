// On a CPU the offsets can be read at launch, so each group of rows becomes a plain product.
#pragma once

#include "core/problem.hpp"

namespace tilewright::cpu {

/// The product of one expert with its rows, of which there may be none. The problem must have no `sources`.
inline GemmProblem problem_of_group(GemmProblem problem, int expert) {
  const int64_t first = problem.groups.offsets[expert];
  problem.m = problem.groups.offsets[expert + 1] - first;
  problem.groups = {};
  const auto advance = [](auto& operand, int64_t elements) {
    if (operand.data == nullptr) return;
    operand.data = static_cast<std::byte*>(const_cast<void*>(operand.data)) + (elements * size_of(operand.dtype));
  };
  EpilogueParams& epilogue = problem.epilogue;
  advance(problem.a, first * problem.a.row_stride);
  advance(epilogue.out, first * epilogue.out.row_stride);
  advance(problem.w, expert * problem.w.batch_stride);
  advance(epilogue.bias, expert * epilogue.bias.batch_stride);
  advance(epilogue.col_scale, expert * epilogue.col_scale.batch_stride);
  problem.packed = expert_of(problem.packed, expert);
  return problem;
}

}  // namespace tilewright::cpu
