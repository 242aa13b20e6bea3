// The library's compiled kernels, one for each entry of kTiles.
#pragma once

#include "cuda/gemm/sm90/host/compiled_kernel.hpp"

namespace tilewright::cuda::sm90 {

inline constexpr int kParts = TILEWRIGHT_SM90_PARTS;

/// Translation unit `Part` has the tiles whose index is `Part` modulo kParts.
template <int Part>
CompiledKernel kernel_in_part(int tile);

}  // namespace tilewright::cuda::sm90
