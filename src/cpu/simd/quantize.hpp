// quantize_rows, with the arithmetic of kernels/formats/quantize_jobs.hpp on vectors.
#pragma once

#include "cpu/simd/vectors.hpp"
#include "kernels/formats/quantize_jobs.hpp"

HWY_BEFORE_NAMESPACE();
namespace tilewright::cpu::HWY_NAMESPACE {

/// For magnitudes up to 448. Adding a power of two 2^20 times the value's own leaves the rounded mantissa in the low
/// bits.
HWY_INLINE Ints e4m3_codes(Floats values) {
  const Floats magnitude = hn::Abs(values);
  const Ints exponent = hn::Max(hn::ShiftRight<23>(bits_of(magnitude)), hn::Set(kI32, 121));
  const Ints shifter = hn::ShiftLeft<23>(hn::Add(exponent, hn::Set(kI32, 20)));
  const Ints mantissa = hn::Sub(bits_of(hn::Add(magnitude, from_bits(shifter))), shifter);
  const Ints code = hn::Add(mantissa, hn::ShiftLeft<3>(hn::Sub(exponent, hn::Set(kI32, 121))));
  return hn::Or(code, hn::And(hn::ShiftRight<24>(bits_of(values)), hn::Set(kI32, 0x80)));
}

/// Rounds columns [first, end) of a row, and returns their scale.
inline float quantize_group(const QuantizeRowsProblem& problem, int64_t row, int64_t first, int64_t end,
                            Scratch& scratch) {
  constexpr int kPiece = 4096;
  const MatrixRef& x = problem.x;
  float* const values = scratch.packed;
  Ints maxima = hn::Zero(kI32);
  for (int64_t col = first; col < end; col += kPiece) {
    const auto count = static_cast<int>(lesser<int64_t>(kPiece, end - col));
    widen(x.data, x.dtype, offset_of(x, 0, row, col), x.col_stride, count, values);
    store(splat(0.0F), values + count);
    for (int i = 0; i < count; i += kLanes) maxima = hn::Max(maxima, bits_of(hn::Abs(load(values + i))));
  }
  const auto largest = bit_cast<float>(hn::GetLane(hn::MaxOfLanes(kI32, maxima)));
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
      const Floats scaled = hn::Mul(hn::Mul(load(values + i), splat(lift)), factor);
      const Floats clamped = hn::Min(hn::Max(scaled, splat(-limit)), splat(limit));
      const Ints code =
          integers ? hn::And(bits_of(hn::Add(clamped, splat(0x1.8p23F))), hn::Set(kI32, 0xFF)) : e4m3_codes(clamped);
      hn::StoreU(hn::DemoteTo(Narrow<uint8_t>(), code), Narrow<uint8_t>(), codes + i);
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

}  // namespace tilewright::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
