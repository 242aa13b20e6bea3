// The geometry that the `direct` body, its loaders and its MMA ops agree on.
//
// A group of 32 lanes owns 32 rows of A and 32 rows of the weight. An MMA op says which of them each lane
// loads, by two Shares. Any order of k that both operands follow gives the same sum, so a lane always loads
// consecutive k. Whatever the op, lane (g, t) ends with rows g + 8i and columns 16h + 4t + c.
#pragma once

#include "kernels/gemm/params.hpp"

namespace tilewright::direct {

TW_CONSTANT int kLanes = 32;
TW_CONSTANT int kThreads = 128;
TW_CONSTANT int kTile = 64;
TW_CONSTANT int kBlock = 32;
TW_CONSTANT int kHalfCols = kBlock / 2;

struct LaneCoord {
  int g;  ///< The group runs from 0 to 7.
  int t;  ///< The thread within the group runs from 0 to 3.
};

/// Indexed [i][h][c].
template <class Acc>
using Accumulators = Array<Array<Array<Acc, 4>, 2>, 4>;

/// A lane's part of one k tile of an operand.
template <DType Type, class FragmentLayout>
using Fragment = Array<Vec<Type, FragmentLayout::kVec>, FragmentLayout::kRows>;

/// The rows are g + 8i. The k tile is `Depth` deep, and the four t divide it if a vector is shorter.
template <int Vec, int Depth>
struct RowFragmentLayout {
  TW_STATIC int kRows = 4, kVec = Vec;
  static TW_FN int row(LaneCoord coord, int i) { return coord.g + (8 * i); }
  static TW_FN int first_k(LaneCoord coord) { return coord.t * Vec % Depth; }
};

/// These are the eight weight rows behind the lane's own accumulators. The eight g divide the k tile if a vector is
/// shorter.
template <int Vec, int Depth>
struct ColumnFragmentLayout {
  TW_STATIC int kRows = 8, kVec = Vec;
  static TW_FN int row(LaneCoord coord, int i) { return (i / 4 * kHalfCols) + (4 * coord.t) + (i % 4); }
  static TW_FN int first_k(LaneCoord coord) { return coord.g * Vec % Depth; }
};

/// Where a group's rows and columns start.
struct Block {
  int64_t batch, row, col, k;
  int rows = kBlock;  ///< With fewer, an expert's rows or the matrix end inside the block.
};

/// Rows of one operand, counted from the block's first. An absent one is never read.
struct OperandRow {
  int64_t index;
  bool present;
};

TW_FN OperandRow row_at(const TW_THREAD GemmParams& params, Block block, int row) {
  return {row, row < block.rows && block.row + row < params.m};
}

TW_FN OperandRow weight_at(const TW_THREAD GemmParams& params, Block block, int row) {
  const int within = row % kHalfCols;
  return {(row / kHalfCols * second_half_offset(params, kHalfCols)) + within,
          block.col + (params.gated ? within : row) < params.cols};
}

}  // namespace tilewright::direct
