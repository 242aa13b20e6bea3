// Instantiates a kernel. Code that includes this must be built for sm_90a.
#pragma once

#include "cuda/gemm/sm90/config.cuh"
#include "cuda/gemm/sm90/host/compiled_kernel.hpp"
#include "cuda/gemm/sm90/kernel.cuh"

namespace tilewright::cuda::sm90 {

template <class Config>
  requires std::same_as<typename Config::Params, Params>
CompiledKernel compiled_kernel() {
  return {reinterpret_cast<const void*>(&gemm<Config>), GemmKernel<Config>::kThreads, Config::kTile};
}

}  // namespace tilewright::cuda::sm90
