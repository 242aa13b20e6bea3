// What C++'s operators cannot say, on 64-bit Arm. avx2.hpp describes each name.
#pragma once

#include <cstring>

#include <arm_neon.h>

#include "cpu/simd/isa/target.hpp"

namespace tilewright::cpu::neon {

inline constexpr int kRegisters = 32;

TW_SIMD_INLINE Floats splat(float value) { return vdupq_n_f32(value); }
TW_SIMD_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
TW_SIMD_INLINE Floats clamp(Floats values, float low, float high) {
  return vminq_f32(values > splat(low) ? values : splat(low), splat(high));
}
TW_SIMD_INLINE void pin(Floats& /*sum*/) {}
TW_SIMD_INLINE void accumulate(Floats a, Floats b, Floats& sum) { sum = mul_add(a, b, sum); }

TW_SIMD_INLINE Shorts subtract_saturating(Shorts a, Shorts b) { return vqsubq_u16(a, b); }

TW_SIMD_INLINE Words dot_int16(Shorts a, Shorts b) {
  const auto left = as<int16x8_t>(a);
  const auto right = as<int16x8_t>(b);
  return as<Words>(vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right)));
}

inline constexpr bool kDotInt8IsUnsigned = false;

// The directive lets the assembler take these instructions. It holds for the rest of the file, so it also names what
// the compiler may use in a build for a later processor.
#define TW_ALLOW_DOT_PRODUCTS ".arch armv8.6-a+crypto+fp16+sve2\n"

TW_SIMD_INLINE void accumulate_int8(Floats a, Floats b, Floats& sum) {
  asm(TW_ALLOW_DOT_PRODUCTS "sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
}

#define TW_HAS_INT8_MATRIX

/// Each operand is two rows of eight int8. It adds their four inner products, row by row of `a`, to int32 sums.
TW_SIMD_INLINE void accumulate_int8_matrix(Floats a, Floats b, Floats& sums) {
  asm(TW_ALLOW_DOT_PRODUCTS "smmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(a), "w"(b));
}

#define TW_HAS_BF16_DOT
TW_SIMD_INLINE void accumulate_bf16(Floats a, Floats b, Floats& sum) {
  asm(TW_ALLOW_DOT_PRODUCTS "bfdot %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
}

TW_SIMD_INLINE ShortLanes load_int8_as_short_lanes(const void* from) {
  uint32_t four = 0;
  std::memcpy(&four, from, sizeof(four));
  return as<ShortLanes>(vget_low_s16(vmovl_s8(as<int8x8_t>(vdup_n_u32(four)))));
}
TW_SIMD_INLINE Words load_int8_as_words(const void* from) {
  return as<Words>(vmovl_s16(as<int16x4_t>(load_int8_as_short_lanes(from))));
}
TW_SIMD_INLINE Words load_uint16_as_words(const void* from) {
  return as<Words>(vmovl_u16(as<uint16x4_t>(load<ShortLanes>(from))));
}
TW_SIMD_INLINE Shorts load_int8_as_shorts(const void* from) {
  return as<Shorts>(vmovl_s8(as<int8x8_t>(load<ShortLanes>(from))));
}

TW_SIMD_INLINE Floats int32_to_floats(Words values) { return vcvtq_f32_s32(as<int32x4_t>(values)); }
TW_SIMD_INLINE Floats f16_to_floats(ShortLanes bits) { return vcvt_f32_f16(as<float16x4_t>(bits)); }
TW_SIMD_INLINE ShortLanes floats_to_f16(Floats values) { return as<ShortLanes>(vcvt_f16_f32(values)); }

TW_SIMD_INLINE ShortLanes to_short_lanes(Words values) { return as<ShortLanes>(vmovn_u32(as<uint32x4_t>(values))); }
TW_SIMD_INLINE void store_as_bytes(Words values, void* to) {
  const uint16x4_t shorts = vmovn_u32(as<uint32x4_t>(values));
  const uint8x8_t bytes = vmovn_u16(vcombine_u16(shorts, shorts));
  std::memcpy(to, &bytes, kLanes);
}

TW_SIMD_INLINE Bytes look_up(Bytes table, Bytes indices) {
  return as<Bytes>(vqtbl1q_u8(as<uint8x16_t>(table), as<uint8x16_t>(indices)));
}
TW_SIMD_INLINE Floats look_up(Floats table, Words indices) {
  return as<Floats>(look_up(as<Bytes>(table), as<Bytes>(((indices & 3U) * 0x04040404U) + 0x03020100U)));
}

TW_SIMD_INLINE Bytes repeat_block(ByteBlock block) { return block; }
TW_SIMD_INLINE Bytes join_blocks(const ByteBlock (&blocks)[kBlocks]) { return blocks[0]; }

}  // namespace tilewright::cpu::neon
