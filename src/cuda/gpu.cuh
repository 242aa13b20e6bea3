// What the portable kernel bodies ask of an NVIDIA GPU.
#pragma once

#include "cuda/ptx/griddepcontrol.cuh"
#include "kernels/common/registers.hpp"

namespace tilewright::cuda {

struct Gpu {
  static TW_DEVICE ThreadId thread_id() { return {blockIdx.x, threadIdx.x}; }
  static TW_DEVICE void barrier() { __syncthreads(); }

  static TW_DEVICE void pdl_wait() {
    ptx::pdl_launch_dependents();
    ptx::pdl_wait();
  }
};

}  // namespace tilewright::cuda
