// The arithmetic of quantize_rows on a vector of elements. It gives the bits that the `simple` route gives.
// A `largest` is the magnitude bits of the maximum of a row or a group, as an fp32.
#pragma once

#include "kernels/common/arithmetic.hpp"
#include "kernels/common/vec.hpp"
#include "kernels/formats/quantize_jobs.hpp"

namespace tilewright::quantize {

/// A thread moves this many elements at a time.
TW_CONSTANT int kVec = 8;

TW_FN constexpr float limit_of(DType code) { return code == DType::i8 ? 127.0F : kLargestE4m3; }

TW_FN float scale_of(uint32_t largest, DType code) {
  return largest < kInfinityBits ? bit_cast<float>(largest) / limit_of(code) : quiet_nan();
}

TW_DEVICE uint32_t greater_halves(uint32_t a, uint32_t b) {
#if defined(__CUDA_ARCH__)
  return __vmaxu2(a, b);
#else
  return greater(a & 0xFFFF0000U, b & 0xFFFF0000U) | greater(a & 0xFFFFU, b & 0xFFFFU);
#endif
}

template <DType Type>
TW_DEVICE uint32_t largest_of(Vec<Type, kVec> vec) {
  uint32_t largest = 0;
  TW_UNROLL
  for (int i = 0; i < kVec * size_of(Type) / 4; ++i) {
    largest = Type == DType::f32 ? greater(largest, vec.word[i] & 0x7FFFFFFFU)
                                 : greater_halves(largest, vec.word[i] & 0x7FFF7FFFU);
  }
  if constexpr (Type == DType::f32) {
    return largest;
  } else {
    return magnitude_bits(decode<Type, 2>({{greater(largest >> 16, largest & 0xFFFFU)}})[0]);
  }
}

/// The values lie within the format's range, give or take one rounding.
template <DType Code>
TW_DEVICE uint32_t four_codes(const TW_THREAD float* values) {
  constexpr float kRounder = 0x1.8p23F;
#if defined(__CUDA_ARCH__)
  if constexpr (Code == DType::i8) {
    uint32_t bytes[4];
    TW_UNROLL
    for (int i = 0; i < 4; ++i) bytes[i] = __float_as_uint(__fadd_rn(values[i], kRounder));
    return __byte_perm(__byte_perm(bytes[0], bytes[1], 0x40), __byte_perm(bytes[2], bytes[3], 0x40), 0x5410);
  }
#endif
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return ptx::cvt_e4m3x2_f32(values[0], values[1]) | (ptx::cvt_e4m3x2_f32(values[2], values[3]) << 16);
#else
  uint32_t codes = 0;
  TW_UNROLL
  for (int i = 0; i < 4; ++i) {
    // The clamp keeps the compiler from fusing the caller's product with the rounding sum.
    const uint32_t code = Code == DType::i8 ? bit_cast<uint32_t>(lesser(values[i], limit_of(Code)) + kRounder) & 0xFFU
                                            : to_e4m3(values[i]);
    codes |= code << (8 * i);
  }
  return codes;
#endif
}

/// If `largest` is not finite, the codes are zeros.
template <DType Type, DType Code>
TW_DEVICE Words<2> codes_of(Vec<Type, kVec> vec, uint32_t largest) {
  const float lift = bit_cast<float>(largest) < 0x1p-100F ? 0x1p64F : 1.0F;  // This keeps the factor finite.
  const float factor = limit_of(Code) / (bit_cast<float>(largest) * lift);
  Array<float, kVec> values = decode<Type, kVec>(vec);
  TW_UNROLL
  for (int i = 0; i < kVec; ++i) values[i] = unfused_multiply(values[i] * lift, factor);
  const Words<2> codes{{four_codes<Code>(values.items), four_codes<Code>(values.items + 4)}};
  return largest < kInfinityBits && largest != 0 ? codes : Words<2>{};
}

}  // namespace tilewright::quantize
