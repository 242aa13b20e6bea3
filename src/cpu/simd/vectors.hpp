// Moves between vectors and memory of any type and stride.
#pragma once

#include <cstring>

#include "cpu/kernels.hpp"
#include "cpu/simd/lanes.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// The address may lie outside any object, so it is an integer.
TW_SIMD_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
  asm volatile("");  // Otherwise GCC takes a function that only prefetches to have no effect, and drops its calls.
}

TW_SIMD_INLINE const uint8_t* address(const void* data, DType dtype, int64_t offset) {
  return static_cast<const uint8_t*>(data) + (offset * size_of(dtype));
}

/// An E4M3 code's bits, moved into an fp16, make a number this many times too small.
inline constexpr float kE4m3Shortfall = 256.0F;

template <bool MayBeNan>
TW_SIMD_INLINE Floats load_small_e4m3(const uint8_t* from) {
  const ShortLanes codes = load_int8_as_short_lanes(from);
  ShortLanes bits = (codes << 7U) & 0xBFFFU;
  if constexpr (MayBeNan) bits |= as<ShortLanes>((codes & 0x7FU) == 0x7FU);
  return f16_to_floats(bits);
}

template <DType Type>
TW_SIMD_INLINE Floats load_as(const uint8_t* from) {
  if constexpr (Type == DType::f32) {
    return load(from);
  } else if constexpr (Type == DType::e4m3) {
    return load_small_e4m3<true>(from) * splat(kE4m3Shortfall);
  } else if constexpr (Type == DType::i8) {
    return int32_to_floats(load_int8_as_words(from));
  } else if constexpr (Type == DType::bf16) {
    return from_bits(load_uint16_as_words(from) << 16U);
  } else {
    return f16_to_floats(load<ShortLanes>(from));
  }
}

/// The result is each lane's upper half.
TW_SIMD_INLINE Words round_to_bf16(Floats values) {
  const Words odd = (bits_of(values) >> 16U) & 1U;
  return ((bits_of(values) + 0x7FFFU) + odd) | nan_mask(values);
}

template <DType Type>
TW_SIMD_INLINE void store_as(Floats values, uint8_t* to) {
  if constexpr (Type == DType::f32) {
    store(values, to);
  } else if constexpr (Type == DType::f16) {
    store(floats_to_f16(values), to);
  } else {
    store(to_short_lanes(round_to_bf16(values) >> 16U), to);
  }
}

TW_SIMD_INLINE void store_two_as_bf16(Floats low, Floats high, uint8_t* to) {
  store(shuffle<every_other<1>>(as<Shorts>(round_to_bf16(low)), as<Shorts>(round_to_bf16(high))), to);
}

template <DType Type>
TW_SIMD_INLINE void widen_as(const uint8_t* from, int64_t stride, int count, float* to) {
  constexpr int kSize = size_of(Type);
  if (stride == 1 && count >= kLanes) {
#pragma GCC unroll 4
    for (int64_t i = 0; i < count - kLanes; i += kLanes) store(load_as<Type>(from + (i * kSize)), to + i);
    store(load_as<Type>(from + ((count - kLanes) * kSize)), to + count - kLanes);
    return;
  }
  for (int i = 0; i < count; ++i) {
    if constexpr (Type == DType::i8) {
      to[i] = static_cast<int8_t>(from[i * stride]);
    } else if constexpr (Type == DType::f32) {
      store(load<uint32_t>(from + (i * stride * kSize)), to + i);  // It may be a pair of bf16, which is less aligned.
    } else {
      to[i] = Type == DType::e4m3 ? from_e4m3(from[i * stride]) : load_float(from, Type, i * stride);
    }
  }
}

/// Reads and writes exactly `count` elements.
inline void widen(const void* data, DType dtype, int64_t offset, int64_t stride, int count, float* to) {
  const auto* from = static_cast<const uint8_t*>(data);
  switch (dtype) {
    case DType::f32: return widen_as<DType::f32>(from + (offset * 4), stride, count, to);
    case DType::bf16: return widen_as<DType::bf16>(from + (offset * 2), stride, count, to);
    case DType::f16: return widen_as<DType::f16>(from + (offset * 2), stride, count, to);
    case DType::e4m3: return widen_as<DType::e4m3>(from + offset, stride, count, to);
    default: return widen_as<DType::i8>(from + offset, stride, count, to);
  }
}

template <DType Type>
TW_SIMD_INLINE void narrow_as(const float* from, int count, uint8_t* to, int64_t stride) {
  constexpr int kSize = size_of(Type);
  if (stride == 1 && count >= kLanes) {
    int64_t i = 0;
    for (; Type == DType::bf16 && i + (2 * kLanes) <= count; i += 2 * kLanes) {
      store_two_as_bf16(load(from + i), load(from + i + kLanes), to + (i * kSize));
    }
#pragma GCC unroll 2
    for (; i + kLanes <= count; i += kLanes) store_as<Type>(load(from + i), to + (i * kSize));
    if (i < count) store_as<Type>(load(from + count - kLanes), to + ((count - kLanes) * kSize));
    return;
  }
  for (int i = 0; i < count; ++i) store_float(to, Type, i * stride, from[i]);
}

inline void narrow(const float* from, int count, void* data, DType dtype, int64_t offset, int64_t stride) {
  auto* to = static_cast<uint8_t*>(data);
  switch (dtype) {
    case DType::f32: return narrow_as<DType::f32>(from, count, to + (offset * 4), stride);
    case DType::bf16: return narrow_as<DType::bf16>(from, count, to + (offset * 2), stride);
    default: return narrow_as<DType::f16>(from, count, to + (offset * 2), stride);
  }
}

/// Stores the first `rows` rows of a microkernel's sums, or all if there are fewer. The last vector may overlap the one
/// before.
template <int Rows, int Vectors>
TW_SIMD_INLINE void store_rows(const Floats (&acc)[Rows][Vectors], int rows, float* to, int64_t pitch,
                               int last_vector = (Vectors - 1) * kLanes) {
  TW_UNROLL_ALL
  for (int i = 0; i < Rows; ++i) {
    if (i >= rows) return;
    TW_UNROLL_ALL
    for (int v = 0; v < Vectors; ++v) store(acc[i][v], to + (i * pitch) + (v + 1 < Vectors ? v * kLanes : last_vector));
  }
}

inline void fill(float* to, int64_t count, float value) {
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) store(splat(value), to + i);
  for (int64_t i = whole; i < count; ++i) to[i] = value;
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
