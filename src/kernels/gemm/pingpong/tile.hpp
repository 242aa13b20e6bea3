// The geometry that the `pingpong` body, its loaders and its MMA ops agree on.
//
// Eight waves stand in two rows ("groups") of four. Each operand's tile has two halves, and every wave multiplies a
// part of both, which makes four quadrants. Shared memory is a ring of eight halves: two stages of W0, A0, W1, A1.
#pragma once

#include "kernels/gemm/params.hpp"

namespace tilewright::pingpong {

inline constexpr int kWaves = 8;
inline constexpr int kWavesPerGroup = 4;
inline constexpr int kFragmentLines = 16;
inline constexpr int kHalvesPerStage = 4;
inline constexpr int kRingHalves = 2 * kHalvesPerStage;

/// Halves are numbered in the order in which they are copied and read.
TW_FN constexpr bool is_weight(int item) { return item % 2 == 0; }
TW_FN constexpr int half_of(int item) { return item / 2 % 2; }

struct TileShape {
  int rows, lines;       ///< of A and of the weight
  int line_bytes = 128;  ///< of k in one stage

  [[nodiscard]] TW_FN constexpr int stage_bytes() const { return (rows + lines) * line_bytes; }
  [[nodiscard]] TW_FN constexpr int shared_bytes() const { return 2 * stage_bytes(); }
};

/// A 16-byte chunk of a half.
struct ChunkCoord {
  int line, chunk;
};

/// Where a block's rows and lines start, and its share of k.
struct Block {
  int64_t batch, row, col, k_begin, k_end;
};

/// The weight row behind a column of a half. An absent one repeats the block's first, as its sums are never stored.
TW_FN int64_t weight_row(const GemmParams& params, int64_t first, int half_lines, int half, int column) {
  const bool present = first + column + (params.gated ? 0 : half * half_lines) < params.cols;
  return present ? first + column + (half * second_half_offset(params, half_lines)) : first;
}

template <class Gpu, TileShape Size>
struct Tile {
  static constexpr int kThreads = kWaves * Gpu::kLanes;
  static constexpr int kLineBytes = Size.line_bytes;
  static constexpr int kLineChunks = kLineBytes / kChunkBytes;
  static constexpr int kHalfRows = Size.rows / 2;
  static constexpr int kHalfLines = Size.lines / 2;
  static constexpr int kStageBytes = Size.stage_bytes();

  /// A fragment is 16 lines, and one chunk for each lane. These count a quadrant's fragments.
  static constexpr int kFragmentChunks = Gpu::kLanes / kFragmentLines;
  static constexpr int kKGroups = kLineChunks / kFragmentChunks;
  static constexpr int kAFragments = kHalfRows / 2 / kFragmentLines;
  static constexpr int kWFragments = kHalfLines / kWavesPerGroup / kFragmentLines;

  /// The adjacent output columns that a lane holds of each half.
  static constexpr int kVec = 4 * kWFragments;

  /// The lines that the block's threads copy at once.
  static constexpr int kPassLines = kThreads / kLineChunks;
  static_assert(kHalfRows % kPassLines == 0 && kHalfLines % kPassLines == 0);

  static TW_FN constexpr int slot(int item) {
    return (half_of(item) * kStageBytes / 2) + (is_weight(item) ? 0 : kHalfLines * kLineBytes);
  }

  /// Spreads the same chunk of neighbouring lines over all banks. It is its own inverse.
  static TW_FN constexpr int swizzled(ChunkCoord cell) {
    return cell.chunk ^ (cell.line / (Gpu::kBankRowBytes / kLineBytes) % kLineChunks);
  }

  static TW_FN constexpr int offset(ChunkCoord cell) {
    return (cell.line * kLineBytes) + (swizzled(cell) * kChunkBytes);
  }

  /// Threads fill a half in address order, as AMD's copies must, so the swizzle decides what each one fetches.
  static TW_FN constexpr ChunkCoord copied_by(int thread) {
    const ChunkCoord place{thread / kLineChunks, thread % kLineChunks};
    return {place.line, swizzled(place)};
  }
};

}  // namespace tilewright::pingpong
