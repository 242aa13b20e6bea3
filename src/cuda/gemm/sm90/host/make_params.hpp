// From a problem and a choice to the kernel's argument.
#pragma once

#include "cuda/gemm/sm90/host/kernel_config.hpp"
#include "cuda/gemm/sm90/params.hpp"

namespace tilewright::hopper {

/// `partials` is where a choice that defers the epilogue leaves its sums.
Params bind(const GemmProblem& problem, const ProblemKey& shape, const KernelConfig& choice, float* partials);

}  // namespace tilewright::hopper
