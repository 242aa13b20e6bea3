// quantize_rows, with the arithmetic of kernels/formats/quantize_jobs.hpp on vectors.
#pragma once

#include "cpu/simd/vectors.hpp"
#include "kernels/formats/quantize_jobs.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// For magnitudes up to 448. Adding a power of two 2^20 times the value's own leaves the rounded mantissa in the low
/// bits.
TW_SIMD_INLINE Words e4m3_codes(Floats values) {
  const Floats magnitude = absolute(values);
  const Words exponent = maximum(bits_of(magnitude) >> 23U, Words{} + 121U);
  const Words shifter = (exponent + 20U) << 23U;
  const Words mantissa = bits_of(magnitude + from_bits(shifter)) - shifter;
  const Words code = mantissa + ((exponent - 121U) << 3U);
  return code | ((bits_of(values) >> 24U) & 0x80U);
}

/// Rounds columns [first, end) of a row, and returns their scale.
inline float quantize_group(const QuantizeRowsProblem& problem, int64_t row, int64_t first, int64_t end,
                            Scratch& scratch) {
  constexpr int kPiece = 4096;
  const MatrixRef& x = problem.x;
  float* const values = scratch.packed;
  Words maxima = Words{};
  for (int64_t col = first; col < end; col += kPiece) {
    const auto count = static_cast<int>(lesser<int64_t>(kPiece, end - col));
    widen(x.data, x.dtype, offset_of(x, 0, row, col), x.col_stride, count, values);
    store(splat(0.0F), values + count);
    for (int i = 0; i < count; i += kLanes) maxima = maximum(maxima, bits_of(absolute(load(values + i))));
  }
  const auto largest = bit_cast<float>(largest_lane(maxima));
  const bool finite = magnitude_bits(largest) < kInfinityBits;
  const bool integers = problem.q.dtype == DType::i8;
  const float limit = integers ? 127.0F : 448.0F;
  const float lift = largest < 0x1p-100F ? 0x1p64F : 1.0F;
  const bool zeros = !finite || largest == 0.0F;
  const Floats factor = splat(zeros ? 0.0F : limit / (largest * lift));

  alignas(64) uint8_t codes[kPiece];
  for (int64_t col = first; col < end; col += kPiece) {
    const auto count = static_cast<int>(lesser<int64_t>(kPiece, end - col));
    if (zeros) {
      fill(values, count, 0.0F);
    } else if (end - first > kPiece) {
      widen(x.data, x.dtype, offset_of(x, 0, row, col), x.col_stride, count, values);
    }
    for (int i = 0; i < count; i += kLanes) {
      const Floats scaled = (load(values + i) * splat(lift)) * factor;
      const Floats clamped = clamp(scaled, -limit, limit);
      const Words code = integers ? bits_of(clamped + splat(0x1.8p23F)) & 0xFFU : e4m3_codes(clamped);
      store_as_bytes(code, codes + i);
    }
    if (problem.q.col_stride == 1) {
      std::memcpy(&byte_at(problem.q, row, col), codes, count);
    } else {
      for (int i = 0; i < count; ++i) byte_at(problem.q, row, col + i) = codes[i];
    }
  }
  return finite ? largest / limit : quiet_nan();
}

inline void quantize_row(const QuantizeRowsProblem& problem, int64_t row, Scratch& scratch) {
  const ColumnGroups groups{problem.cols, problem.group_size};
  for (int64_t group = 0; group < groups.count(); ++group) {
    const int64_t first = group * groups.size;
    problem.scale[(row * problem.scale_stride) + (group * problem.scale_group_stride)] =
        quantize_group(problem, row, first, first + groups.length(group), scratch);
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
