// Moving a weight between a checkpoint's tensors and its packed form.
#pragma once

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

/// Writes the eight codes that one thread holds of one slice of the `fragments` layout, padding included.
struct PackFragments {
  MatrixRef data, scale;
  TW_GLOBAL uint8_t* target;
  int64_t n, k;
  WeightFormat format;
  bool gated;

  TW_STATIC int kSlices = 4;
  TW_STATIC int kOwners = 128;

  [[nodiscard]] TW_FN int64_t count() const {
    return fragments::row_blocks(n, gated) * ceil_div(k, fragments::kBlock) * kOwners * kSlices;
  }

  /// Undoes interleaved_row. Padding gives n or more.
  [[nodiscard]] TW_FN int64_t weight_row(int64_t stored) const {
    if (!gated) return stored;
    const int64_t within = (stored / 16 * 8) + (stored % 8);
    return within >= n / 2 ? n : within + (stored / 8 % 2 * (n / 2));
  }

  TW_FN void operator()(int64_t index) const {
    const int64_t block = index / kSlices / kOwners;
    const int64_t k_blocks = ceil_div(k, fragments::kBlock);
    fragments::Place at{block * fragments::block_bytes(format), static_cast<int>(index / kSlices % kOwners),
                        static_cast<int>(index % kSlices), 0, 0};
    const int64_t first_row = (block / k_blocks * fragments::kBlock) + ((at.owner / 32 * 16) + (at.owner % 32 / 4));
    const int64_t first_col = (block % k_blocks * fragments::kBlock) + ((at.slice * 16) + (at.owner % 4 * 2));
    for (at.element = 0; at.element < 2; ++at.element) {
      uint32_t word = 0;
      for (at.reg = 0; at.reg < 4; ++at.reg) {
        const int64_t row = weight_row(first_row + (at.reg % 2 * int64_t{8}));
        const int64_t col = first_col + ((at.reg / 2 * 8) + at.element);
        const bool present = row < n && col < k;
        if (!is_fp4(format)) {
          target[fragments::byte_offset(at)] = present ? byte_at(data, row, col) : 0;
          continue;
        }
        const uint8_t group_scale = present ? byte_at(scale, row, col / scale_group(format)) : 0;
        if (col % scale_group(format) == 0) target[fragments::scale_offset(at, format)] = group_scale;
        const uint32_t code = present ? (byte_at(data, row, col / 2) >> (at.element * 4)) & 15U : 0U;
        word |=
            fragments::scatter_code(format == WeightFormat::nvfp4 ? code ^ ((group_scale >> 4) & 8U) : code, at.reg);
      }
      if (is_fp4(format)) {
        target[fragments::word_offset(at)] = static_cast<uint8_t>(word);
        target[fragments::word_offset(at) + 1] = static_cast<uint8_t>(word >> 8);
      }
    }
  }
};

/// One byte of the checkpoint's data, and the FP4 scale of a group that starts there.
struct UnpackBytes {
  PackedRef weight;
  MatrixRef data, scale;

  [[nodiscard]] TW_FN int64_t row_bytes() const { return is_fp4(weight.format) ? weight.k / 2 : weight.k; }
  [[nodiscard]] TW_FN int64_t count() const { return weight.n * row_bytes(); }

  TW_FN void operator()(int64_t index) const {
    const int64_t row = index / row_bytes();
    const int64_t col = index % row_bytes();
    if (!is_fp4(weight.format)) {
      byte_at(data, row, col) = static_cast<uint8_t>(code_at(weight, row, col));
      return;
    }
    const int64_t k = 2 * col;
    byte_at(data, row, col) = static_cast<uint8_t>(code_at(weight, row, k) | (code_at(weight, row, k + 1) << 4));
    const int group = scale_group(weight.format);
    if (k % group == 0) byte_at(scale, row, k / group) = group_scale_at(weight, row, k);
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
    const float block_scale = weight.block_scales != nullptr ? block_scale_at(weight, row, k) : 1.0F;
    store_float(out.data, out.dtype, offset_of(out, 0, row, k),
                value_at(weight, row, k) * block_scale * row_scales[row]);
  }
};

}  // namespace tilewright
