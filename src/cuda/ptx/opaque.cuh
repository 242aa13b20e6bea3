// Hides a value from the optimiser, which would otherwise hoist all that derives from it out of a loop and spill it.
#pragma once

#include <stdint.h>

namespace tilewright::ptx {

__device__ __forceinline__ uint32_t opaque(uint32_t value) {
  asm volatile("" : "+r"(value));
  return value;
}

__device__ __forceinline__ int64_t opaque(int64_t value) {
  asm volatile("" : "+l"(value));
  return value;
}

/// For an address in global memory.
template <class T>
__device__ __forceinline__ T* opaque(T* address) {
  asm volatile("" : "+l"(address));
  __builtin_assume(__isGlobal(address));
  return address;
}

}  // namespace tilewright::ptx
