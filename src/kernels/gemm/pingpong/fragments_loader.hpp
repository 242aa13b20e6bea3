// The `pingpong` body's loader of weights in NVIDIA's `fragments` layout. A stage is one block deep, and a thread
// decodes one run of eight k in each of its rows. Its loads are the same instructions for every format, since a branch
// between them would make each wait for the one before.
#pragma once

#include "kernels/formats/pair_decoders.hpp"
#include "kernels/gemm/pingpong/loaders.hpp"

namespace tilewright::pingpong {

template <class Gpu, class Op, class Tile>
class FragmentsLoader {
 public:
  static constexpr int kCopies = 0;

  TW_DEVICE FragmentsLoader(const GemmParams& params, const Block& block, ChunkCoord cell)
      : k_(static_cast<int>(block.k_begin)), run_(cell.chunk) {
    const PackedRef weight = expert_of(params.packed, block.batch);
    const FormatInfo format = info_of(weight.format);
    const bool has_words = format.scaling == Scaling::affine_groups;
    block_bytes_ = fragments::block_bytes(format);
    scale_pitch_ = has_words ? 4 * fragments::kBlock : block_bytes_;
    scale_shift_ = group_word::span_shift(has_words ? weight.group_span : fragments::kBlock);
    TW_UNROLL
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int column = cell.row + (i % kPasses * Tile::kPassRows);
      const int64_t row = weight_row(params, block.col, Tile::kHalfCols, i / kPasses, column);
      const fragments::Place at = fragments::place_of(weight, format, row, run_ * kRun);
      const int64_t codes = format.bits == 4 ? fragments::word_offset(at) : fragments::byte_offset(at);
      const int64_t scales = format.scaling == Scaling::group_bytes ? fragments::scale_offset(at, format) : codes;
      const int64_t word = group_word_index(weight, WeightLayout::fragments, fragments::stored_row(weight, row), 0);
      rows_[i].codes = weight.codes + (codes & -kChunkBytes);
      rows_[i].scales = has_words ? static_cast<const void*>(weight.group_words + word) : weight.codes + (scales & -4);
      rows_[i].in_pair = at.row_in_pair();
    }
    refill(params, 0);
    refill(params, 1);
  }

  template <bool Bounded>
  TW_DEVICE void start(const GemmParams& params, int half, int address) {
    const Chunks chunks = visit(params.packed.format, [&](auto format) {
      Chunks decoded;
      TW_UNROLL
      for (int pass = 0; pass < kPasses; ++pass) decoded[pass] = decode_run(format, rows_[(half * kPasses) + pass]);
      return decoded;
    });
    TW_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) Gpu::write(address + pass_offset<Tile>(pass), chunks[pass]);
    refill(params, half);
  }

 private:
  static constexpr int kRun = kChunkBytes / size_of(Op::kOperand);
  static constexpr int kPasses = Tile::kHalfCols / Tile::kPassRows;
  static_assert(kRun * Tile::kRowChunks == fragments::kBlock);
  using Chunks = Array<Chunk, kPasses>;

  struct Row {
    const uint8_t* codes;
    const void* scales;  ///< A format without groups loads some of its codes instead, and ignores them.
    int in_pair;
    Chunk held_codes;
    uint32_t held_scales;
  };

  /// Stages past the end of k are never multiplied, so they repeat the last block.
  TW_DEVICE void refill(const GemmParams& params, int half) {
    const auto k = static_cast<uint32_t>(lesser(k_, (static_cast<int>(params.packed.k) - 1) & -fragments::kBlock));
    const int64_t block = int64_t{k / fragments::kBlock} * block_bytes_;
    const int64_t entry = int64_t{(k + (run_ * kRun)) >> scale_shift_} * scale_pitch_;
    TW_UNROLL
    for (int i = half * kPasses; i < (half + 1) * kPasses; ++i) {
      rows_[i].held_codes = load_words<4>(rows_[i].codes + block);
      rows_[i].held_scales = load_words<1>(static_cast<const uint8_t*>(rows_[i].scales) + entry).word[0];
    }
    if (half == 1) k_ += fragments::kBlock;
  }

  /// The values hold their group's scale, and are rounded once.
  template <class Format>
  [[nodiscard]] TW_DEVICE Chunk decode_run(Format /*definition*/, const Row& row) const {
    using Decoder = pairs::Decoder<Format, Op::kOperand>;
    constexpr FormatInfo kInfo = Format::info();
    uint32_t term = 0;
    float scale = Decoder::kPrescale;
    if constexpr (kInfo.scaling == Scaling::affine_groups) {
      term = Decoder::term(row.held_scales);
      scale *= group_word::scale_of(row.held_scales);
    } else if constexpr (kInfo.scaling == Scaling::group_bytes) {
      const uint32_t byte = (row.held_scales >> ((16 * row.in_pair) + (run_ * kRun / kInfo.group_size % 2 * 8))) & 255U;
      if constexpr (kInfo.scale_type == DType::e4m3) {
        term = pairs::repeat_half(Decoder::terms(byte, 0), 0);
      } else {
        scale *= from_e8m0(static_cast<uint8_t>(byte));
      }
    }
    const int reg = kInfo.bits == 8 ? run_ % 2 : (run_ / 4 * 2) + row.in_pair;
    Chunk chunk;
    TW_UNROLL
    for (int i = 0; i < 4; ++i) chunk.word[i] = Decoder::pair(row.held_codes.word[i], reg, term);
    if constexpr (kInfo.scaling == Scaling::rows_or_blocks) return chunk;
    Array<float, kRun> values = decode<Op::kOperand, kRun>(chunk);
    TW_UNROLL
    for (int i = 0; i < kRun; ++i) values[i] *= scale;
    return encode<Op::kOperand>(values);
  }

  Array<Row, 2 * kPasses> rows_{};
  int k_, run_;
  int block_bytes_, scale_pitch_, scale_shift_;
};

}  // namespace tilewright::pingpong
