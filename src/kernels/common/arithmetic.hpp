// The arithmetic on one float in which epilogues are written. cpu/simd/bundle.hpp has the same functions on vectors.
#pragma once

#include "kernels/common/numeric.hpp"

namespace tilewright {

TW_FN float fused_multiply_add(float a, float b, float c) {
#if defined(__METAL_VERSION__)
  return metal::fma(a, b, c);
#elif defined(__CUDA_ARCH__) || defined(__HIP_DEVICE_COMPILE__) || defined(__FP_FAST_FMAF)
  return __builtin_fmaf(a, b, c);
#else
  return (a * b) + c;
#endif
}

/// nvcc fuses a product with a following sum in some kernels and not in others, which would give different bits.
TW_FN float unfused_multiply(float a, float b) {
#if defined(__CUDA_ARCH__)
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

TW_FN float if_negative(float x, float then, float otherwise) { return x < 0.0F ? then : otherwise; }

TW_FN float magnitude(float x) { return if_negative(x, -x, x); }

TW_FN float fast_reciprocal(float x) {
#if defined(__CUDA_ARCH__)
  return ptx::rcp_approx(x);
#elif defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_rcpf(x);
#else
  return 1.0F / x;
#endif
}

/// 2^(-x * factor), for a positive constant `factor`.
TW_FN float exp2_negated(float x, float factor) {
#if defined(__CUDA_ARCH__)
  return ptx::ex2_approx(x * -factor);
#elif defined(__HIP_DEVICE_COMPILE__)
  return __builtin_amdgcn_exp2f(x * -factor);
#elif defined(__METAL_VERSION__)
  return metal::exp2(x * -factor);
#else
  return __builtin_exp2f(x * -factor);
#endif
}

/// 1 / (1 + 2^(-x * factor)), for a positive constant `factor`.
TW_FN float sigmoid_base2(float x, float factor) { return fast_reciprocal(1.0F + exp2_negated(x, factor)); }

}  // namespace tilewright
