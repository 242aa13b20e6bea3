// Arithmetic on words that hold two bf16 or fp16 values. Subnormals are kept. NVIDIA has instructions for it, and the
// plain forms let the host model run the same decoders.
#pragma once

#include "kernels/common/vec.hpp"

namespace tilewright::pairs {

TW_FN constexpr uint32_t both_halves(uint32_t bits) { return bits * 0x10001U; }

template <DType Type>
TW_FN constexpr uint32_t power_of_two(int exponent) {
  return both_halves(Type == DType::bf16 ? (127 + exponent) << 7 : (15 + exponent) << 10);
}

TW_CONSTANT uint32_t kSigns = 0x80008000U;

template <DType Type>
TW_DEVICE uint32_t fma(uint32_t a, uint32_t b, uint32_t c) {
#if defined(__CUDA_ARCH__)
  return ptx::fma_x2<Type == DType::bf16>(a, b, c);
#else
  const Array<float, 8> values = decode<Type, 8>({{a, b, c}});
  return encode_pair<Type>((values[0] * values[2]) + values[4], (values[1] * values[3]) + values[5]);
#endif
}

/// Before sm_90, FMA is bf16's only arithmetic.
template <DType Type>
TW_DEVICE uint32_t multiply(uint32_t a, uint32_t b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  return ptx::mul_x2<Type == DType::bf16>(a, b);
#else
  return fma<Type>(a, b, kSigns);
#endif
}

template <DType Type>
TW_DEVICE uint32_t subtract(uint32_t a, uint32_t b) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
  return ptx::sub_x2<Type == DType::bf16>(a, b);
#else
  return fma<Type>(b, kSigns | power_of_two<Type>(0), a);
#endif
}

/// Both halves become half `which`.
TW_DEVICE uint32_t repeat_half(uint32_t pair, int which) {
#if defined(__CUDA_ARCH__)
  return ptx::repeat_half(pair, which);
#else
  return both_halves((pair >> (16 * which)) & 0xFFFFU);
#endif
}

/// Each nibble of `selector` picks a byte of (a, b). Its top bit asks for that byte's sign in all eight bits.
TW_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
#if defined(__CUDA_ARCH__)
  return ptx::prmt(a, b, selector);
#else
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = (((selector & 4U) != 0 ? b : a) >> ((selector & 3U) * 8)) & 0xFFU;
    bytes |= ((selector & 8U) != 0 ? (byte >> 7) * 0xFFU : byte) << (8 * i);
  }
  return bytes;
#endif
}

}  // namespace tilewright::pairs
