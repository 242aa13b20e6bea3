// The kernel that splits an fp32 operand into bf16 parts.
#pragma once

#include "core/route.hpp"
#include "cuda/gemm/split_layout.hpp"

namespace tilewright::cuda {

/// Writes the copy at the start of the workspace. The source may have any strides.
void split_operand(const split::Shape& shape, const MatrixRef& source, const LaunchContext& context);

}  // namespace tilewright::cuda
