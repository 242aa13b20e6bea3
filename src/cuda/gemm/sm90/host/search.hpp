// Choosing how the Hopper body runs a shape.
#pragma once

#include <vector>

#include "cuda/gemm/sm90/host/kernel_config.hpp"

namespace tilewright::hopper {

/// The choices worth considering, with their finer settings open.
std::vector<KernelConfig> candidates(const ProblemKey& shape);

/// Fills in the open settings.
KernelConfig completed(KernelConfig choice, const ProblemKey& shape);

/// The candidate that the cost model likes best.
KernelConfig best_choice(const ProblemKey& shape);

}  // namespace tilewright::hopper
