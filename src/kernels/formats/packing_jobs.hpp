// Moving a weight between a checkpoint's tensors and its packed form.
#pragma once

#include "kernels/common/arithmetic.hpp"
#include "kernels/formats/group_jobs.hpp"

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

/// Writes four codes of the `fragments` layout, padding included: one k of the rows r and r + 8, in both halves of a
/// block. Those share a word if they have 4 bits. Any group words are written before it.
struct PackFragments {
  MatrixRef data, scale;
  GroupTables tables;
  PackedRef weight;
  TW_GLOBAL uint8_t* target;

  TW_STATIC int kHalf = fragments::kBlock / 2;

  [[nodiscard]] TW_FN int64_t count() const {
    return fragments::row_blocks(weight.n, weight.gated) * ceil_div(weight.k, fragments::kBlock) * kHalf * kHalf;
  }

  TW_FN void operator()(int64_t index) const { visit(weight.format, *this, index); }

  template <class Format>
  TW_FN void operator()(Format /*definition*/, int64_t index) const {
    constexpr FormatInfo kInfo = Format::info();
    const int64_t block = index / kHalf / kHalf;
    const int64_t k_blocks = ceil_div(weight.k, fragments::kBlock);
    const auto pair = static_cast<int>(index / kHalf % kHalf);
    fragments::Place at{block * fragments::block_bytes(kInfo), 0, 0};
    uint32_t word = 0;
    TW_NO_UNROLL
    for (int reg = 0; reg < 4; ++reg) {
      at.row = (pair / 8 * 16) + (pair % 8) + (reg % 2 * 8);
      at.col = static_cast<int>(index % kHalf) + (reg / 2 * kHalf);
      const int64_t stored = (block / k_blocks * fragments::kBlock) + at.row;
      const int64_t row = fragments::weight_row(stored, weight.n, weight.gated);
      const int64_t col = (block % k_blocks * fragments::kBlock) + at.col;
      const bool present = row < weight.n && col < weight.k;
      if constexpr (kInfo.bits == 8) {
        target[fragments::byte_offset(at)] = present ? byte_at(data, row, col) : 0;
      } else {
        uint32_t code = present ? nibble_at(data, row, tables.source_k(col)) : 0U;
        if constexpr (kInfo.scaling == Scaling::group_bytes) {
          const uint8_t group_scale = present ? byte_at(scale, row, col / kInfo.group_size) : 0;
          if (col % kInfo.group_size == 0) target[fragments::scale_offset(at, kInfo)] = group_scale;
          code = fragments::fold_sign(code, group_scale, kInfo);
        } else if (!present) {
          code = group_word::zero_of(weight.group_words[group_word_index(weight, weight.layout, stored, col)]);
        }
        word |= Format::scatter(code, reg);
      }
    }
    if (kInfo.bits == 4) {
      target[fragments::word_offset(at)] = static_cast<uint8_t>(word);
      target[fragments::word_offset(at) + 1] = static_cast<uint8_t>(word >> 8);
    }
  }
};

/// Writes one of `PackedRef::row_max_scales`.
struct RowMaxScales {
  MatrixRef scale;
  TW_GLOBAL uint8_t* target;
  int64_t n, groups;
  bool gated;

  [[nodiscard]] TW_FN int64_t count() const { return fragments::row_blocks(n, gated) * fragments::kBlock; }

  TW_FN void operator()(int64_t stored) const {
    const int64_t row = fragments::weight_row(stored, n, gated);
    uint8_t largest = 0;
    for (int64_t group = 0; row < n && group < groups; ++group)
      largest = greater<uint8_t>(largest, byte_at(scale, row, group));
    target[stored] = largest;
  }
};

/// Writes one byte of the checkpoint's codes, and the scale byte of a group that starts there.
struct UnpackBytes {
  PackedRef weight;
  GroupTables tables;
  MatrixRef data, scale;

  [[nodiscard]] TW_FN int64_t row_bytes() const { return weight.k * info_of(weight.format).bits / 8; }
  [[nodiscard]] TW_FN int64_t count() const { return weight.n * row_bytes(); }

  TW_FN void operator()(int64_t index) const { visit(weight.format, *this, index / row_bytes(), index % row_bytes()); }

  template <class Format>
  TW_FN void operator()(Format /*definition*/, int64_t row, int64_t col) const {
    constexpr FormatInfo kInfo = Format::info();
    const int64_t k = col * 8 / kInfo.bits;
    const uint32_t high = kInfo.bits == 4 ? code_at<Format>(weight, row, tables.stored_k(k + 1)) << 4 : 0;
    byte_at(data, row, col) = static_cast<uint8_t>(code_at<Format>(weight, row, tables.stored_k(k)) | high);
    if (kInfo.scaling == Scaling::group_bytes && k % kInfo.group_size == 0) {
      byte_at(scale, row, k / kInfo.group_size) =
          static_cast<uint8_t>(group_scale_at<Format>(weight, weight.layout, row, k));
    }
  }
};

struct Dequantize {
  PackedRef weight;
  GroupTables tables;
  const TW_GLOBAL float* row_scales;
  MatrixRef out;

  [[nodiscard]] TW_FN int64_t count() const { return weight.n * weight.k; }

  TW_FN void operator()(int64_t index) const {
    const int64_t row = index / weight.k;
    const int64_t k = index % weight.k;
    const float value = visit(weight.format, *this, row, tables.stored_k(k));
    store_float(out.data, out.dtype, offset_of(out, 0, row, k), value * row_scales[row]);
  }

  template <class Format>
  TW_FN float operator()(Format definition, int64_t row, int64_t k) const {
    if constexpr (Format::info().scaling == Scaling::affine_groups) {
      const uint32_t word = group_word_at(weight, weight.layout, row, k);
      const int64_t group = tables.low_bits != nullptr ? k / (weight.k / tables.groups) : 0;
      return group_word::steps(code_at<Format>(weight, row, k), word) * tables.exact_scale(word, row, group);
    } else {
      return WeightValue{&weight}(definition, row, k);
    }
  }
};

/// Sets `found` if an element of a checkpoint's weight is finite in its parts, but overflows fp32 with its scales.
/// Affine groups have FindGroupOverflow instead.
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
