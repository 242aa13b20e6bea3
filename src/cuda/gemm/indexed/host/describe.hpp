// Matrix products and convolutions in the `indexed` kernel's terms.
#pragma once

#include <string_view>

#include "core/convolution.hpp"
#include "cuda/gemm/indexed/params.hpp"

namespace tilewright::cuda::indexed {

// These are empty if the problem is within the kernel's limits.
std::string_view why_beyond_limits(const GemmProblem& problem);
std::string_view why_beyond_limits(const Convolution& conv);

// The problem must be within them. The members that depend on the tile are left as they are.
Params describe(const GemmProblem& problem);
Params describe(const Convolution& conv);

}  // namespace tilewright::cuda::indexed
