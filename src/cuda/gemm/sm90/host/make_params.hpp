// Lowers a problem and a configuration to the kernel's argument.
#pragma once

#include "cuda/gemm/sm90/host/kernel_config.hpp"
#include "cuda/gemm/sm90/params.hpp"

namespace tilewright::cuda::sm90 {

/// The configuration must have no open setting. The workspace holds partial sums, or the list of a grouped product's
/// tiles.
Params make_params(GemmProblem problem, const ProblemKey& key, const KernelConfig& config, const DerivedSizes& sizes,
                   std::byte* workspace);

}  // namespace tilewright::cuda::sm90
