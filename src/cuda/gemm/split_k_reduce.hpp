// The second stage of split-K.
#pragma once

#include "core/route.hpp"
#include "kernels/gemm/split_k_reduce.hpp"

namespace tilewright::cuda {

/// Adds dense [split][batch][m][n] partial sums, in an order that depends on `splits` alone, and runs the problem's
/// epilogue. Columns are weight rows, so with a gated activation they are [gate; up].
void reduce_partials(const GemmProblem& problem, const float* partials, int splits, const LaunchContext& context);

void launch_reduce(const reduce::Params& params, bool integer_acc, const LaunchContext& context);

}  // namespace tilewright::cuda
