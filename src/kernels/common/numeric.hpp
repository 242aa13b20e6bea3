// Number formats as bit patterns.
#pragma once

#include "kernels/common/portable.hpp"
#include "kernels/common/ptx_math.cuh"

namespace tilewright {

template <class To, class From>
TW_FN To bit_cast(From value) {
#if defined(__METAL_VERSION__)
  return as_type<To>(value);
#else
  return __builtin_bit_cast(To, value);
#endif
}

TW_FN float quiet_nan() { return bit_cast<float>(0x7FC00000U); }

TW_FN float from_bf16(uint16_t bits) { return bit_cast<float>(static_cast<uint32_t>(bits) << 16); }

TW_FN uint16_t to_bf16(float value) {
#if defined(__CUDA_ARCH__)
  return static_cast<uint16_t>(ptx::cvt_bf16x2_f32(value, 0.0F));
#else
  const auto bits = bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FFF;
  return static_cast<uint16_t>((bits + 0x7FFFU + ((bits >> 16) & 1U)) >> 16);
#endif
}

/// The magnitude of a small float's finite `code`. Subnormals avoid fp32 subnormals, which some chips flush.
template <int MantissaBits, int Bias>
TW_FN float widen_magnitude(uint32_t code) {
  if (code < (1U << MantissaBits)) {
    return static_cast<float>(code) * bit_cast<float>(static_cast<uint32_t>(128 - Bias - MantissaBits) << 23);
  }
  return bit_cast<float>((code << (23 - MantissaBits)) + (static_cast<uint32_t>(127 - Bias) << 23));
}

/// The code nearest to a magnitude (given as fp32 bits, not NaN), ties to even, and at most `limit`.
template <int MantissaBits, int Bias>
TW_FN uint32_t narrow_magnitude(uint32_t bits, uint32_t limit) {
  constexpr int kDropped = 23 - MantissaBits;
  if (bits < (static_cast<uint32_t>(128 - Bias) << 23)) {
    // Adding this number leaves the subnormal code, already rounded, in the low bits.
    constexpr uint32_t kShifter = static_cast<uint32_t>(128 - Bias + kDropped) << 23;
    return bit_cast<uint32_t>(bit_cast<float>(bits) + bit_cast<float>(kShifter)) - kShifter;
  }
  const uint32_t rebased = bits - (static_cast<uint32_t>(127 - Bias) << 23);
  return lesser((rebased + (1U << (kDropped - 1)) - 1 + ((rebased >> kDropped) & 1U)) >> kDropped, limit);
}

TW_FN float with_sign(float magnitude, uint32_t sign_bit) {
  return bit_cast<float>(bit_cast<uint32_t>(magnitude) | (sign_bit << 31));
}

TW_FN float from_f16(uint16_t bits) {
#if defined(__CUDA_ARCH__)
  return ptx::cvt_f32_f16(bits);
#elif defined(__METAL_VERSION__)
  return static_cast<float>(as_type<half>(bits));
#elif defined(__HIP_DEVICE_COMPILE__)
  return static_cast<float>(bit_cast<_Float16>(bits));
#else
  const uint32_t code = bits & 0x7FFFU;
  return with_sign(code >= 0x7C00U ? bit_cast<float>(0x7F800000U | (code << 13)) : widen_magnitude<10, 15>(code),
                   bits >> 15U);
#endif
}

TW_FN uint16_t to_f16(float value) {
#if defined(__CUDA_ARCH__)
  return static_cast<uint16_t>(ptx::cvt_f16x2_f32(value, 0.0F));
#elif defined(__METAL_VERSION__)
  return as_type<uint16_t>(static_cast<half>(value));
#elif defined(__HIP_DEVICE_COMPILE__)
  return bit_cast<uint16_t>(static_cast<_Float16>(value));
#else
  const auto bits = bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7FFF;
  return static_cast<uint16_t>(((bits >> 16) & 0x8000U) | narrow_magnitude<10, 15>(bits & 0x7FFFFFFFU, 0x7C00U));
#endif
}

TW_FN float from_e4m3(uint8_t bits) {
  const uint32_t code = bits & 0x7FU;
  return code == 0x7FU ? quiet_nan() : with_sign(widen_magnitude<3, 7>(code), bits >> 7U);
}

/// Small floats widen through fp16, whose subnormals no GPU flushes. This one takes 0x7F for 480, not NaN.
TW_FN float from_finite_e4m3(uint32_t code) {
  return from_f16(static_cast<uint16_t>(((code & 0x7FU) << 7) | ((code & 0x80U) << 8))) * 256.0F;
}

TW_CONSTANT float kLargestE4m3 = 448.0F;
TW_CONSTANT float kLargestE2m1 = 6.0F;

/// It saturates at kLargestE4m3.
TW_FN uint8_t to_e4m3(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  if ((bits & 0x7FFFFFFFU) > 0x7F800000U) return 0x7F;
  return static_cast<uint8_t>(((bits >> 24) & 0x80U) | narrow_magnitude<3, 7>(bits & 0x7FFFFFFFU, 0x7EU));
}

TW_FN float from_e2m1(uint32_t code) {
  return from_f16(static_cast<uint16_t>(((code & 7U) << 9) | ((code & 8U) << 12))) * 16384.0F;
}

/// It saturates at kLargestE2m1.
TW_FN uint32_t to_e2m1(float value) {
  const auto bits = bit_cast<uint32_t>(value);
  return ((bits >> 28) & 8U) | narrow_magnitude<1, 1>(bits & 0x7FFFFFFFU, 7U);
}

TW_FN float from_e8m0(uint8_t bits) { return bit_cast<float>(bits == 0 ? 0x00400000U : uint32_t{bits} << 23); }

/// Element `index` of an f32, f16 or bf16 array.
TW_FN float load_float(const TW_GLOBAL void* data, DType dtype, int64_t index) {
  if (dtype == DType::f32) return static_cast<const TW_GLOBAL float*>(data)[index];
  const uint16_t bits = static_cast<const TW_GLOBAL uint16_t*>(data)[index];
  return dtype == DType::bf16 ? from_bf16(bits) : from_f16(bits);
}

TW_FN void store_float(TW_GLOBAL void* data, DType dtype, int64_t index, float value) {
  if (dtype == DType::f32) {
    static_cast<TW_GLOBAL float*>(data)[index] = value;
  } else {
    static_cast<TW_GLOBAL uint16_t*>(data)[index] = dtype == DType::bf16 ? to_bf16(value) : to_f16(value);
  }
}

}  // namespace tilewright
