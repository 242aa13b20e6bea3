// The kernel that copies rounded tokens, with their scales, to the rows of a grouped product.
#pragma once

#include "core/route.hpp"

namespace tilewright::cuda {

/// Both sides have the same pitch, which is whole chunks.
struct GatherRoundedParams {
  RowGroups groups;
  QuantizeRowsProblem tokens, rows;
};

void gather_rounded(const GatherRoundedParams& params, const LaunchContext& context);

}  // namespace tilewright::cuda
