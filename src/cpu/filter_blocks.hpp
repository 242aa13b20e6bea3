// How the kernels that load a block of filters once, and then take a range of rows, are cut into tasks.
#pragma once

#include <functional>

#include "cpu/kernels.hpp"

namespace tilewright::cpu {

/// Calls `task` with the number of a block and the bounds of a range of rows. One row of a block takes about `cycles`.
void run_blocks_of_rows(int64_t blocks, int64_t rows, double cycles,
                        const std::function<void(int64_t, int64_t, int64_t)>& task);

/// Runs `patch` or `shallow` on the whole problem.
void run_filter_blocks(const GemmProblem& problem, const Kernels& kernels, decltype(Kernels::patch) kernel);

}  // namespace tilewright::cpu
