// Where the codes and group scales of a packed weight lie in memory.
#pragma once

#include "kernels/epilogue/gating.hpp"
#include "kernels/formats/list.hpp"

namespace tilewright {

enum class WeightLayout : unsigned char {
  rows,       ///< This is the checkpoint's own order: dense (N, K) codes, and dense (N, K / group) scales beside them.
  fragments,  ///< NVIDIA's blocks of 64 x 64 are in the tensor cores' order, each followed by its scale bytes.
};

/// Scales that apply to a whole row are not here: they are the epilogue's `col_scale`.
struct PackedRef {
  const TW_GLOBAL uint8_t* codes = nullptr;         ///< They are aligned to 128 bytes on a GPU, and to 16 on a CPU.
  const TW_GLOBAL uint8_t* group_scales = nullptr;  ///< Only the `rows` layout keeps scale bytes apart.
  const TW_GLOBAL float* block_scales = nullptr;    ///< If present, they are dense, with one for each 128 x 128 block.
  int64_t n = 0, k = 0;
  WeightFormat format = WeightFormat::fp8;
  WeightLayout layout = WeightLayout::rows;
  bool gated = false;             ///< The rows are interleaved as gating.hpp says. Only `fragments` does so.
  DType scale_type = DType::f32;  ///< The scales in the group words came in this type.
  int32_t group_span = 0;         ///< One group word covers this many k: 32, 64 or 128.
  /// For affine groups, it is [row][entry] in `rows`, and [row block][entry][64] in `fragments`. Padding is zero words,
  /// and a padding code under a real word is its zero point. The table is aligned as the codes are.
  const TW_GLOBAL uint32_t* group_words = nullptr;
  /// In `fragments`, a format that exceeds fp16's range has each stored row's largest scale byte. Padding is 0.
  const TW_GLOBAL uint8_t* row_max_scales = nullptr;
  /// In a stack, all of an expert's tables lie this far after those of the one before. It is a multiple of 256.
  int64_t expert_bytes = 0;
};

/// A table that is absent stays so.
template <class T>
TW_FN const TW_GLOBAL T* advanced(const TW_GLOBAL T* table, int64_t bytes) {
  return table != nullptr ? table + (static_cast<uint64_t>(bytes) / sizeof(T)) : table;
}

/// One weight of a stack.
TW_FN PackedRef expert_of(PackedRef stack, int64_t expert) {
  const int64_t bytes = expert * stack.expert_bytes;
  stack.codes += bytes;
  stack.group_scales = advanced(stack.group_scales, bytes);
  stack.block_scales = advanced(stack.block_scales, bytes);
  stack.group_words = advanced(stack.group_words, bytes);
  stack.row_max_scales = advanced(stack.row_max_scales, bytes);
  return stack;
}

/// The codes from one row to the next in the `rows` layout. One group may have any even length, so its rows are padded.
TW_FN constexpr int64_t row_pitch(int64_t k, FormatInfo format) {
  return format.scaling == Scaling::affine_groups ? round_up(k, group_word::kShortestSpan) : k;
}

/// Blocks are ordered by row block, then by k block, and padded with zero bytes. A block's codes are lines of four
/// chunks, in wgmma's 64-byte swizzle. Word t of every chunk holds k = 2t and 2t + 1 of each of the chunk's runs of
/// eight k:
///
///   8 bits   A line is one row, and chunk i has the runs 2i and 2i + 1, in the low and the high halves of its words.
///   4 bits   A line is the rows r and r + 8, and chunk i has the runs i and i + 4. A word has four registers: the two
///            rows of the first run, and then those of the second. Each half of the word has one k of every register.
///
/// So ldmatrix turns chunks into wgmma's fragments, a lane that loads a chunk from global memory has whole runs for
/// mma.sync, and a block of E4M3 is an operand of wgmma as it lies.
/// A scale byte's sign is folded into its codes, so kernels read only the scale's magnitude.
namespace fragments {

TW_CONSTANT int kBlock = 64;
TW_CONSTANT int kLineBytes = 64;

TW_FN constexpr int code_bytes(FormatInfo format) { return kBlock * kBlock * format.bits / 8; }

/// This counts the scale bytes of the rows r and r + 8 together.
TW_FN constexpr int scale_bytes_per_pair(FormatInfo format) {
  return format.scaling == Scaling::group_bytes ? 2 * kBlock / format.group_size : 0;
}

TW_FN constexpr int block_bytes(FormatInfo format) {
  return code_bytes(format) + (kBlock / 2 * scale_bytes_per_pair(format));
}

TW_FN constexpr int chunk_offset(int line, int chunk) { return (line * kLineBytes) + ((chunk ^ (line / 2 % 4)) * 16); }

TW_FN constexpr int64_t row_blocks(int64_t n, bool gated) {
  return ceil_div(gated ? gating::padded_rows(n) : n, kBlock);
}

TW_FN constexpr int64_t total_bytes(int64_t n, int64_t k, FormatInfo format, bool gated) {
  return row_blocks(n, gated) * ceil_div(k, kBlock) * block_bytes(format);
}

TW_FN int64_t stored_row(const TW_THREAD PackedRef& weight, int64_t row) {
  return weight.gated ? gating::interleave(row, weight.n / 2) : row;
}

/// The inverse of `stored_row`. Padding gives n or more.
TW_FN int64_t weight_row(int64_t stored, int64_t n, bool gated) {
  if (!gated) return stored;
  return gating::column_of(stored) >= n / 2 ? n : gating::deinterleave(stored, n / 2);
}

/// Where one code lies.
struct Place {
  int64_t block;  ///< The block's offset is in bytes.
  int row, col;   ///< These count within the block.

  /// The rows r and r + 8 are a pair, whose accumulators one thread holds.
  [[nodiscard]] TW_FN int row_pair() const { return (row / 16 * 8) + (row % 8); }
  [[nodiscard]] TW_FN int row_in_pair() const { return row % 16 / 8; }

  /// A 4-bit code belongs to this register of its word.
  [[nodiscard]] TW_FN int reg() const { return (col / 32 * 2) + row_in_pair(); }
};

TW_FN Place place_of(const TW_THREAD PackedRef& weight, FormatInfo format, int64_t row, int64_t k) {
  const int64_t stored = stored_row(weight, row);
  const int64_t block = (stored / kBlock * ceil_div(weight.k, kBlock)) + (k / kBlock);
  return {block * block_bytes(format), static_cast<int>(stored % kBlock), static_cast<int>(k % kBlock)};
}

/// The byte of an 8-bit code.
TW_FN int64_t byte_offset(Place at) {
  return at.block + (chunk_offset(at.row, at.col / 16) + (at.col % 8 / 2 * 4) + (at.col % 16 / 8 * 2) + (at.col % 2));
}

/// The 16-bit word that holds a 4-bit code, along with those of the other three registers.
TW_FN int64_t word_offset(Place at) {
  return at.block + (chunk_offset(at.row_pair(), at.col % 32 / 8) + (at.col % 8 * 2));
}

/// A pair of rows has a word for each two groups: the first row's scales, and then the second's.
TW_FN int64_t scale_offset(Place at, FormatInfo format) {
  const int group = at.col / format.group_size;
  return at.block + (code_bytes(format) + (at.row_pair() * scale_bytes_per_pair(format)) + (group / 2 * 4) +
                     (at.row_in_pair() * 2) + (group % 2));
}

/// Moves a negative scale's sign into a 4-bit code, or back out of it.
TW_FN constexpr uint32_t fold_sign(uint32_t code, uint32_t scale, FormatInfo format) {
  return (scale & format.scale_sign_bit) != 0 ? code ^ 8U : code;
}

}  // namespace fragments

TW_FN int64_t group_word_count(const TW_THREAD PackedRef& weight) {
  const int64_t rows = weight.layout == WeightLayout::rows
                           ? weight.n
                           : fragments::row_blocks(weight.n, weight.gated) * fragments::kBlock;
  return rows * group_word::entries(weight.k, weight.group_span);
}

/// In `fragments`, the words of a thread's rows r and r + 8 lie side by side.
TW_FN int64_t group_word_index(const TW_THREAD PackedRef& weight, WeightLayout layout, int64_t stored_row, int64_t k) {
  const int64_t entries = group_word::entries(weight.k, weight.group_span);
  const int64_t entry = group_word::entry_of(k, weight.group_span);
  if (layout == WeightLayout::rows) return (stored_row * entries) + entry;
  const auto r = static_cast<int>(stored_row % fragments::kBlock);
  return (((stored_row / fragments::kBlock * entries) + entry) * fragments::kBlock) +
         ((r / 16 * 16) + (r % 8 * 2) + (r % 16 / 8));
}

TW_FN uint32_t group_word_at(const TW_THREAD PackedRef& weight, WeightLayout layout, int64_t row, int64_t k) {
  const int64_t stored = layout == WeightLayout::rows ? row : fragments::stored_row(weight, row);
  return weight.group_words[group_word_index(weight, layout, stored, k)];
}

/// The scale of the group of element (row, k), as `Format::value` takes it.
template <class Format>
TW_FN uint32_t group_scale_at(const TW_THREAD PackedRef& weight, WeightLayout layout, int64_t row, int64_t k) {
  constexpr FormatInfo kInfo = Format::info();
  if constexpr (kInfo.scaling == Scaling::rows_or_blocks) {
    return 0;
  } else if constexpr (kInfo.scaling == Scaling::affine_groups) {
    return group_word_at(weight, layout, row, k);
  } else if (layout == WeightLayout::rows) {
    return weight.group_scales[static_cast<uint64_t>((row * weight.k) + k) / kInfo.group_size];
  } else {
    return weight.codes[fragments::scale_offset(fragments::place_of(weight, kInfo, row, k), kInfo)];
  }
}

/// The checkpoint's code for element (row, k), where k counts in stored order.
template <class Format>
TW_FN uint32_t code_at(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  constexpr FormatInfo kInfo = Format::info();
  if (weight.layout == WeightLayout::rows) {
    const int64_t index = (row * row_pitch(weight.k, kInfo)) + k;
    return kInfo.bits == 4 ? (weight.codes[index / 2] >> (index % 2 * 4)) & 15U : weight.codes[index];
  }
  const fragments::Place at = fragments::place_of(weight, kInfo, row, k);
  if constexpr (kInfo.bits == 4) {
    const TW_GLOBAL uint8_t* word = weight.codes + fragments::word_offset(at);
    const uint32_t code = Format::gather(word[0] | (uint32_t{word[1]} << 8), at.reg()) & 15U;
    return fragments::fold_sign(code, group_scale_at<Format>(weight, weight.layout, row, k), kInfo);
  } else {
    return weight.codes[fragments::byte_offset(at)];
  }
}

TW_FN float block_scale_at(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  return weight.block_scales[(row / kScaleBlock * ceil_div(weight.k, kScaleBlock)) + (k / kScaleBlock)];
}

/// A visitor of formats that gives element (row, k) with every scale but its row's.
struct WeightValue {
  const TW_THREAD PackedRef* weight;

  template <class Format>
  TW_FN float operator()(Format /*definition*/, int64_t row, int64_t k) const {
    const uint32_t scale = group_scale_at<Format>(*weight, weight->layout, row, k);
    const float value = Format::value(code_at<Format>(*weight, row, k), scale);
    return weight->block_scales != nullptr ? value * block_scale_at(*weight, row, k) : value;
  }
};

TW_FN float value_at(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  return visit(weight.format, WeightValue{&weight}, row, k);
}

}  // namespace tilewright
