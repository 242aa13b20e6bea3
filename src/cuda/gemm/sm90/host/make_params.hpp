// Lowers a problem and a configuration to the kernel's argument.
#pragma once

#include "cuda/gemm/sm90/host/kernel_config.hpp"
#include "cuda/gemm/sm90/params.hpp"

namespace tilewright::cuda::sm90 {

/// The configuration must have no open setting. One that splits k through the workspace writes to `partials`.
Params make_params(const GemmProblem& problem, const ProblemKey& key, const KernelConfig& config,
                   const DerivedSizes& sizes, float* partials);

}  // namespace tilewright::cuda::sm90
