// Operations on whole vectors that every target spells alike. The compiler picks the instructions for each shuffle.
#pragma once

#include <utility>

#if TILEWRIGHT_VECTOR_BYTES == 64
#include "cpu/simd/isa/avx512.hpp"
#elif TILEWRIGHT_VECTOR_BYTES == 32
#include "cpu/simd/isa/avx2.hpp"
#else
#include "cpu/simd/isa/neon.hpp"
#endif

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

TW_SIMD_INLINE Words bits_of(Floats values) { return as<Words>(values); }
TW_SIMD_INLINE Floats from_bits(Words bits) { return as<Floats>(bits); }
TW_SIMD_INLINE Floats absolute(Floats values) { return from_bits(bits_of(values) & 0x7FFFFFFFU); }

/// All ones in the lanes that hold NaN, and zeros elsewhere.
TW_SIMD_INLINE Words nan_mask(Floats values) { return as<Words>(values != values); }

TW_SIMD_INLINE Words maximum(Words a, Words b) { return a > b ? a : b; }

/// Says which element of two joined vectors goes to element `i`. Each has `count` elements, and `block` in a block.
using Pattern = int (*)(int i, int count, int block);

template <int Half>
constexpr int interleaved(int i, int count, int block) {
  return (i / block * block) + (Half * block / 2) + (i % block / 2) + (i % 2 * count);
}
template <int Parity>
constexpr int every_other(int i, int /*count*/, int /*block*/) {
  return (2 * i) + Parity;
}
template <int Parity>
constexpr int every_other_in_blocks(int i, int count, int block) {
  return (i / block * block) + (i % block / (block / 2) * count) + (i % (block / 2) * 2) + Parity;
}
constexpr int evens_then_odds(int i, int count, int /*block*/) { return (2 * i % count) + (2 * i / count); }
constexpr int alternating(int i, int count, int /*block*/) { return i + (i % 2 * count); }
template <int Distance>
constexpr int exchanged(int i, int /*count*/, int /*block*/) {
  return i ^ Distance;
}

template <Pattern Source, class Vector, int... I>
TW_SIMD_INLINE Vector shuffle(Vector a, Vector b, std::integer_sequence<int, I...> /*elements*/) {
  constexpr int kCount = sizeof...(I);
  constexpr int kBlock = kBlockBytes / sizeof(a[0]);
#ifdef __clang__
  return __builtin_shufflevector(a, b, Source(I, kCount, kBlock)...);
#else
  using Indices = decltype(a < b);
  constexpr Indices kIndices{Source(I, kCount, kBlock)...};
  return __builtin_shuffle(a, b, kIndices);
#endif
}

template <Pattern Source, class Vector>
TW_SIMD_INLINE Vector shuffle(Vector a, Vector b) {
  return shuffle<Source>(a, b, std::make_integer_sequence<int, sizeof(a) / sizeof(a[0])>());
}

/// AVX2 has no instruction for this, and GCC would choose two permutations of single floats, which are slow on AMD's
/// cores.
template <int Parity>
TW_SIMD_INLINE Floats every_other_float(Floats a, Floats b) {
  if constexpr (kBlocks != 2) return shuffle<every_other<Parity>>(a, b);
  using Pairs = uint64_t __attribute__((vector_size(kVectorBytes)));
  const auto pairs = as<Pairs>(shuffle<every_other_in_blocks<Parity>>(a, b));
  return as<Floats>(shuffle<evens_then_odds>(pairs, pairs));
}

template <class Vector, int Distance = kLanes / 2>
TW_SIMD_INLINE Vector sum_in_every_lane(Vector values) {
  values += shuffle<exchanged<Distance>>(values, values);
  if constexpr (Distance > 1) return sum_in_every_lane<Vector, Distance / 2>(values);
  return values;
}

template <int Distance = kLanes / 2>
TW_SIMD_INLINE uint32_t largest_lane(Words values) {
  values = maximum(values, shuffle<exchanged<Distance>>(values, values));
  if constexpr (Distance > 1) return largest_lane<Distance / 2>(values);
  return values[0];
}

/// The low four bits of each index pick one of the table's floats.
TW_SIMD_INLINE Floats look_up_sixteen(const Floats (&table)[16 / kLanes], Words indices) {
  Floats found = look_up(table[0], indices);
  TW_UNROLL_ALL
  for (unsigned part = 1; part < 16 / kLanes; ++part) {
    found = (indices & 15U) / kLanes == part ? look_up(table[part], indices) : found;
  }
  return found;
}

TW_SIMD_INLINE Words lane_numbers() {
  static constexpr uint32_t kNumbers[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Words>(kNumbers);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
