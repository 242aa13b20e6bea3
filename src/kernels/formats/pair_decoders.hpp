// Each format's fast decoder for NVIDIA's tensor cores. It turns a word of the `fragments` layout into operand
// registers, which are pairs of bf16 or fp16. A format that has none fails to compile. A specialisation has:
//
//   pair(word, reg, term)   The pair of a word's register `reg`. `term` is what the format needs of that pair's group.
//   kPrescale               The power of two by which the values are too small, the same for both types.
//
// The values are exact. So they hold a scale only if that fits their type, and other scales multiply the accumulators.
#pragma once

#include "kernels/common/pairs.hpp"
#include "kernels/formats/list.hpp"

namespace tilewright::pairs {

template <class Format, DType Type>
struct Decoder;

template <DType Type>
struct Decoder<formats::Fp8, Type> {
  static constexpr float kPrescale = 1.0F;

  /// sm_89 converts E4M3 to fp16, but not to bf16. Otherwise the code's bits move into the low end of the exponent, and
  /// one exact multiplication rescales them.
  static TW_DEVICE uint32_t pair(uint32_t word, int reg, uint32_t /*term*/) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    if (Type == DType::f16) return ptx::cvt_f16x2_e4m3x2(static_cast<uint16_t>(word >> (16 * reg)));
#endif
    const uint32_t sign_extended = permute_bytes(word, 0, reg == 1 ? 0xB3A2 : 0x9180);
    if (Type == DType::f16) return multiply<Type>((sign_extended << 7) & both_halves(0xBF80), power_of_two<Type>(8));
    return multiply<Type>((sign_extended << 4) & both_halves(0x87F0), power_of_two<DType::bf16>(120));
  }
};

template <DType Type>
struct Decoder<formats::Int8, Type> {
  static constexpr float kPrescale = 1.0F;

  /// The code becomes the low bits of a float whose last place is 1, and a subtraction removes the rest.
  static TW_DEVICE uint32_t pair(uint32_t word, int reg, uint32_t /*term*/) {
    const uint32_t selector = reg == 1 ? 0x4342 : 0x4140;
    if constexpr (Type == DType::f16) {
      // 0x6400 is 1024, so this is (1024 + 128 + code) - (1024 + 128).
      return subtract<Type>(permute_bytes(word ^ 0x80808080U, 0x64, selector), both_halves(0x6480));
    } else {
      // 0x4300 is 128, so this is (128 + the low seven bits) - (128, or 256 for a negative code).
      const uint32_t both = permute_bytes(word, 0x43, selector);
      return subtract<Type>(both & both_halves(0xFF7F), both & both_halves(0xFF80));
    }
  }
};

/// Gives register `reg` of a word that Fp4::scatter laid out, times 2^-126 in bf16 or 2^-14 in fp16. For the last
/// register, one multiplication gathers the scattered bits.
template <DType Type>
TW_DEVICE uint32_t tiny_e2m1_pair(uint32_t word, int reg) {
  const uint32_t moved = reg < 3 ? word << (3 * reg) : ((word >> 10) & both_halves(0x1B)) * (8 + 256 + 16384);
  if constexpr (Type == DType::bf16) return moved & both_halves(0x81C0);
  return (moved & kSigns) | ((moved << 3) & both_halves(0x0E00));
}

/// The multiplication by the group's scale, which is the term, also rescales the code.
template <DType Type>
struct Decoder<formats::Nvfp4, Type> {
  /// The largest scale would overflow if it carried the whole factor that the codes lack.
  static constexpr float kPrescale = 128.0F;

  /// Widens the even or the odd bytes of a word of scales. Each half is then one row's term.
  static TW_DEVICE uint32_t terms(uint32_t bytes, int odd) {
    const uint32_t turn = ((Type == DType::f16 ? 7 : 4) - (8 * odd)) & 31;
    const uint32_t moved = (bytes << turn) | (bytes >> ((32 - turn) & 31));
    if constexpr (Type == DType::f16) return multiply<Type>(moved & both_halves(0x3F80), both_halves(0x7800));
    return multiply<Type>(multiply<Type>(moved & both_halves(0x07F0), power_of_two<DType::bf16>(127)),
                          power_of_two<DType::bf16>(112));
  }

  static TW_DEVICE uint32_t pair(uint32_t word, int reg, uint32_t term) {
    return multiply<Type>(tiny_e2m1_pair<Type>(word, reg), term);
  }
};

/// It leaves out the group's scale, for which fp16 lacks the range.
template <DType Type>
struct Decoder<formats::Mxfp4, Type> {
  static constexpr float kPrescale = 1.0F;

  static TW_DEVICE uint32_t pair(uint32_t word, int reg, uint32_t /*term*/) {
    return multiply<Type>(tiny_e2m1_pair<Type>(word, reg), power_of_two<Type>(Type == DType::bf16 ? 126 : 14));
  }
};

/// It gives code - zero. The low eight bits of a bf16 or an fp16 count evenly from zero, through the subnormals. So a
/// masked nibble is already a float, in either half of that byte, and one exact FMA rescales it and subtracts the zero
/// point. Eight weights take one shift, four masks and four FMAs.
template <DType Type>
struct Decoder<formats::Int4, Type> {
  /// fp16's largest power of two brings its least subnormal only this near to 1.
  static constexpr float kPrescale = 512.0F;

  static TW_DEVICE uint32_t term(uint32_t group_word) {
    return multiply<Type>(repeat_half(group_word & 15U, 0), kSigns | power_of_two<Type>(kExponent));
  }

  static TW_DEVICE uint32_t pair(uint32_t word, int reg, uint32_t term) {
    const uint32_t nibbles = (word >> (reg / 2 * 8)) & both_halves(15U << (reg % 2 * 4));
    return fma<Type>(nibbles, power_of_two<Type>(kExponent - (reg % 2 * 4)), term);
  }

  /// The weights themselves, rounded once and with no prescale. The group's scale must be a number of this type.
  static TW_DEVICE uint32_t rounded_pair(uint32_t word, int reg, uint32_t group) {
    const float scale = group_word::scale_of(group) * (Type == DType::bf16 ? kPrescale : 1.0F);
    if constexpr (Type == DType::bf16) {
      return multiply<Type>(pair(word, reg, term(group)), encode_pair<Type>(scale, scale));
    } else {
      // fp16 lacks the range for that prescale. 0xE400 is -1024 and 0xD400 is -64, whose last places are 1 and 1/16.
      const int shift = reg % 2 * 4;
      const uint32_t biased = ((word >> (reg / 2 * 8)) & both_halves(15U << shift)) | both_halves(0x6400);
      const uint32_t offset = repeat_half((shift == 0 ? 0xE400 : 0xD400) | (group_word::zero_of(group) << shift), 0);
      return multiply<Type>(fma<Type>(biased, power_of_two<Type>(-shift), offset), encode_pair<Type>(scale, scale));
    }
  }

 private:
  /// The least subnormal is 2^-133 in bf16, and 2^-24 in fp16.
  static constexpr int kExponent = (Type == DType::bf16 ? 133 : 24) - 9;
};

}  // namespace tilewright::pairs
