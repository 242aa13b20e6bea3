// The arguments of split-K's second stage.
#pragma once

#include "core/problem.hpp"
#include "kernels/gemm/split_k_reduce.hpp"

namespace tilewright::gpu {

[[nodiscard]] inline reduce::Params reduce_params(const GemmProblem& problem, const void* partials, int splits) {
  return {.epilogue = problem.epilogue,
          .partials = static_cast<const uint32_t*>(partials),
          .batch = problem.batch,
          .m = problem.m,
          .n = problem.n,
          .out_cols = problem.out_cols(),
          .splits = splits,
          .log2_threads_per_vec = reduce::log2_threads_per_vec_for(splits)};
}

}  // namespace tilewright::gpu
