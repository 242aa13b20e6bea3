// Vectors of the target being compiled, and moves between them and memory of any type and stride.
// The target's instructions are enabled inside its own namespace only, so no shared inline function can acquire them.
#pragma once

#include <cstring>

#include <hwy/highway.h>

#include "cpu/kernels.hpp"

#define TW_UNROLL_ALL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace tilewright::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

inline constexpr hn::ScalableTag<float> kF32;
inline constexpr hn::ScalableTag<int32_t> kI32;
inline constexpr hn::ScalableTag<int16_t> kI16;
inline constexpr hn::ScalableTag<uint8_t> kU8;
inline constexpr int kLanes = HWY_LANES(float);

/// As many lanes of T as a vector has floats.
template <class T>
using Narrow = hn::Rebind<T, hn::ScalableTag<float>>;
using Floats = hn::Vec<hn::ScalableTag<float>>;
using Ints = hn::Vec<hn::ScalableTag<int32_t>>;
using Bytes = hn::Vec<hn::ScalableTag<uint8_t>>;

HWY_INLINE Floats splat(float value) { return hn::Set(kF32, value); }
HWY_INLINE Floats load(const float* from) { return hn::LoadU(kF32, from); }
HWY_INLINE void store(Floats values, float* to) { hn::StoreU(values, kF32, to); }
HWY_INLINE Ints bits_of(Floats values) { return hn::BitCast(kI32, values); }
HWY_INLINE Floats from_bits(Ints bits) { return hn::BitCast(kF32, bits); }

/// Keeps a running sum in its register. GCC otherwise regroups and renames sums until some spill.
HWY_INLINE void pin([[maybe_unused]] Floats& sum) {
#if HWY_ARCH_X86
  asm volatile("" : "+v"(sum.raw));
#endif
}

/// sum += a * b, in the one form of x86's instruction that cannot move the sum to another register.
HWY_INLINE void accumulate(Floats a, Floats b, Floats& sum) {
#if HWY_ARCH_X86
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum.raw) : "v"(a.raw), "v"(b.raw));
#else
  sum = hn::MulAdd(a, b, sum);
#endif
}

/// The address may lie outside any object, so it is an integer.
HWY_INLINE void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(performance-no-int-to-ptr)
}

HWY_INLINE const uint8_t* address(const void* data, DType dtype, int64_t offset) {
  return static_cast<const uint8_t*>(data) + (offset * size_of(dtype));
}

/// An E4M3 code's bits, moved into an fp16, make a number this many times too small.
inline constexpr float kE4m3Shortfall = 256.0F;

template <bool MayBeNan>
HWY_INLINE Floats load_small_e4m3(const uint8_t* from) {
  const Narrow<int16_t> d;
  const auto codes = hn::PromoteTo(d, hn::LoadU(Narrow<int8_t>(), reinterpret_cast<const int8_t*>(from)));
  auto bits = hn::And(hn::ShiftLeft<7>(codes), hn::Set(d, ~0x4000));
  if constexpr (MayBeNan) {
    const auto nan = hn::Set(d, 0x7F);
    bits = hn::Or(bits, hn::VecFromMask(d, hn::Eq(hn::And(codes, nan), nan)));
  }
  return hn::PromoteTo(kF32, hn::BitCast(Narrow<hwy::float16_t>(), bits));
}

template <DType Type>
HWY_INLINE Floats load_as(const uint8_t* from) {
  if constexpr (Type == DType::f32) {
    return load(reinterpret_cast<const float*>(from));
  } else if constexpr (Type == DType::e4m3) {
    return hn::Mul(load_small_e4m3<true>(from), splat(kE4m3Shortfall));
  } else if constexpr (Type == DType::i8) {
    return hn::ConvertTo(kF32, hn::PromoteTo(kI32, hn::LoadU(Narrow<int8_t>(), reinterpret_cast<const int8_t*>(from))));
  } else {
    const auto bits = hn::LoadU(Narrow<uint16_t>(), reinterpret_cast<const uint16_t*>(from));
    if constexpr (Type == DType::bf16) return from_bits(hn::ShiftLeft<16>(hn::PromoteTo(kI32, bits)));
    return hn::PromoteTo(kF32, hn::BitCast(Narrow<hwy::float16_t>(), bits));
  }
}

/// The result is each lane's upper half. A NaN's lower half must be zero, or it may carry.
HWY_INLINE Ints round_tame_to_bf16(Floats values) {
  const Ints odd = hn::And(hn::ShiftRight<16>(bits_of(values)), hn::Set(kI32, 1));
  return hn::Add(hn::Add(bits_of(values), hn::Set(kI32, 0x7FFF)), odd);
}

HWY_INLINE Ints round_to_bf16(Floats values) {
  return hn::Or(round_tame_to_bf16(values), bits_of(hn::VecFromMask(kF32, hn::IsNaN(values))));
}

template <DType Type>
HWY_INLINE void store_as(Floats values, uint8_t* to) {
  if constexpr (Type == DType::f32) {
    store(values, reinterpret_cast<float*>(to));
  } else if constexpr (Type == DType::f16) {
    const auto halves = hn::DemoteTo(Narrow<hwy::float16_t>(), values);
    hn::StoreU(hn::BitCast(Narrow<uint16_t>(), halves), Narrow<uint16_t>(), reinterpret_cast<uint16_t*>(to));
  } else {
    const Ints rounded = hn::ShiftRight<16>(round_to_bf16(values));
    hn::StoreU(hn::DemoteTo(Narrow<int16_t>(), rounded), Narrow<int16_t>(), reinterpret_cast<int16_t*>(to));
  }
}

template <DType Type>
HWY_INLINE void widen_as(const uint8_t* from, int64_t stride, int count, float* to) {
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
HWY_INLINE void narrow_as(const float* from, int count, uint8_t* to, int64_t stride) {
  constexpr int kSize = size_of(Type);
  if (stride == 1 && count >= kLanes) {
    int64_t i = 0;
    for (; Type == DType::bf16 && i + (2 * kLanes) <= count; i += 2 * kLanes) {
      const auto low = hn::BitCast(kI16, round_to_bf16(load(from + i)));
      const auto high = hn::BitCast(kI16, round_to_bf16(load(from + i + kLanes)));
      hn::StoreU(hn::ConcatOdd(kI16, high, low), kI16, reinterpret_cast<int16_t*>(to) + i);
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

inline void fill(float* to, int64_t count, float value) {
  const int64_t whole = count / kLanes * kLanes;
  for (int64_t i = 0; i < whole; i += kLanes) store(splat(value), to + i);
  for (int64_t i = whole; i < count; ++i) to[i] = value;
}

/// Four lines of `count` words, rounded up to a multiple of four, become that many lines of four.
HWY_INLINE void transpose_four(const float* from, int64_t from_pitch, int count, float* to, int64_t to_pitch) {
  const hn::Full128<float> d;
  const hn::Full128<uint64_t> pairs;
  for (int i = 0; i < count; i += 4, from += 4, to += 4 * to_pitch) {
    const auto a = hn::LoadU(d, from);
    const auto b = hn::LoadU(d, from + from_pitch);
    const auto c = hn::LoadU(d, from + (2 * from_pitch));
    const auto e = hn::LoadU(d, from + (3 * from_pitch));
    const auto ab_low = hn::BitCast(pairs, hn::InterleaveLower(d, a, b));
    const auto ab_high = hn::BitCast(pairs, hn::InterleaveUpper(d, a, b));
    const auto ce_low = hn::BitCast(pairs, hn::InterleaveLower(d, c, e));
    const auto ce_high = hn::BitCast(pairs, hn::InterleaveUpper(d, c, e));
    hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, ab_low, ce_low)), d, to);
    hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, ab_low, ce_low)), d, to + to_pitch);
    hn::StoreU(hn::BitCast(d, hn::InterleaveLower(pairs, ab_high, ce_high)), d, to + (2 * to_pitch));
    hn::StoreU(hn::BitCast(d, hn::InterleaveUpper(pairs, ab_high, ce_high)), d, to + (3 * to_pitch));
  }
}

}  // namespace tilewright::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
