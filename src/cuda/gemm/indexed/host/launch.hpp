// The host's way in to the `indexed` kernels.
#pragma once

#include "core/route.hpp"
#include "cuda/gemm/indexed/params.hpp"

namespace tilewright::cuda::indexed {

/// `tile` is an index into kTiles.
void launch_kernel(int tile, const Params& params, int64_t blocks, const LaunchContext& context);

}  // namespace tilewright::cuda::indexed
