// Where the codes and group scales of a packed weight lie in memory.
#pragma once

#include "kernels/common/numeric.hpp"

namespace tilewright {

enum class WeightLayout : unsigned char {
  rows,       ///< the checkpoint's own order: dense (N, K) codes, and dense (N, K / group) scales beside them
  fragments,  ///< NVIDIA: 64 x 64 blocks in tensor-core register order, each followed by its group scales
};

/// Scales that apply to a whole row are not here: they are the epilogue's `col_scale`.
struct PackedRef {
  const TW_GLOBAL uint8_t* codes = nullptr;         ///< aligned to 128 bytes on a GPU, and to 16 on a CPU
  const TW_GLOBAL uint8_t* group_scales = nullptr;  ///< FP4 in the `rows` layout
  const TW_GLOBAL float* block_scales = nullptr;    ///< optional for 8-bit codes: dense, one for each 128 x 128 block
  int64_t n = 0, k = 0;
  WeightFormat format = WeightFormat::fp8;
  WeightLayout layout = WeightLayout::rows;
  bool gated = false;  ///< `fragments` only: gate and up rows alternate in eights, so one thread holds both
};

TW_CONSTANT int kScaleBlock = 128;

TW_FN constexpr bool is_fp4(WeightFormat format) {
  return format == WeightFormat::nvfp4 || format == WeightFormat::mxfp4;
}

/// How many consecutive k share one FP4 scale.
TW_FN constexpr int scale_group(WeightFormat format) { return format == WeightFormat::nvfp4 ? 16 : 32; }

/// The position of weight row `row` when the halves [0, middle) and [middle, 2 * middle) alternate in eights.
TW_FN constexpr int64_t interleaved_row(int64_t row, int64_t middle) {
  const int64_t within = row < middle ? row : row - middle;
  return (within / 8 * 16) + (row < middle ? 0 : 8) + (within % 8);
}

/// Blocks are ordered by row block, then by k block, and padded with zero bytes.
/// Within a block, thread t of 128 holds for each 16-deep slice four registers of two codes: rows r and r + 8 at
/// k = 2 * (t % 4), then the same rows 8 further on, where r = 16 * (t / 32) + t % 32 / 4.
/// An nvfp4 scale's sign is folded into its codes, so kernels read only the scale's magnitude.
namespace fragments {

TW_CONSTANT int kBlock = 64;
TW_CONSTANT int kPlaneBytes = 2048;  ///< 16 bytes for each thread

TW_FN constexpr int block_bytes(WeightFormat format) {
  return is_fp4(format) ? kPlaneBytes + (kBlock * kBlock / scale_group(format)) : 2 * kPlaneBytes;
}

TW_FN constexpr int64_t row_blocks(int64_t n, bool gated) {
  return ceil_div(gated ? 2 * round_up(n / 2, 8) : n, kBlock);
}

TW_FN constexpr int64_t total_bytes(int64_t n, int64_t k, WeightFormat format, bool gated) {
  return row_blocks(n, gated) * ceil_div(k, kBlock) * block_bytes(format);
}

struct Place {
  int64_t block;  ///< byte offset
  int owner;      ///< thread
  int slice;
  int reg;
  int element;  ///< of the register's two
};

TW_FN Place place_of(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  const int64_t stored = weight.gated ? interleaved_row(row, weight.n / 2) : row;
  const auto r = static_cast<int>(stored % kBlock);
  const auto c = static_cast<int>(k % kBlock);
  const int64_t block = (stored / kBlock * ceil_div(weight.k, kBlock)) + (k / kBlock);
  return {block * block_bytes(weight.format), (r / 16 * 32) + (r % 8 * 4) + (c % 8 / 2), c / 16,
          (c % 16 / 8 * 2) + (r % 16 / 8), c % 2};
}

/// The byte of an 8-bit code.
TW_FN int64_t byte_offset(Place at) {
  return at.block + ((at.slice / 2 * kPlaneBytes) + (at.owner * 16) + (at.slice % 2 * 8) + (at.reg * 2) + at.element);
}

/// The 16-bit word that holds an FP4 code, along with those of the other three registers.
TW_FN int64_t word_offset(Place at) { return at.block + ((at.owner * 16) + (at.slice * 4) + (at.element * 2)); }

TW_FN int64_t scale_offset(Place at, WeightFormat format) {
  const int groups = kBlock / scale_group(format);
  const int group = at.slice * groups / 4;
  return at.block + (kPlaneBytes + (at.owner / 4 * groups * 2) + (group / 2 * 4) + (at.reg % 2 * 2) + (group % 2));
}

/// A code's bits within its word. Shifting left by 3 * reg puts registers 0 to 2 where bf16 wants them;
/// register 3 takes the bits left over.
TW_FN constexpr uint32_t scatter_code(uint32_t code, int reg) {
  if (reg < 3) return (((code & 8U) << 12) | ((code & 7U) << 6)) >> (3 * reg);
  return ((code & 3U) << 13) | ((code & 12U) << 8);
}

TW_FN constexpr uint32_t gather_code(uint32_t word, int reg) {
  if (reg < 3) return (((word << (3 * reg)) >> 12) & 8U) | (((word << (3 * reg)) >> 6) & 7U);
  return ((word >> 13) & 3U) | ((word >> 8) & 12U);
}

}  // namespace fragments

/// The checkpoint's scale byte for element (row, k) of an FP4 weight.
TW_FN uint8_t group_scale_at(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  if (weight.layout == WeightLayout::rows) {
    return weight.group_scales[((row * weight.k) + k) / scale_group(weight.format)];
  }
  return weight.codes[fragments::scale_offset(fragments::place_of(weight, row, k), weight.format)];
}

/// The checkpoint's code for element (row, k).
TW_FN uint32_t code_at(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  if (weight.layout == WeightLayout::rows) {
    const int64_t index = (row * weight.k) + k;
    return is_fp4(weight.format) ? (weight.codes[index / 2] >> (index % 2 * 4)) & 15U : weight.codes[index];
  }
  const fragments::Place at = fragments::place_of(weight, row, k);
  if (!is_fp4(weight.format)) return weight.codes[fragments::byte_offset(at)];
  const TW_GLOBAL uint8_t* word = weight.codes + fragments::word_offset(at);
  const uint32_t code = fragments::gather_code(word[0] | (uint32_t{word[1]} << 8), at.reg);
  return weight.format == WeightFormat::nvfp4 ? code ^ ((group_scale_at(weight, row, k) >> 4) & 8U) : code;
}

/// Element (row, k) with its FP4 group scale, which is exact in bf16, but without row or block scales.
TW_FN float value_at(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  const uint32_t code = code_at(weight, row, k);
  switch (weight.format) {
    case WeightFormat::fp8: return from_e4m3(static_cast<uint8_t>(code));
    case WeightFormat::int8: return static_cast<float>(static_cast<int8_t>(code));
    case WeightFormat::nvfp4: return from_e2m1(code) * from_e4m3(group_scale_at(weight, row, k));
    default: return from_e2m1(code) * from_e8m0(group_scale_at(weight, row, k));
  }
}

TW_FN float block_scale_at(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  return weight.block_scales[(row / kScaleBlock * ceil_div(weight.k, kScaleBlock)) + (k / kScaleBlock)];
}

}  // namespace tilewright
