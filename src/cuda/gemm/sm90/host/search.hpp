// Choosing how the sm_90 kernel runs a problem.
#pragma once

#include <vector>

#include "cuda/gemm/sm90/host/kernel_config.hpp"

namespace tilewright::cuda::sm90 {

/// Lists the configurations that are worth considering, with their finer settings open.
std::vector<KernelConfig> candidates(const ProblemKey& key);

/// Fills in the open settings.
KernelConfig completed(KernelConfig config, const ProblemKey& key);

/// Returns the one that the cost model likes best.
KernelConfig cheapest_of(const std::vector<KernelConfig>& configs, const ProblemKey& key);

/// Returns the cheapest of all candidates, or one that is nearly as cheap, and remembers it.
KernelConfig best_config(const ProblemKey& key);

/// The estimate for the best configuration, in nanoseconds.
double least_time(const ProblemKey& key);

/// Tiles that end with each line of a convolution's output waste some rows. The other way is a dense output and a copy.
bool lines_beat_a_copy(const ProblemKey& key);

/// Whether writing the moments of the output takes less time than reading it once more.
bool moments_beat_a_pass(const ProblemKey& key);

}  // namespace tilewright::cuda::sm90
