// One launch of the `stream` body, and each block's share of it.
#pragma once

#include "kernels/common/fast_divmod.hpp"
#include "kernels/experts/params.hpp"
#include "kernels/gemm/params.hpp"

namespace tilewright::stream {

TW_CONSTANT int kFragmentRows = 16;
TW_CONSTANT int kRun = 8;          ///< A lane gives an MMA op this many consecutive k of a row.
TW_CONSTANT int kStep = 4 * kRun;  ///< One call of the op takes a run from each of four quarters of the lanes.

TW_CONSTANT int kTurnTiles = 2;

/// A wave's sums lie in shared memory by token, and the padding spreads tokens over the banks.
TW_FN constexpr int sums_pitch(int fragments) { return (fragments * kFragmentRows) + 4; }

struct Params {
  MatrixRef a, w;
  PackedRef packed;
  EpilogueParams epilogue;
  RowGroups groups;
  PairRows pairs;  ///< Each of these, or each token if slots are summed, has a tile of rows to itself.
  FastDivmod row_tiles, col_tiles;
  int32_t m = 0, n = 0, k = 0;
  int32_t waves = 0;        ///< This is row_waves * k_waves, times the slots if the block sums them.
  int32_t row_waves = 1;    ///< This many teams of waves have weight rows of their own. It is a power of two.
  int32_t k_waves = 1;      ///< A team has this many waves, which take turns along k.
  bool prefetches = false;  ///< A wave asks L2 for its next turn, and for its first while the previous kernel ends.
  bool gated = false;
  bool knows_rows_early = false;  ///< `find_rows` reads nothing that the previous kernel may write.
};

/// The rows of the product that a block takes. It has nothing to do if `count` is not positive.
struct Rows {
  int32_t weight;  ///< This is the batch entry or the expert.
  int32_t first, count;
};

TW_FN Rows find_rows(const TW_THREAD Params& params, int batch, int row_tile, int tile_rows) {
  if (params.pairs.routing.slots > 0) {
    const int32_t expert = params.pairs.routing.expert(row_tile);
    return {expert, row_tile, expert >= 0 ? 1 : 0};
  }
  if (params.groups.offsets == nullptr)
    return {batch, row_tile * tile_rows, lesser(params.m - (row_tile * tile_rows), tile_rows)};
  const GroupTile tile =
      find_group_tile(params.groups, static_cast<uint32_t>(row_tile), static_cast<uint32_t>(tile_rows));
  return {tile.expert, tile.first_row, lesser(tile.end_row - tile.first_row, tile_rows)};
}

/// Where a lane and its wave stand. Weight rows count in stored order, in which gate and up rows alternate as
/// gating.hpp says.
struct LaneCoord {
  int lane;
  int32_t weight;
  int32_t first_row;
};

/// The weight row at a stored position. Padding repeats the last row, as its accumulators are never stored.
TW_FN int64_t weight_row(const TW_THREAD Params& params, int32_t stored) {
  return lesser<int64_t>(fragments::weight_row(stored, params.n, params.gated), params.n - 1);
}

}  // namespace tilewright::stream
