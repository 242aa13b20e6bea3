// Small values that live in a thread's registers, and their movement to and from memory.
#pragma once

#include "kernels/common/numeric.hpp"

namespace tilewright {

/// Where a thread stands in a one-dimensional launch.
struct ThreadId {
  uint32_t block;
  uint32_t local;  ///< This is the thread's index within its block.
};

/// Index it with constants only, or compilers move it to memory.
template <class T, int N>
struct Array {
  T items[N];

  TW_FN TW_THREAD T& operator[](int index) { return items[index]; }
  TW_FN const TW_THREAD T& operator[](int index) const { return items[index]; }
};

/// N words that move 16 bytes to an instruction. It is read from memory that was written as other types.
template <int N>
struct __attribute__((may_alias, aligned(N < 4 ? 4 * N : 16))) Words {
  uint32_t word[N];
};

using Chunk = Words<4>;
TW_CONSTANT int kChunkBytes = 16;

TW_FN uint64_t address_of(const TW_GLOBAL void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

TW_FN bool is_aligned(const TW_GLOBAL void* pointer, int bytes) {
  return (address_of(pointer) & static_cast<uint64_t>(bytes - 1)) == 0;
}

template <int N>
TW_FN Words<N> load_words(const TW_GLOBAL void* source) {
#if defined(__METAL_VERSION__)
  constexpr int kWidth = N < 4 ? N : 4;
  Words<N> words;
  if constexpr (N == 1) {
    words.word[0] = *static_cast<const device uint32_t*>(source);
  } else {
    TW_UNROLL
    for (int i = 0; i < N; ++i) {
      const metal::vec<uint32_t, kWidth> part = static_cast<const device metal::vec<uint32_t, kWidth>*>(source)[i / 4];
      words.word[i] = part[i % 4];
    }
  }
  return words;
#else
  return *static_cast<const Words<N>*>(source);
#endif
}

template <int N>
TW_FN void store_words(TW_GLOBAL void* target, Words<N> words) {
#if defined(__METAL_VERSION__)
  metal::vec<uint32_t, N> vector{};
  TW_UNROLL
  for (int i = 0; i < N; ++i) vector[i] = words.word[i];
  *static_cast<device metal::vec<uint32_t, N>*>(target) = vector;
#elif defined(__CUDA_ARCH__)
  // nvcc splits a plain assignment in order to share its last word with a neighbouring branch.
  if constexpr (N == 1) {
    *static_cast<uint32_t*>(target) = words.word[0];
  } else if constexpr (N == 2) {
    __stwb(static_cast<uint2*>(target), bit_cast<uint2>(words));
  } else {
    TW_UNROLL
    for (int i = 0; i < N; i += 4) {
      __stwb(static_cast<uint4*>(target) + (i / 4),
             uint4{words.word[i], words.word[i + 1], words.word[i + 2], words.word[i + 3]});
    }
  }
#else
  *static_cast<Words<N>*>(target) = words;
#endif
}

template <int Bytes>
struct UnsignedOf;
template <>
struct UnsignedOf<1> {
  using Type = uint8_t;
};
template <>
struct UnsignedOf<2> {
  using Type = uint16_t;
};
template <>
struct UnsignedOf<4> {
  using Type = uint32_t;
};
template <int Bytes>
using Bits = typename UnsignedOf<Bytes>::Type;

template <int Bytes, int N>
TW_FN Bits<Bytes> element_of(Words<N> words, int index) {
  return static_cast<Bits<Bytes>>(words.word[index * Bytes / 4] >> (index * Bytes % 4 * 8));
}

/// The element must have been zero.
template <int Bytes, int N>
TW_FN void set_element(TW_THREAD Words<N>& words, int index, uint32_t bits) {
  words.word[index * Bytes / 4] |= bits << (index * Bytes % 4 * 8);
}

/// Elements [first, last) of a strided run, with zeros for the others, whose addresses are not touched.
template <int Bytes, int N, class Index>
TW_FN Words<N> gather_words(const TW_GLOBAL Bits<Bytes>* source, Index stride, int first, int last) {
  Words<N> words{};
  TW_UNROLL
  for (int i = 0; i < 4 * N / Bytes; ++i) {
    if (i >= first && i < last) set_element<Bytes>(words, i, source[i * stride]);
  }
  return words;
}

/// The first `count` elements of a strided run, as one vector if they are one.
template <int Bytes, int N>
TW_FN Words<N> load_elements(const TW_GLOBAL Bits<Bytes>* source, int64_t stride, int count) {
  if (stride == 1 && count == 4 * N / Bytes && is_aligned(source, alignof(Words<N>))) return load_words<N>(source);
  return gather_words<Bytes, N>(source, stride, 0, count);
}

template <int Bytes, int N>
TW_FN void store_elements(TW_GLOBAL Bits<Bytes>* target, int64_t stride, int count, Words<N> words) {
  constexpr int kCount = 4 * N / Bytes;
  if (stride == 1 && count == kCount && is_aligned(target, alignof(Words<N>))) return store_words(target, words);
  TW_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i < count) target[i * stride] = element_of<Bytes>(words, i);
  }
}

}  // namespace tilewright
