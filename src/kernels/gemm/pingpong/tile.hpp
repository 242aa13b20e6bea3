// The geometry that the `pingpong` body, its loaders and its MMA ops agree on.
//
// Eight waves stand in two rows ("groups") of four. Each operand's tile has two halves, and every wave multiplies a
// part of both, which makes four quadrants. Shared memory is a ring of eight halves: two stages of W0, A0, W1, A1.
#pragma once

#include "kernels/gemm/params.hpp"

namespace tilewright::pingpong {

inline constexpr int kWaves = 8;
inline constexpr int kWavesPerGroup = 4;
inline constexpr int kFragmentRows = 16;
inline constexpr int kHalvesPerStage = 4;
inline constexpr int kRingHalves = 2 * kHalvesPerStage;

/// Halves are numbered in the order in which they are copied and read.
TW_FN constexpr bool is_weight(int item) { return item % 2 == 0; }
TW_FN constexpr int half_of(int item) { return item / 2 % 2; }

struct TileShape {
  int rows, cols;       ///< These count the rows of A and of the weight.
  int row_bytes = 128;  ///< A stage holds this many bytes of k.

  [[nodiscard]] TW_FN constexpr int stage_bytes() const { return (rows + cols) * row_bytes; }
  [[nodiscard]] TW_FN constexpr int shared_bytes() const { return 2 * stage_bytes(); }
};

/// A 16-byte chunk of a half.
struct ChunkCoord {
  int row, chunk;
};

/// Where a block's rows and columns start, and its share of k.
struct Block {
  int64_t batch, row, col, k_begin, k_end;
  int rows;  ///< The matrix, or the expert's group, has this many of the tile's rows.
};

/// The weight row behind a column of a half. An absent one repeats the block's first, as its accumulators are never
/// stored.
TW_FN int64_t weight_row(const GemmParams& params, int64_t first, int half_cols, int half, int column) {
  const bool present = first + column + (params.gated ? 0 : half * half_cols) < params.cols;
  return present ? first + column + (half * second_half_offset(params, half_cols)) : first;
}

template <class Gpu, TileShape Size>
struct Tile {
  static constexpr int kThreads = kWaves * Gpu::kLanes;
  static constexpr int kRowBytes = Size.row_bytes;
  static constexpr int kRowChunks = kRowBytes / kChunkBytes;
  static constexpr int kHalfRows = Size.rows / 2;
  static constexpr int kHalfCols = Size.cols / 2;
  static constexpr int kStageBytes = Size.stage_bytes();

  /// A fragment is 16 rows, and one chunk for each lane. These count a quadrant's fragments.
  static constexpr int kFragmentChunks = Gpu::kLanes / kFragmentRows;
  static constexpr int kKGroups = kRowChunks / kFragmentChunks;
  static constexpr int kAFragments = kHalfRows / 2 / kFragmentRows;
  static constexpr int kWFragments = kHalfCols / kWavesPerGroup / kFragmentRows;

  /// The adjacent output columns that a lane holds of each half.
  static constexpr int kVec = 4 * kWFragments;

  /// The rows that the block's threads copy at once.
  static constexpr int kPassRows = kThreads / kRowChunks;
  static_assert(kHalfRows % kPassRows == 0 && kHalfCols % kPassRows == 0);

  static TW_FN constexpr int slot(int item) {
    return (half_of(item) * kStageBytes / 2) + (is_weight(item) ? 0 : kHalfCols * kRowBytes);
  }

  /// Spreads the same chunk of neighbouring rows over all banks. It is its own inverse.
  static TW_FN constexpr int swizzled(ChunkCoord cell) {
    return cell.chunk ^ (cell.row / (Gpu::kBankRowBytes / kRowBytes) % kRowChunks);
  }

  static TW_FN constexpr int offset(ChunkCoord cell) { return (cell.row * kRowBytes) + (swizzled(cell) * kChunkBytes); }

  /// Threads fill a half in address order, as AMD's copies must, so the swizzle decides what each one fetches.
  static TW_FN constexpr ChunkCoord copied_by(int thread) {
    const ChunkCoord place{thread / kRowChunks, thread % kRowChunks};
    return {place.row, swizzled(place)};
  }
};

}  // namespace tilewright::pingpong
