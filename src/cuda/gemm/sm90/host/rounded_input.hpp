// A tile that multiplies a packed FP8 weight on the FP8 tensor cores first has x rounded to E4M3, into the workspace.
#pragma once

#include "core/route.hpp"

namespace tilewright::cuda::sm90 {

/// The codes come first, in rows of whole cache lines. The scales follow, with those of one block of k side by side.
struct RoundedInput {
  int64_t m, k;
  bool by_blocks;  ///< Each 128 k of a row have a scale of their own, as the weight's do.

  [[nodiscard]] int64_t pitch() const { return round_up(k, kScaleBlock); }
  [[nodiscard]] size_t code_bytes() const { return round_up(m * pitch(), kWorkspaceAlignment); }
  [[nodiscard]] size_t bytes() const {
    return code_bytes() + round_up(sizeof(float) * m * (by_blocks ? pitch() / kScaleBlock : 1), kWorkspaceAlignment);
  }

  [[nodiscard]] QuantizeRowsProblem rounding(const GemmProblem& problem, std::byte* workspace) const {
    return {.rows = m,
            .cols = k,
            .x = problem.a,
            .q = {.data = workspace, .row_stride = pitch(), .col_stride = 1, .dtype = DType::e4m3},
            .scale = reinterpret_cast<float*>(workspace + code_bytes()),
            .group_size = by_blocks ? kScaleBlock : 0,
            .scale_group_stride = m};
  }

  /// Gives the product that reads what `rounding` writes. Its k covers the last 16 whole, because they are permuted.
  [[nodiscard]] GemmProblem product(GemmProblem problem, std::byte* workspace) const {
    const QuantizeRowsProblem rounded = rounding(problem, workspace);
    problem.a = rounded.q;
    problem.k = round_up(k, 16);
    problem.groups.sources = nullptr;
    if (by_blocks) {
      problem.a_block_scales = {.data = rounded.scale, .row_stride = 1, .col_stride = m};
      problem.w_block_scales = {.data = const_cast<float*>(problem.packed.block_scales),
                                .batch_stride = problem.packed.expert_bytes / size_of(DType::f32),
                                .row_stride = pitch() / kScaleBlock,
                                .col_stride = 1};
    } else {
      problem.epilogue.row_scale = {.data = rounded.scale, .stride = 1};
    }
    return problem;
  }
};

}  // namespace tilewright::cuda::sm90
