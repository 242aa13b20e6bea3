// Moving a weight between a checkpoint's tensors and its packed form.
#pragma once

#include "kernels/common/arithmetic.hpp"
#include "kernels/formats/quantize_jobs.hpp"

namespace tilewright {

/// Sets `found` if a float, an e4m3 code or (for u8) an E8M0 code is NaN or infinite.
struct FindNonFinite {
  MatrixRef values;
  TW_GLOBAL uint8_t* found;
  int64_t rows, cols;

  [[nodiscard]] TW_FN int64_t count() const { return rows * cols; }

  TW_FN void operator()(int64_t index) const {
    const int64_t row = index / cols;
    const int64_t col = index % cols;
    if (size_of(values.dtype) > 1) {
      if (magnitude_bits(load_element(values, row, col)) >= kInfinityBits) *found = 1;
    } else if ((byte_at(values, row, col) | (values.dtype == DType::e4m3 ? 0x80 : 0)) == 0xFF) {
      *found = 1;
    }
  }
};

/// out[row, col] = first[row, col] * second[row, col], where an absent factor is 1.
struct MultiplyScales {
  MatrixRef first, second, out;
  int64_t rows, cols;

  [[nodiscard]] TW_FN int64_t count() const { return rows * cols; }

  TW_FN void operator()(int64_t index) const {
    const int64_t row = index / cols;
    const int64_t col = index % cols;
    const float value = (first.data != nullptr ? load_element(first, row, col) : 1.0F) *
                        (second.data != nullptr ? load_element(second, row, col) : 1.0F);
    store_float(out.data, out.dtype, offset_of(out, 0, row, col), value);
  }
};

/// Writes the eight codes that one thread holds of one MMA k-step of the `fragments` layout, padding included.
struct PackFragments {
  MatrixRef data, scale;
  TW_GLOBAL uint8_t* target;
  int64_t n, k;
  WeightFormat format;
  bool gated;

  TW_STATIC int kSteps = 4;
  TW_STATIC int kOwners = 128;

  [[nodiscard]] TW_FN int64_t count() const {
    return fragments::row_blocks(n, gated) * ceil_div(k, fragments::kBlock) * kOwners * kSteps;
  }

  /// Padding gives n or more.
  [[nodiscard]] TW_FN int64_t weight_row(int64_t stored) const {
    if (!gated) return stored;
    return gating::column_of(stored) >= n / 2 ? n : gating::deinterleave(stored, n / 2);
  }

  TW_FN void operator()(int64_t index) const { visit(format, *this, index); }

  template <class Format>
  TW_FN void operator()(Format /*definition*/, int64_t index) const {
    constexpr FormatInfo kInfo = Format::info();
    const int64_t block = index / kSteps / kOwners;
    const int64_t k_blocks = ceil_div(k, fragments::kBlock);
    fragments::Place at{block * fragments::block_bytes(kInfo), static_cast<int>(index / kSteps % kOwners),
                        static_cast<int>(index % kSteps), 0, 0};
    const int64_t first_row = (block / k_blocks * fragments::kBlock) + ((at.owner / 32 * 16) + (at.owner % 32 / 4));
    const int64_t first_col = (block % k_blocks * fragments::kBlock) + ((at.k_step * 16) + (at.owner % 4 * 2));
    TW_NO_UNROLL
    for (at.element = 0; at.element < 2; ++at.element) {
      uint32_t word = 0;
      TW_NO_UNROLL
      for (at.reg = 0; at.reg < 4; ++at.reg) {
        const int64_t row = weight_row(first_row + (at.reg % 2 * int64_t{8}));
        const int64_t col = first_col + ((at.reg / 2 * 8) + at.element);
        const bool present = row < n && col < k;
        if constexpr (kInfo.bits == 8) {
          target[fragments::byte_offset(at)] = present ? byte_at(data, row, col) : 0;
        } else {
          uint32_t code = present ? (byte_at(data, row, col / 2) >> (at.element * 4)) & 15U : 0U;
          if constexpr (kInfo.scaling == Scaling::group_bytes) {
            const uint8_t group_scale = present ? byte_at(scale, row, col / kInfo.group_size) : 0;
            if (col % kInfo.group_size == 0) target[fragments::scale_offset(at, kInfo)] = group_scale;
            code = fragments::fold_sign(code, group_scale, kInfo);
          }
          word |= Format::scatter(code, at.reg);
        }
      }
      if (kInfo.bits == 4) {
        target[fragments::word_offset(at)] = static_cast<uint8_t>(word);
        target[fragments::word_offset(at) + 1] = static_cast<uint8_t>(word >> 8);
      }
    }
  }
};

/// Writes one byte of the checkpoint's codes, and the scale byte of a group that starts there.
struct UnpackBytes {
  PackedRef weight;
  MatrixRef data, scale;

  [[nodiscard]] TW_FN int64_t row_bytes() const { return weight.k * info_of(weight.format).bits / 8; }
  [[nodiscard]] TW_FN int64_t count() const { return weight.n * row_bytes(); }

  TW_FN void operator()(int64_t index) const { visit(weight.format, *this, index / row_bytes(), index % row_bytes()); }

  template <class Format>
  TW_FN void operator()(Format /*definition*/, int64_t row, int64_t col) const {
    constexpr FormatInfo kInfo = Format::info();
    const int64_t k = col * 8 / kInfo.bits;
    const uint32_t high = kInfo.bits == 4 ? code_at<Format>(weight, row, k + 1) << 4 : 0;
    byte_at(data, row, col) = static_cast<uint8_t>(code_at<Format>(weight, row, k) | high);
    if (kInfo.scaling == Scaling::group_bytes && k % kInfo.group_size == 0) {
      byte_at(scale, row, k / kInfo.group_size) =
          static_cast<uint8_t>(group_scale_at<Format>(weight, weight.layout, row, k));
    }
  }
};

struct Dequantize {
  PackedRef weight;
  const TW_GLOBAL float* row_scales;
  MatrixRef out;

  [[nodiscard]] TW_FN int64_t count() const { return weight.n * weight.k; }

  TW_FN void operator()(int64_t index) const {
    const int64_t row = index / weight.k;
    const int64_t k = index % weight.k;
    store_float(out.data, out.dtype, offset_of(out, 0, row, k), value_at(weight, row, k) * row_scales[row]);
  }
};

/// Sets `found` if an element of a checkpoint's weight is finite in its parts, but overflows fp32 with its scales.
struct FindOverflow {
  MatrixRef data, scale, global_scale;
  TW_GLOBAL uint8_t* found;
  int64_t n, k;
  WeightFormat format;
  bool block_scaled;

  /// One index takes this many k of a row. It divides every group and block.
  TW_STATIC int kDepth = 16;

  [[nodiscard]] TW_FN int64_t count() const { return n * ceil_div(k, kDepth); }

  TW_FN void operator()(int64_t index) const {
    visit(format, *this, index / ceil_div(k, kDepth), index % ceil_div(k, kDepth) * kDepth);
  }

  template <class Format>
  TW_FN void operator()(Format /*definition*/, int64_t row, int64_t first) const {
    constexpr FormatInfo kInfo = Format::info();
    float factor = global_scale.data != nullptr ? load_element(global_scale, row, 0) : 1.0F;
    float block_scale = 1.0F;
    uint32_t group_scale = 0;
    if constexpr (kInfo.scaling == Scaling::group_bytes) {
      group_scale = byte_at(scale, row, first / kInfo.group_size);
    } else if (block_scaled) {
      block_scale = load_element(scale, row / kScaleBlock, first / kScaleBlock);
    } else {
      factor *= load_element(scale, row, 0);
    }
    // In no format does a value reach 2^10 times that of the code 1, or 2^10 if that is more. Most groups end here.
    if (magnitude_bits(greater(magnitude(Format::value(1, group_scale)), 1.0F) * 0x1p10F * block_scale * factor) <
        kInfinityBits)
      return;
    for (int64_t col = first; col < lesser(first + kDepth, k); ++col) {
      const uint32_t byte = byte_at(data, row, col * kInfo.bits / 8);
      const uint32_t code = kInfo.bits == 4 ? (byte >> (col % 2 * 4)) & 15U : byte;
      if (magnitude_bits(Format::value(code, group_scale) * block_scale * factor) >= kInfinityBits) *found = 1;
    }
  }
};

}  // namespace tilewright
