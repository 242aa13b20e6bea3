// Hints to the caches.
#pragma once

namespace tilewright::ptx {

/// Every write passes through L2, so this is safe even while an earlier kernel may still write the address.
__device__ __forceinline__ void prefetch_line_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace tilewright::ptx
