// Lowers a strided copy to one of the two kernels of kernels/copy/strided_copy.hpp.
#pragma once

#include "core/problem.hpp"
#include "kernels/copy/strided_copy.hpp"

namespace tilewright::gpu {

struct CopyPlan {
  strided_copy::Params params{};
  int64_t blocks = 0;     ///< This is zero if there is nothing to write.
  int element_bytes = 0;  ///< This is 1, 2 or 4.
  bool transposes = false;
};

[[nodiscard]] CopyPlan plan_copy(const CopyProblem& problem);

}  // namespace tilewright::gpu
