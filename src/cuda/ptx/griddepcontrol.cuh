// Programmatic dependent launch. Before sm_90 kernels do not overlap, and these do nothing.
#pragma once

#include <stdint.h>

namespace tilewright::ptx {

/// Blocks until the previous kernel of the stream has ended and its writes are visible.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/// Lets the next kernel start its set-up once every block has said so.
__device__ __forceinline__ void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

/// Idles for at least this many cycles. One long nanosleep would be too coarse.
__device__ __forceinline__ void nanosleep_cycles(uint32_t cycles) {
  for (const uint32_t start = clock(); static_cast<uint32_t>(clock()) - start < cycles;) __nanosleep(40);
}

}  // namespace tilewright::ptx
