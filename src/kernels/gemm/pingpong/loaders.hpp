// The `pingpong` body's loaders. `start(params, half, address)` begins to fill the thread's chunks of the next half.
// `kCopies` counts the asynchronous copies that this issues: the body derives its waits from it.
// Without Bounded, every chunk is known to lie within the operand.
#pragma once

#include "kernels/formats/weight_vec.hpp"
#include "kernels/gemm/pingpong/sources.hpp"

namespace tilewright::pingpong {

/// For a piece that is full or empty.
template <int N>
TW_DEVICE Words<N> fetch(GlobalChunk global_chunk) {
  return global_chunk.bytes > 0 ? load_words<N>(global_chunk.address) : Words<N>{};
}

/// For any piece. Only the last stage of a ragged k comes here, so the loop is made small and not fast.
template <int N>
TW_DEVICE Words<N> fetch_cut(GlobalChunk global_chunk) {
  if (global_chunk.bytes == 4 * N) return load_words<N>(global_chunk.address);
  Words<N> words{};
  TW_NO_UNROLL
  for (int byte = global_chunk.bytes - 1; byte >= 0; --byte) {
    TW_UNROLL
    for (int i = N - 1; i > 0; --i) words.word[i] = (words.word[i] << 8) | (words.word[i - 1] >> 24);
    words.word[0] = (words.word[0] << 8) | global_chunk.address[byte];
  }
  return words;
}

/// Four OCP E4M3 codes as the FNUZ codes of half their values. FNUZ has no -0, and uses that code for NaN.
TW_FN constexpr uint32_t to_halved_fnuz(uint32_t codes) {
  const uint32_t magnitudes = codes & 0x7F7F7F7FU;
  const uint32_t nonzero = (magnitudes + 0x7F7F7F7FU) & 0x80808080U;
  const uint32_t nan = (magnitudes + 0x01010101U) & 0x80808080U;
  return (magnitudes & ~(nan - (nan >> 7))) | (codes & nonzero) | nan;
}

template <class Tile>
TW_FN constexpr int pass_offset(int pass) {
  return pass * Tile::kThreads * kChunkBytes;
}

/// From global to shared memory without passing through registers.
template <class Gpu, class Tile, class Source>
class AsyncLoader {
 public:
  static constexpr int kCopies = Source::kPasses;

  TW_DEVICE AsyncLoader(const GemmParams& params, const Block& block, ChunkCoord cell) : source_(params, block, cell) {}

  template <bool Bounded>
  TW_DEVICE void start(const GemmParams& params, int half, int address) {
    if (!Bounded) {
      TW_UNROLL
      for (int pass = 0; pass < kCopies; ++pass)
        Gpu::copy(address + pass_offset<Tile>(pass), source_.global_chunk(params, half, pass).address, kChunkBytes);
    } else if (Gpu::kCopiesPartOfChunk || !source_.cut()) {
      TW_UNROLL
      for (int pass = 0; pass < kCopies; ++pass) {
        const GlobalChunk global_chunk = source_.global_chunk(params, half, pass);
        Gpu::copy(address + pass_offset<Tile>(pass), global_chunk.address, global_chunk.bytes);
      }
    } else {
      // Later waits count on copies that this half does not issue, so nothing older may be left in flight.
      Gpu::template wait_for_copies<0, 0>();
      TW_UNROLL
      for (int pass = 0; pass < kCopies; ++pass) {
        Gpu::write(address + pass_offset<Tile>(pass), fetch_cut<4>(source_.global_chunk(params, half, pass)));
      }
    }
    if (half == 1) source_.advance(params);
  }

 private:
  Source source_;
};

/// Through registers, which hold each half for one stage, converting on the way to the op's operand type.
template <class Gpu, class Op, class Tile, DType Stored, class Source>
class RegisterLoader {
 public:
  static constexpr int kCopies = 0;

  TW_DEVICE RegisterLoader(const GemmParams& params, const Block& block, ChunkCoord cell)
      : source_(params, block, cell) {
    refill(params, 0);
    refill(params, 1);
  }

  template <bool Bounded>
  TW_DEVICE void start(const GemmParams& params, int half, int address) {
    TW_UNROLL
    for (int pass = 0; pass < Source::kPasses; ++pass) {
      Chunk chunk = convert<Stored, Op::kOperand, kVec>(held_[half][pass]);
      if constexpr (Op::kFnuz) {
        for (uint32_t& word : chunk.word) word = to_halved_fnuz(word);
      }
      Gpu::write(address + pass_offset<Tile>(pass), chunk);
    }
    refill<Bounded>(params, half);
  }

 private:
  static constexpr int kVec = kChunkBytes / size_of(Op::kOperand);
  static constexpr int kWords = kVec * size_of(Stored) / 4;

  template <bool Bounded = true>
  TW_DEVICE void refill(const GemmParams& params, int half) {
    if (Bounded && source_.cut()) {
      TW_UNROLL
      for (int pass = 0; pass < Source::kPasses; ++pass)
        held_[half][pass] = fetch_cut<kWords>(source_.global_chunk(params, half, pass));
    } else {
      TW_UNROLL
      for (int pass = 0; pass < Source::kPasses; ++pass) {
        const GlobalChunk global_chunk = source_.global_chunk(params, half, pass);
        held_[half][pass] = Bounded ? fetch<kWords>(global_chunk) : load_words<kWords>(global_chunk.address);
      }
    }
    if (half == 1) source_.advance(params);
  }

  Source source_;
  Array<Array<Vec<Stored, kVec>, Source::kPasses>, 2> held_;
};

/// Packed weights. Their codes wait in registers for one stage, and are decoded once for the whole block.
template <class Gpu, class Op, class Tile, WeightLayout Layout = WeightLayout::rows>
class PackedLoader {
 public:
  static constexpr int kCopies = 0;

  TW_DEVICE PackedLoader(const GemmParams& params, const Block& block, ChunkCoord cell)
      : k_(static_cast<uint32_t>(block.k_begin) + (cell.chunk * kVec)), expert_(static_cast<int32_t>(block.batch)) {
    TW_UNROLL
    for (int i = 0; i < 2 * kPasses; ++i) {
      const int row = cell.row + (i % kPasses * Tile::kPassRows);
      rows_[i] = static_cast<uint32_t>(weight_row(params, block.col, Tile::kHalfCols, i / kPasses, row));
    }
    refill(params, 0);
    refill(params, 1);
  }

  template <bool Bounded>
  TW_DEVICE void start(const GemmParams& params, int half, int address) {
    TW_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int i = (half * kPasses) + pass;
      const auto values = decode_weight_vec<Layout>(params.packed, rows_[i], k_ - kDepth, held_[i]);
      Gpu::write(address + pass_offset<Tile>(pass), encode<Op::kOperand>(values));
    }
    refill(params, half);
  }

 private:
  static constexpr int kVec = kChunkBytes / size_of(Op::kOperand);
  static constexpr int kDepth = kVec * Tile::kRowChunks;
  static constexpr int kPasses = Tile::kHalfCols / Tile::kPassRows;

  TW_DEVICE void refill(const GemmParams& params, int half) {
    TW_UNROLL
    for (int i = half * kPasses; i < (half + 1) * kPasses; ++i) {
      held_[i] = k_ < params.packed.k ? fetch_weight_vec<Layout, kVec>(expert_of(params.packed, expert_), rows_[i], k_)
                                      : WeightVec<kVec>{};
    }
    if (half == 1) k_ += kDepth;
  }

  Array<uint32_t, 2 * kPasses> rows_;
  Array<WeightVec<kVec>, 2 * kPasses> held_;
  uint32_t k_;
  int32_t expert_;
};

}  // namespace tilewright::pingpong
