// Loops over the elements of a row of floats of any type. Neighbours in memory go straight to registers and back, and
// anything else goes through a buffer, which needs room for whole bundles.
#pragma once

#include <type_traits>

#include "cpu/simd/epilogue.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

template <DType Type>
using TypeTag = std::integral_constant<DType, Type>;

template <class Visit>
TW_SIMD_INLINE void visit_float_type(DType dtype, const Visit& visit) {
  if (dtype == DType::f32) return visit(TypeTag<DType::f32>());
  if (dtype == DType::bf16) return visit(TypeTag<DType::bf16>());
  visit(TypeTag<DType::f16>());
}

TW_SIMD_INLINE RowRef floats_at(float* values) { return {values, 0, 1, DType::f32}; }

TW_SIMD_INLINE RowRef from_element(RowRef row, int64_t first) {
  row.start += first * row.stride;
  return row;
}

TW_SIMD_INLINE uint8_t* start_of(RowRef row) {
  return static_cast<uint8_t*>(row.data) + (row.start * size_of(row.dtype));
}

/// Whether `count` elements of the row can be loaded, or stored, as vectors.
TW_SIMD_INLINE bool has_vectors(RowRef row, int count) { return row.stride == 1 && count >= kLanes; }

/// Fills whole vectors, with zeros after `count` elements.
TW_NOINLINE inline void widen_row(RowRef row, int count, float* to) {
  widen(row.data, row.dtype, row.start, row.stride, count, to);
  store(splat(0.0F), to + count);
}

TW_NOINLINE inline void narrow_row(const float* from, int count, RowRef row) {
  narrow(from, count, row.data, row.dtype, row.start, row.stride);
}

/// The row itself if it has vectors, and otherwise its copy in the buffer.
TW_SIMD_INLINE RowRef with_vectors(RowRef row, int count, float* buffer) {
  if (has_vectors(row, count)) return row;
  widen_row(row, count, buffer);
  return floats_at(buffer);
}

/// The lanes of a run's last vector that no vector before it has. It overlaps them, unless the run is shorter than one.
TW_SIMD_INLINE auto last_lanes(int count) {
  const auto rest = static_cast<uint32_t>(count % kLanes);
  return count < kLanes ? lane_numbers() < rest : lane_numbers() >= kLanes - rest;
}

/// Gives `add` the number of one of a bundle's sums, and a vector of elements less `origin`. Spare lanes are zeros.
/// The row must come from `with_vectors`.
template <class Add>
TW_SIMD_INLINE void for_each_vector(RowRef row, int count, Floats origin, const Add& add) {
  const uint8_t* const from = start_of(row);
  visit_float_type(row.dtype, [&]<DType Type>(TypeTag<Type>) TW_TARGET_LAMBDA {
    constexpr int64_t kSize = size_of(Type);
    int i = 0;
    for (; i + kBundleLanes <= count; i += kBundleLanes) {
      TW_EACH_V add(v, load_as<Type>(from + ((i + (v * kLanes)) * kSize)) - origin);
    }
    TW_EACH_V {
      if (i + ((v + 1) * kLanes) <= count) add(v, load_as<Type>(from + ((i + (v * kLanes)) * kSize)) - origin);
    }
    if (count % kLanes == 0) return;
    const Floats last = load_as<Type>(from + (greater(0, count - kLanes) * kSize)) - origin;
    add(kBundle - 1, last_lanes(count) ? last : splat(0.0F));
  });
}

TW_SIMD_INLINE float total_of(const Bundle& sums) {
  static_assert(kBundle == 4);
  return sum_in_every_lane((sums[0] + sums[1]) + (sums[2] + sums[3]))[0];
}

/// The last vector overlaps the one before. It is read first, because the two runs may be the same memory.
template <DType From, DType To, class Map>
TW_SIMD_INLINE void map_vectors(const uint8_t* from, uint8_t* to, int64_t count, const Map& map) {
  const auto result_at = [&](int64_t i) TW_TARGET_LAMBDA { return map(i, load_as<From>(from + (i * size_of(From)))); };
  const int64_t last = greater<int64_t>(0, count - kLanes);
  const Floats last_result = result_at(last);
  int64_t i = 0;
  for (; i + kLanes < last; i += 2 * kLanes) {
    if constexpr (To == DType::bf16) {
      store_two_as_bf16(result_at(i), result_at(i + kLanes), to + (i * size_of(To)));
    } else {
      store_as<To>(result_at(i), to + (i * size_of(To)));
      store_as<To>(result_at(i + kLanes), to + ((i + kLanes) * size_of(To)));
    }
  }
  if (i < last) store_as<To>(result_at(i), to + (i * size_of(To)));
  store_as<To>(last_result, to + (last * size_of(To)));
}

/// Writes activation(map(i, elements from i on)) to `out`, which may be `in`. `in` must come from `with_vectors`.
template <class Map>
TW_SIMD_INLINE void map_row(RowRef in, RowRef out, int count, Activation activation, float* buffer, const Map& map) {
  const bool is_direct = activation == Activation::none && out.dtype == in.dtype && has_vectors(out, count);
  visit_float_type(in.dtype, [&]<DType Type>(TypeTag<Type>) TW_TARGET_LAMBDA {
    if (is_direct) return map_vectors<Type, Type>(start_of(in), start_of(out), count, map);
    map_vectors<Type, DType::f32>(start_of(in), reinterpret_cast<uint8_t*>(buffer), count, map);
  });
  if (is_direct) return;
  activate(activation, buffer, count);
  if (out.data != buffer) narrow_row(buffer, count, out);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
