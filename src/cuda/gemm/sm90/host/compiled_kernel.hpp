// What the host knows of a kernel. This is all that the kernels' translation units share with the planner.
#pragma once

#include "cuda/gemm/sm90/tile.hpp"

namespace tilewright::cuda::sm90 {

/// compiled_kernel.cuh makes one.
struct CompiledKernel {
  const void* function = nullptr;
  int threads = 0;
  Tile tile{};
};

}  // namespace tilewright::cuda::sm90
