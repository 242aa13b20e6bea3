// The geometry that the `direct` body, its loaders and its MMA ops agree on.
//
// A group of 32 lanes owns 32 rows of A and 32 rows ("lines") of the weight. An MMA op says which of them each lane
// loads, by two Shares. Any order of k that both operands follow gives the same sum, so a lane always loads
// consecutive k. Whatever the op, lane (g, t) ends with rows g + 8i and lines 16h + 4t + c.
#pragma once

#include "kernels/gemm/params.hpp"

namespace tilewright::direct {

TW_CONSTANT int kLanes = 32;
TW_CONSTANT int kThreads = 128;
TW_CONSTANT int kTile = 64;
TW_CONSTANT int kBlock = 32;
TW_CONSTANT int kHalfLines = kBlock / 2;

struct LaneCoord {
  int g;  ///< 0 to 7
  int t;  ///< 0 to 3
};

/// Indexed [i][h][c].
template <class Acc>
using Accumulators = Array<Array<Array<Acc, 4>, 2>, 4>;

/// A lane's part of one strip of an operand.
template <DType Type, class FragmentLayout>
using Fragment = Array<Vec<Type, FragmentLayout::kVec>, FragmentLayout::kLines>;

/// Lines g + 8i. The strip is `Depth` deep, and the four t divide it if a run is shorter.
template <int Vec, int Depth>
struct RowFragmentLayout {
  TW_STATIC int kLines = 4, kVec = Vec;
  static TW_FN int line(LaneCoord coord, int i) { return coord.g + (8 * i); }
  static TW_FN int first_k(LaneCoord coord) { return coord.t * Vec % Depth; }
};

/// The eight lines of the lane's own sums. The eight g divide the strip if a run is shorter.
template <int Vec, int Depth>
struct ColumnFragmentLayout {
  TW_STATIC int kLines = 8, kVec = Vec;
  static TW_FN int line(LaneCoord coord, int i) { return (i / 4 * kHalfLines) + (4 * coord.t) + (i % 4); }
  static TW_FN int first_k(LaneCoord coord) { return coord.g * Vec % Depth; }
};

/// Where a group's rows and lines start.
struct Block {
  int64_t batch, row, col, k;
};

/// Rows of one operand, counted from the block's first. An absent one is never read.
struct OperandRow {
  int64_t index;
  bool present;
};

TW_FN OperandRow row_at(const TW_THREAD GemmParams& params, Block block, int line) {
  return {line, block.row + line < params.m};
}

TW_FN OperandRow weight_at(const TW_THREAD GemmParams& params, Block block, int line) {
  const int within = line % kHalfLines;
  return {(line / kHalfLines * second_half_offset(params, kHalfLines)) + within,
          block.col + (params.gated ? within : line) < params.cols};
}

}  // namespace tilewright::direct
