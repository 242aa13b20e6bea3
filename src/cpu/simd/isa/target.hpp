// The target being compiled, which the build names in TILEWRIGHT_TARGET: its instructions, and its vector types.
// They are the compiler's own vectors, so arithmetic, comparisons and shifts are spelled with C++'s operators.
#pragma once

#include <cstdint>

#define TW_PRAGMA_TEXT(...) _Pragma(#__VA_ARGS__)
#define TW_PRAGMA(...) TW_PRAGMA_TEXT(__VA_ARGS__)
#define TW_UNROLL_ALL _Pragma("GCC unroll 16")
#define TW_SIMD_INLINE inline __attribute__((always_inline))
#define TW_NOINLINE __attribute__((noinline))

// Instructions are enabled between these marks and not by compiler flags. Otherwise an inline function that other files
// share could acquire them, and the linker could give that copy to a processor that lacks them.
#if !defined(TILEWRIGHT_INSTRUCTIONS)
#define TW_BEGIN_TARGET static_assert(true)
#define TW_END_TARGET static_assert(true)
#define TW_TARGET_LAMBDA
#elif defined(__clang__)
#define TW_BEGIN_TARGET TW_PRAGMA(clang attribute push(TW_TARGET_LAMBDA, apply_to = function)) static_assert(true)
#define TW_END_TARGET TW_PRAGMA(clang attribute pop) static_assert(true)
#define TW_TARGET_LAMBDA __attribute__((target(TILEWRIGHT_INSTRUCTIONS)))
#else
#define TW_BEGIN_TARGET TW_PRAGMA(GCC push_options) TW_PRAGMA(GCC target(TILEWRIGHT_INSTRUCTIONS)) static_assert(true)
#define TW_END_TARGET TW_PRAGMA(GCC pop_options) static_assert(true)
#define TW_TARGET_LAMBDA __attribute__((target(TILEWRIGHT_INSTRUCTIONS)))
#endif

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

inline constexpr int kVectorBytes = TILEWRIGHT_VECTOR_BYTES;
inline constexpr int kLanes = kVectorBytes / 4;
/// Byte lookups and interleaving stay within blocks of this many bytes, as x86's instructions do.
inline constexpr int kBlockBytes = 16;
inline constexpr int kBlocks = kVectorBytes / kBlockBytes;

// Integers are unsigned, so that their sums may wrap.
using Floats = float __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = uint16_t __attribute__((vector_size(kVectorBytes)));
using Bytes = uint8_t __attribute__((vector_size(kVectorBytes)));
using ShortLanes = uint16_t __attribute__((vector_size(2 * kLanes)));  ///< It has one element for each float.
using ByteBlock = uint8_t __attribute__((vector_size(kBlockBytes)));
using FloatBlock = float __attribute__((vector_size(kBlockBytes)));
using PairBlock = uint64_t __attribute__((vector_size(kBlockBytes)));

template <class To, class From>
TW_SIMD_INLINE To as(From vector) {
  return reinterpret_cast<To>(vector);
}

template <class Vector>
struct __attribute__((packed, may_alias)) Unaligned {
  Vector vector;
};

template <class Vector = Floats>
TW_SIMD_INLINE Vector load(const void* from) {
  return static_cast<const Unaligned<Vector>*>(from)->vector;
}

template <class Vector>
TW_SIMD_INLINE void store(Vector values, void* to) {
  static_cast<Unaligned<Vector>*>(to)->vector = values;
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
