// Rounding floats to 8-bit and 4-bit codes.
#pragma once

#include "kernels/common/operands.hpp"
#include "kernels/formats/layout.hpp"

namespace tilewright {

TW_CONSTANT uint32_t kInfinityBits = 0x7F800000U;

/// Magnitudes order as these integers do, with NaN above infinity.
TW_FN uint32_t magnitude_bits(float value) { return bit_cast<uint32_t>(value) & 0x7FFFFFFFU; }

TW_FN float load_element(MatrixRef matrix, int64_t row, int64_t col) {
  return load_float(matrix.data, matrix.dtype, offset_of(matrix, 0, row, col));
}

TW_FN TW_GLOBAL uint8_t& byte_at(MatrixRef matrix, int64_t row, int64_t col) {
  return static_cast<TW_GLOBAL uint8_t*>(matrix.data)[offset_of(matrix, 0, row, col)];
}

TW_FN float largest_magnitude(MatrixRef x, int64_t row, int64_t first, int64_t count) {
  uint32_t largest = 0;
  for (int64_t col = first; col < first + count; ++col) {
    largest = greater(largest, magnitude_bits(load_element(x, row, col)));
  }
  return bit_cast<float>(largest);
}

/// A row's columns, cut into groups of `size`, of which the last may be short. A size of 0 makes one group of all.
struct ColumnGroups {
  int64_t cols = 0, size = 0;

  [[nodiscard]] TW_FN int64_t count() const { return size > 0 ? ceil_div(cols, size) : 1; }
  [[nodiscard]] TW_FN int64_t of(int64_t col) const { return size > 0 ? col / size : 0; }
  [[nodiscard]] TW_FN int64_t length(int64_t group) const {
    return size > 0 ? lesser(size, cols - (group * size)) : cols;
  }
};

/// out[row, group] = the group's largest magnitude / divisor.
struct RowMaxima {
  MatrixRef x;
  TW_GLOBAL float* out;
  int64_t rows;
  ColumnGroups groups;
  float divisor;

  [[nodiscard]] TW_FN int64_t count() const { return rows * groups.count(); }

  TW_FN void operator()(int64_t index) const {
    const int64_t group = index % groups.count();
    out[index] = largest_magnitude(x, index / groups.count(), group * groups.size, groups.length(group)) / divisor;
  }
};

/// The second half of quantize_rows. A group that is not finite gets zero codes and a NaN scale.
struct QuantizeElements {
  MatrixRef x, q;
  const TW_GLOBAL float* maxima;
  TW_GLOBAL float* scale;
  int64_t scale_stride, scale_group_stride, rows;
  ColumnGroups groups;

  [[nodiscard]] TW_FN int64_t count() const { return rows * greater<int64_t>(groups.cols, 1); }

  TW_FN void operator()(int64_t index) const {
    const int64_t row = index / greater<int64_t>(groups.cols, 1);
    const int64_t col = index % greater<int64_t>(groups.cols, 1);
    const int64_t group = groups.of(col);
    const float limit = q.dtype == DType::i8 ? 127.0F : kLargestE4m3;
    const float largest = maxima[(row * groups.count()) + group];
    const bool finite = magnitude_bits(largest) < kInfinityBits;
    if (col == group * groups.size) {
      scale[(row * scale_stride) + (group * scale_group_stride)] = finite ? largest / limit : quiet_nan();
    }
    if (groups.cols == 0) return;
    const float lift = largest < 0x1p-100F ? 0x1p64F : 1.0F;  // This keeps limit / largest finite.
    const float value = finite && largest > 0.0F ? load_element(x, row, col) * lift * (limit / (largest * lift)) : 0.0F;
    // The clamp also keeps the compiler from fusing the product with the rounding sum.
    constexpr float kRounder = 0x1.8p23F;
    const float clamped = lesser(greater(value, -limit), limit);
    byte_at(q, row, col) =
        q.dtype == DType::i8 ? static_cast<uint8_t>(bit_cast<uint32_t>(clamped + kRounder)) : to_e4m3(clamped);
  }
};

/// Rounds one group of a weight whose format has groups.
struct QuantizeGroups {
  MatrixRef weight, data, scale, zero_point;
  const TW_GLOBAL float* global_scale;  ///< It is null if the format has none.
  int64_t n, k;
  int64_t group_size;
  WeightFormat format;

  [[nodiscard]] TW_FN int64_t count() const { return n * (k / group_size); }

  TW_FN void operator()(int64_t index) const {
    visit(format, *this, index / (k / group_size), index % (k / group_size));
  }

  template <class Format>
  TW_FN void operator()(Format /*definition*/, int64_t row, int64_t group) const {
    constexpr FormatInfo kInfo = Format::info();
    if constexpr (kInfo.scaling != Scaling::rows_or_blocks) {
      static_assert(kInfo.bits == 4, "codes are written in pairs");
      const int64_t first = group * group_size;
      float lowest = 0.0F;
      float highest = 0.0F;
      for (int64_t col = first; col < first + group_size; ++col) {
        lowest = lesser(lowest, load_element(weight, row, col));
        highest = greater(highest, load_element(weight, row, col));
      }
      const float global = global_scale != nullptr ? *global_scale : 1.0F;
      uint32_t chosen = 0;
      if constexpr (kInfo.scaling == Scaling::affine_groups) {
        chosen = Format::choose_word(lowest, highest, scale.dtype);
        store_float(scale.data, scale.dtype, offset_of(scale, 0, row, group), group_word::scale_of(chosen));
        byte_at(zero_point, row, group) = static_cast<uint8_t>(group_word::zero_of(chosen));
      } else {
        chosen = Format::choose_scale(lowest, highest, global);
        byte_at(scale, row, group) = static_cast<uint8_t>(chosen);
      }
      for (int64_t col = first; col < first + group_size; col += 2) {
        const uint32_t low = Format::encode(load_element(weight, row, col), chosen, global);
        const uint32_t high = Format::encode(load_element(weight, row, col + 1), chosen, global);
        byte_at(data, row, col / 2) = static_cast<uint8_t>(low | (high << 4));
      }
    }
  }
};

}  // namespace tilewright
