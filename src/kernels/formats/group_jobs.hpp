// Checking, packing and unpacking what `Scaling::affine_groups` adds: group words, and the order of k.
#pragma once

#include "kernels/common/registers.hpp"
#include "kernels/formats/quantize_jobs.hpp"

namespace tilewright {

/// A checkpoint's tensors. `zero_point` and `group_index`, which is (1, K), are absent when their data is null.
struct GroupedSource {
  MatrixRef data, scale, zero_point, group_index;
  int64_t n = 0, k = 0, groups = 0;

  [[nodiscard]] TW_FN int64_t group_of(int64_t col) const {
    if (group_index.data == nullptr) return col / (k / groups);
    const int64_t at = offset_of(group_index, 0, 0, col);
    return group_index.dtype == DType::i32 ? static_cast<const TW_GLOBAL int32_t*>(group_index.data)[at]
                                           : static_cast<const TW_GLOBAL int64_t*>(group_index.data)[at];
  }

  [[nodiscard]] TW_FN uint32_t zero(int64_t row, int64_t group) const {
    return zero_point.data != nullptr ? uint32_t{byte_at(zero_point, row, group)} : group_word::kDefaultZero;
  }
};

/// The parts of a packed weight that no route reads.
struct GroupTables {
  TW_GLOBAL uint8_t* low_bits = nullptr;  ///< For fp32 scales, it is (N, G): the bits that a group word lacks.
  TW_GLOBAL int32_t* order = nullptr;     ///< With activation order, it gives the checkpoint's k for each stored k.
  TW_GLOBAL int32_t* places = nullptr;    ///< This is the inverse of `order`.
  int64_t groups = 0;

  [[nodiscard]] TW_FN int64_t source_k(int64_t stored) const { return order != nullptr ? order[stored] : stored; }
  [[nodiscard]] TW_FN int64_t stored_k(int64_t source) const { return places != nullptr ? places[source] : source; }

  [[nodiscard]] TW_FN float exact_scale(uint32_t word, int64_t row, int64_t group) const {
    const uint32_t low = low_bits != nullptr ? low_bits[(row * groups) + group] : 0U;
    return bit_cast<float>((word & ~group_word::kZeroMask) | low);
  }
};

TW_FN uint32_t nibble_at(MatrixRef data, int64_t row, int64_t k) {
  return (byte_at(data, row, k / 2) >> (k % 2 * 4)) & 15U;
}

struct FindLargeZeroPoint {
  GroupedSource source;
  TW_GLOBAL uint8_t* found;

  [[nodiscard]] TW_FN int64_t count() const { return source.n * source.groups; }

  TW_FN void operator()(int64_t index) const {
    if (source.zero(index / source.groups, index % source.groups) > group_word::kZeroMask) *found = 1;
  }
};

/// Sets `found` unless each group has K / G members. An index that is out of range leaves some group short.
struct FindUnevenGroup {
  GroupedSource source;
  TW_GLOBAL uint8_t* found;

  [[nodiscard]] TW_FN int64_t count() const { return source.groups; }

  TW_FN void operator()(int64_t group) const {
    int64_t members = 0;
    for (int64_t col = 0; col < source.k; ++col) members += source.group_of(col) == group ? 1 : 0;
    if (members != source.k / source.groups) *found = 1;
  }
};

/// Sets `found` if an element overflows fp32. It runs beside the other checks, so it trusts no index.
struct FindGroupOverflow {
  GroupedSource source;
  MatrixRef global_scale;
  TW_GLOBAL uint8_t* found;

  [[nodiscard]] TW_FN int64_t count() const { return source.n * source.groups; }

  TW_FN void operator()(int64_t index) const {
    const int64_t row = index / source.groups;
    const int64_t group = index % source.groups;
    const float scale = load_element(source.scale, row, group);
    const float factor = global_scale.data != nullptr ? load_element(global_scale, row, 0) : 1.0F;
    if (magnitude_bits(15.0F * scale * factor) < kInfinityBits) return;
    for (int64_t col = 0; col < source.k; ++col) {
      const float steps = group_word::steps(nibble_at(source.data, row, col), source.zero(row, group));
      if (source.group_of(col) == group && magnitude_bits(steps * scale * factor) >= kInfinityBits) *found = 1;
    }
  }
};

/// A stable sort of k by group. Each index collects one group's members.
struct SortByGroup {
  GroupedSource source;
  GroupTables tables;

  [[nodiscard]] TW_FN int64_t count() const { return source.groups; }

  TW_FN void operator()(int64_t group) const {
    int64_t stored = group * (source.k / source.groups);
    for (int64_t col = 0; col < source.k; ++col) {
      if (source.group_of(col) != group) continue;
      tables.order[stored] = static_cast<int32_t>(col);
      tables.places[col] = static_cast<int32_t>(stored++);
    }
  }
};

/// Writes one group word, padding included.
struct PackGroupWords {
  GroupedSource source;
  GroupTables tables;
  PackedRef weight;
  TW_GLOBAL uint32_t* words;

  [[nodiscard]] TW_FN int64_t count() const { return group_word_count(weight); }

  TW_FN void operator()(int64_t index) const {
    const int64_t entries = group_word::entries(weight.k, weight.group_span);
    const int64_t stored = index / entries;
    const int64_t row = fragments::weight_row(stored, weight.n, weight.gated);
    const int64_t first = index % entries * weight.group_span;
    uint32_t word = 0;
    if (row < weight.n && first < weight.k) {
      const int64_t size = weight.k / source.groups;
      const float scale = load_element(source.scale, row, first / size);
      word = group_word::make(scale, source.zero(row, first / size));
      if (tables.low_bits != nullptr && first % size == 0) {
        tables.low_bits[(row * source.groups) + (first / size)] =
            static_cast<uint8_t>(bit_cast<uint32_t>(scale) & group_word::kZeroMask);
      }
    }
    words[group_word_index(weight, weight.layout, stored, first)] = word;
  }
};

/// Writes one run of codes of the `rows` layout, after the group words. Padding gets the code that stands for zero.
struct PackGroupedRows {
  MatrixRef data;
  GroupTables tables;
  PackedRef weight;
  TW_GLOBAL uint8_t* target;

  TW_STATIC int kRun = group_word::kShortestSpan;

  [[nodiscard]] TW_FN int64_t count() const { return weight.n * ceil_div(weight.k, kRun); }

  TW_FN void operator()(int64_t index) const {
    const int64_t row = index / ceil_div(weight.k, kRun);
    const int64_t first = index % ceil_div(weight.k, kRun) * kRun;
    const uint32_t zero = group_word::zero_of(group_word_at(weight, WeightLayout::rows, row, first));
    for (int i = 0; i < kRun; i += 2) {
      const bool present = first + i < weight.k;
      const uint32_t low = present ? nibble_at(data, row, tables.source_k(first + i)) : zero;
      const uint32_t high = present ? nibble_at(data, row, tables.source_k(first + i + 1)) : zero;
      target[((index * kRun) + i) / 2] = static_cast<uint8_t>(low | (high << 4));
    }
  }
};

/// The first N * G indices write a scale and a zero point each, and the rest write `group_index`, if it is there.
struct UnpackGroups {
  PackedRef weight;
  GroupTables tables;
  MatrixRef scale, zero_point, group_index;

  [[nodiscard]] TW_FN int64_t count() const {
    return (weight.n * tables.groups) + (tables.places != nullptr ? weight.k : 0);
  }

  TW_FN void operator()(int64_t index) const {
    const int64_t size = weight.k / tables.groups;
    const int64_t col = index - (weight.n * tables.groups);
    if (col >= 0) {
      static_cast<TW_GLOBAL int32_t*>(group_index.data)[offset_of(group_index, 0, 0, col)] =
          static_cast<int32_t>(tables.places[col] / size);
      return;
    }
    const int64_t row = index / tables.groups;
    const int64_t group = index % tables.groups;
    const uint32_t word = group_word_at(weight, weight.layout, row, group * size);
    store_float(scale.data, scale.dtype, offset_of(scale, 0, row, group), tables.exact_scale(word, row, group));
    byte_at(zero_point, row, group) = static_cast<uint8_t>(group_word::zero_of(word));
  }
};

/// Copies 16 bytes of a 16-bit x, with its columns in a packed weight's order, to dense rows that zeros pad.
struct GatherColumns {
  TW_STATIC int kMostAxes = 7;
  TW_STATIC int kRun = 8;

  const TW_GLOBAL uint16_t* x;
  const TW_GLOBAL int32_t* order;
  TW_GLOBAL uint16_t* target;
  Array<int64_t, kMostAxes> extents, strides;  ///< These are x's leading axes, the innermost first.
  int64_t rows, k, col_stride, pitch;
  int axes;

  [[nodiscard]] TW_FN int64_t count() const { return rows * (pitch / kRun); }

  TW_FN void operator()(int64_t index) const {
    int64_t row = index / (pitch / kRun);
    const int64_t first = (index * kRun) - (row * pitch);
    int64_t offset = 0;
    TW_UNROLL
    for (int axis = 0; axis < kMostAxes; ++axis) {
      if (axis >= axes) continue;
      const int64_t outer = axis + 1 < axes ? row / extents[axis] : 0;
      offset += (row - (outer * extents[axis])) * strides[axis];
      row = outer;
    }
    Words<kRun / 2> run{};
    TW_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (first + i < k) set_element<2>(run, i, x[offset + (order[first + i] * col_stride)]);
    }
    store_words(target + (index * kRun), run);
  }
};

}  // namespace tilewright
