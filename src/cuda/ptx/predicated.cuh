// Loads that depend on a condition, yet need no branch. After a branch the compiler waits for each load in turn.
#pragma once

#include <stdint.h>

namespace tilewright::ptx {

/// 32 bits if `wide` and otherwise 16; zero unless `wanted`.
__device__ __forceinline__ uint32_t ld_global_if(const void* address, bool wanted, bool wide) {
  uint32_t bits = 0;
  asm volatile(
      "{\n.reg .pred p, q;\nsetp.ne.u32 p, %2, 0;\nsetp.ne.u32 q, %3, 0;\n"
      "@p ld.global.u32 %0, [%1];\n@q ld.global.u16 %0, [%1];\n}"
      : "+r"(bits)
      : "l"(address), "r"(static_cast<uint32_t>(wanted && wide)), "r"(static_cast<uint32_t>(wanted && !wide))
      : "memory");
  return bits;
}

}  // namespace tilewright::ptx
