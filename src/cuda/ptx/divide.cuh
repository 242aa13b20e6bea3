// Division with no slow path, which would be a call.
#pragma once

namespace tilewright::ptx {

/// It is within two units in the last place, over the whole range of fp32.
__device__ __forceinline__ float div_full(float a, float b) {
  float quotient;
  asm("div.full.f32 %0, %1, %2;" : "=f"(quotient) : "f"(a), "f"(b));
  return quotient;
}

}  // namespace tilewright::ptx
