// The arithmetic of the row operations on single elements, which their jobs and their kernels share.
#pragma once

#include "kernels/epilogue/activations.hpp"
#include "kernels/rows/params.hpp"

namespace tilewright::rows {

/// An absent row holds zeros.
TW_FN float load(RowRef row, int64_t col) {
  return row.data == nullptr ? 0.0F : load_float(row.data, row.dtype, row.start + (col * row.stride));
}

TW_FN void store(RowRef row, int64_t col, float value) {
  store_float(row.data, row.dtype, row.start + (col * row.stride), value);
}

TW_FN void store_id(RowRef row, int64_t col, int64_t id) {
  static_cast<TW_GLOBAL int64_t*>(row.data)[row.start + (col * row.stride)] = id;
}

TW_FN float inverse_rms(float squares, float cols, float eps) {
  const float mean = (squares / cols) + eps;
#if defined(__CUDA_ARCH__)
  return rsqrtf(mean);
#elif defined(__METAL_VERSION__)
  return metal::rsqrt(mean);
#else
  return 1.0F / __builtin_sqrtf(mean);
#endif
}

/// Sums the squares of x + residual over every `step`-th column. Short runs are summed apart, to lose fewer bits.
TW_FN float sum_of_squares(RowRef x, RowRef residual, int64_t first, int64_t step, int64_t cols) {
  constexpr int kRun = 128;
  float total = 0;
  for (int64_t col = first; col < cols;) {
    float run = 0;
    for (const int64_t end = lesser(col + (kRun * step), cols); col < end; col += step) {
      const float h = load(x, col) + load(residual, col);
      run = fused_multiply_add(h, h, run);
    }
    total += run;
  }
  return total;
}

/// The rows that rms_norm reads and writes together.
struct NormRows {
  RowRef x, residual, out, sum, weight;
};

TW_FN void normalize(const TW_THREAD NormRows& rows, int64_t col, float factor, float offset, Activation activation) {
  const float h = load(rows.x, col) + load(rows.residual, col);
  float y = h * factor * (offset + load(rows.weight, col));
  visit(activation, ActivateAll<1, false>{&y});
  store(rows.out, col, y);
  if (rows.sum.data != nullptr) store(rows.sum, col, h);
}

/// Keys are ordered as the logits are. Both zeros have one key, and NaN has the largest, which is below 2^32 - 1.
TW_FN uint32_t key_of(float logit) {
  const auto bits = bit_cast<uint32_t>(logit);
  const uint32_t size = bits & 0x7FFFFFFFU;
  if (size > 0x7F800000U) return 0xFFC00000U;
  return bits == size ? 0x80000000U + size : 0x80000000U - size;
}

TW_FN float logit_of(uint32_t key) { return bit_cast<float>(key >= 0x80000000U ? key - 0x80000000U : 0U - key); }

/// A softmax's term, before it is divided by their sum.
TW_FN float softmax_term(float logit, float largest) { return exp2_negated(largest - logit, kLog2E); }

}  // namespace tilewright::rows
