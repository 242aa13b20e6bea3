// What C++'s operators cannot say, on AVX-512. avx2.hpp describes each name.
#pragma once

// GCC 12 mistakes the lanes that its own intrinsics leave undefined for uninitialised variables.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/simd/isa/target.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::avx512 {

inline constexpr int kRegisters = 32;

TW_SIMD_INLINE Floats splat(float value) { return _mm512_set1_ps(value); }
TW_SIMD_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
TW_SIMD_INLINE Floats clamp(Floats values, float low, float high) {
  return _mm512_min_ps(_mm512_max_ps(values, splat(low)), splat(high));
}
TW_SIMD_INLINE void pin(Floats& sum) { asm volatile("" : "+v"(sum)); }

TW_SIMD_INLINE void accumulate(Floats a, Floats b, Floats& sum) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

TW_SIMD_INLINE Shorts subtract_saturating(Shorts a, Shorts b) {
  return as<Shorts>(_mm512_subs_epu16(as<__m512i>(a), as<__m512i>(b)));
}

TW_SIMD_INLINE Words dot_int16(Shorts a, Shorts b) {
  return as<Words>(_mm512_madd_epi16(as<__m512i>(a), as<__m512i>(b)));
}

inline constexpr bool kDotInt8IsUnsigned = true;

TW_SIMD_INLINE void accumulate_int8(Floats a, Floats b, Floats& sum) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

#define TW_HAS_AMX
#define TW_HAS_BF16_DOT

/// Adds each lane's two products of bf16 to its float. Subnormal inputs and sums count as zero. AVX2 lacks this.
TW_SIMD_INLINE void accumulate_bf16(Floats a, Floats b, Floats& sum) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

TW_SIMD_INLINE Words load_int8_as_words(const void* from) {
  return as<Words>(_mm512_cvtepi8_epi32(as<__m128i>(load<ByteBlock>(from))));
}
TW_SIMD_INLINE Words load_uint16_as_words(const void* from) {
  return as<Words>(_mm512_cvtepu16_epi32(as<__m256i>(load<ShortLanes>(from))));
}
TW_SIMD_INLINE Shorts load_int8_as_shorts(const void* from) {
  return as<Shorts>(_mm512_cvtepi8_epi16(as<__m256i>(load<ShortLanes>(from))));
}
TW_SIMD_INLINE ShortLanes load_int8_as_short_lanes(const void* from) {
  return as<ShortLanes>(_mm256_cvtepi8_epi16(as<__m128i>(load<ByteBlock>(from))));
}

TW_SIMD_INLINE Floats int32_to_floats(Words values) { return _mm512_cvtepi32_ps(as<__m512i>(values)); }
TW_SIMD_INLINE Floats f16_to_floats(ShortLanes bits) { return _mm512_cvtph_ps(as<__m256i>(bits)); }
TW_SIMD_INLINE ShortLanes floats_to_f16(Floats values) {
  return as<ShortLanes>(_mm512_maskz_cvtps_ph(0xFFFF, values, _MM_FROUND_TO_NEAREST_INT));
}

TW_SIMD_INLINE ShortLanes to_short_lanes(Words values) {
  return as<ShortLanes>(_mm512_cvtepi32_epi16(as<__m512i>(values)));
}
TW_SIMD_INLINE void store_as_bytes(Words values, void* to) {
  store(as<ByteBlock>(_mm512_cvtepi32_epi8(as<__m512i>(values))), to);
}

TW_SIMD_INLINE Bytes look_up(Bytes table, Bytes indices) {
  return as<Bytes>(_mm512_shuffle_epi8(as<__m512i>(table), as<__m512i>(indices)));
}
TW_SIMD_INLINE ByteBlock look_up(ByteBlock table, ByteBlock indices) {
  return as<ByteBlock>(_mm_shuffle_epi8(as<__m128i>(table), as<__m128i>(indices)));
}
TW_SIMD_INLINE Floats look_up(Floats table, Words indices) {
  return _mm512_permutexvar_ps(as<__m512i>(indices), table);
}

TW_SIMD_INLINE Bytes repeat_block(ByteBlock block) { return as<Bytes>(_mm512_broadcast_i32x4(as<__m128i>(block))); }
TW_SIMD_INLINE Bytes join_blocks(const ByteBlock (&blocks)[kBlocks]) {
  const __m256i low = _mm256_set_m128i(as<__m128i>(blocks[1]), as<__m128i>(blocks[0]));
  const __m256i high = _mm256_set_m128i(as<__m128i>(blocks[3]), as<__m128i>(blocks[2]));
  return as<Bytes>(_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1));
}

}  // namespace tilewright::cpu::avx512
TW_END_TARGET;
