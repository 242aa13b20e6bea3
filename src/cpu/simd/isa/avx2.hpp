// What C++'s operators cannot say, on AVX2. The other instruction sets define the same names.
#pragma once

#include <immintrin.h>

#include "cpu/simd/isa/target.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::avx2 {

inline constexpr int kRegisters = 16;

TW_SIMD_INLINE Floats splat(float value) { return _mm256_set1_ps(value); }
TW_SIMD_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

/// NaN becomes `low`. GCC would make a comparison and a blend of each bound.
TW_SIMD_INLINE Floats clamp(Floats values, float low, float high) {
  return _mm256_min_ps(_mm256_max_ps(values, splat(low)), splat(high));
}

/// Keeps a running sum in its register. GCC otherwise regroups and renames sums until some spill.
TW_SIMD_INLINE void pin(Floats& sum) { asm volatile("" : "+x"(sum)); }

/// sum += a * b, in the one form of the instruction that cannot move the sum to another register.
TW_SIMD_INLINE void accumulate(Floats a, Floats b, Floats& sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

/// A difference below zero becomes zero.
TW_SIMD_INLINE Shorts subtract_saturating(Shorts a, Shorts b) {
  return as<Shorts>(_mm256_subs_epu16(as<__m256i>(a), as<__m256i>(b)));
}

/// Each lane gets the sum of its two products of int16.
TW_SIMD_INLINE Words dot_int16(Shorts a, Shorts b) {
  return as<Words>(_mm256_madd_epi16(as<__m256i>(a), as<__m256i>(b)));
}

/// Adds each lane's four products of bytes to its int32, without saturating. `a` is unsigned if this says so.
inline constexpr bool kDotInt8IsUnsigned = true;

// The dot products are in assembly so that the code around them is compiled once, for processors without them too.
TW_SIMD_INLINE void accumulate_int8(Floats a, Floats b, Floats& sum) {
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

/// These read one element for each of the result's, and extend its sign if it has one.
TW_SIMD_INLINE Words load_int8_as_words(const void* from) {
  return as<Words>(_mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
}
TW_SIMD_INLINE Words load_uint16_as_words(const void* from) {
  return as<Words>(_mm256_cvtepu16_epi32(as<__m128i>(load<ShortLanes>(from))));
}
TW_SIMD_INLINE Shorts load_int8_as_shorts(const void* from) {
  return as<Shorts>(_mm256_cvtepi8_epi16(as<__m128i>(load<ByteBlock>(from))));
}
TW_SIMD_INLINE ShortLanes load_int8_as_short_lanes(const void* from) {
  return as<ShortLanes>(_mm_cvtepi8_epi16(_mm_loadu_si64(from)));
}

TW_SIMD_INLINE Floats int32_to_floats(Words values) { return _mm256_cvtepi32_ps(as<__m256i>(values)); }
TW_SIMD_INLINE Floats f16_to_floats(ShortLanes bits) { return _mm256_cvtph_ps(as<__m128i>(bits)); }
TW_SIMD_INLINE ShortLanes floats_to_f16(Floats values) {
  return as<ShortLanes>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}

/// The values must fit the narrower type.
TW_SIMD_INLINE ShortLanes to_short_lanes(Words values) {
  const auto whole = as<__m256i>(values);
  return as<ShortLanes>(_mm_packus_epi32(_mm256_castsi256_si128(whole), _mm256_extracti128_si256(whole, 1)));
}
TW_SIMD_INLINE void store_as_bytes(Words values, void* to) {
  const auto shorts = as<__m128i>(to_short_lanes(values));
  _mm_storeu_si64(to, _mm_packus_epi16(shorts, shorts));
}

/// Each index is below 16, and picks a byte of its own block.
TW_SIMD_INLINE Bytes look_up(Bytes table, Bytes indices) {
  return as<Bytes>(_mm256_shuffle_epi8(as<__m256i>(table), as<__m256i>(indices)));
}
TW_SIMD_INLINE ByteBlock look_up(ByteBlock table, ByteBlock indices) {
  return as<ByteBlock>(_mm_shuffle_epi8(as<__m128i>(table), as<__m128i>(indices)));
}

/// Each index picks a lane, and is taken modulo the number of lanes.
TW_SIMD_INLINE Floats look_up(Floats table, Words indices) {
  return _mm256_permutevar8x32_ps(table, as<__m256i>(indices));
}

TW_SIMD_INLINE Bytes repeat_block(ByteBlock block) {
  return as<Bytes>(_mm256_broadcastsi128_si256(as<__m128i>(block)));
}
TW_SIMD_INLINE Bytes join_blocks(const ByteBlock (&blocks)[kBlocks]) {
  return as<Bytes>(_mm256_set_m128i(as<__m128i>(blocks[1]), as<__m128i>(blocks[0])));
}

}  // namespace tilewright::cpu::avx2
TW_END_TARGET;
