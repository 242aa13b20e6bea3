// The PTX behind this folder's arithmetic, all on single registers. It needs sm_80 unless it says otherwise.
#pragma once

#if defined(__CUDACC__)
#include <stdint.h>

namespace tilewright::ptx {

__device__ __forceinline__ float ex2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float rcp_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ uint32_t cvt_bf16x2_f32(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint32_t cvt_satfinite_bf16x2_f32(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ uint32_t cvt_f16x2_f32(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

__device__ __forceinline__ float cvt_f32_f16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

/// It needs sm_89.
__device__ __forceinline__ uint32_t cvt_f16x2_e4m3x2(uint16_t codes) {
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(codes));
  return pair;
}

/// It saturates, and needs sm_89.
__device__ __forceinline__ uint32_t cvt_e4m3x2_f32(float low, float high) {
  uint16_t codes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
  return codes;
}

// These work on two bf16 values, or else two fp16 ones. For bf16, all but the FMA need sm_90.
#define TW_PAIR_OP(name, operands, ...)                                    \
  uint32_t result;                                                         \
  if constexpr (Bf16) {                                                    \
    asm(name ".rn.bf16x2 %0, " operands ";" : "=r"(result) : __VA_ARGS__); \
  } else {                                                                 \
    asm(name ".rn.f16x2 %0, " operands ";" : "=r"(result) : __VA_ARGS__);  \
  }                                                                        \
  return result

template <bool Bf16>
__device__ __forceinline__ uint32_t mul_x2(uint32_t a, uint32_t b) {
  TW_PAIR_OP("mul", "%1, %2", "r"(a), "r"(b));
}

template <bool Bf16>
__device__ __forceinline__ uint32_t sub_x2(uint32_t a, uint32_t b) {
  TW_PAIR_OP("sub", "%1, %2", "r"(a), "r"(b));
}

template <bool Bf16>
__device__ __forceinline__ uint32_t fma_x2(uint32_t a, uint32_t b, uint32_t c) {
  TW_PAIR_OP("fma", "%1, %2, %3", "r"(a), "r"(b), "r"(c));
}

#undef TW_PAIR_OP

/// This spelling folds into the multiplication that follows.
__device__ __forceinline__ uint32_t repeat_half(uint32_t pair, int which) {
  uint32_t repeated;
  if (which == 0) {
    asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %1;\nmov.b32 %0, {low, low};\n}" : "=r"(repeated) : "r"(pair));
  } else {
    asm("{\n.reg .b16 low, high;\nmov.b32 {low, high}, %1;\nmov.b32 %0, {high, high};\n}" : "=r"(repeated) : "r"(pair));
  }
  return repeated;
}

__device__ __forceinline__ uint32_t prmt(uint32_t a, uint32_t b, uint32_t selector) {
  uint32_t bytes;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(a), "r"(b), "r"(selector));
  return bytes;
}

}  // namespace tilewright::ptx
#endif
