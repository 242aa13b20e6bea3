// The MMA op over NVIDIA's mma.sync and ldmatrix. `Mma::run` is the instruction: 16 rows, 8 columns, and 32 bytes of k.
#pragma once

#include "kernels/gemm/pingpong/tile.hpp"

namespace tilewright::pingpong {

template <class Mma>
struct MmaSyncOp {
  static constexpr DType kOperand = Mma::kOperand;
  using Acc = typename AccumulatorOf<kOperand>::Type;
  /// A lane holds this many rows of a 16 x 16 product, and four columns of each.
  static constexpr int kRows = 2;
  static constexpr int kSpan = 1;  ///< One MMA covers this many groups of k.
  static constexpr bool kShortAccumulator = kOperand == DType::e4m3;
  static constexpr bool kFnuz = false;

  /// The chunk of a fragment whose address a lane supplies.
  static TW_FN ChunkCoord a_cell(int lane) { return {lane % 16, lane / 16}; }
  static TW_FN ChunkCoord w_cell(int lane) { return {(lane / 16 * 8) + (lane % 8), lane / 8 % 2}; }

  static TW_FN int row(int lane, int i) { return (lane / 4) + (8 * i); }
  static TW_FN int quarter(int lane) { return lane % 4; }

  /// The accumulators of a fragment's row go to the lanes of quarter `column / 4`, as their element `column % 4`.
  static TW_FN int column(int row) { return (row % 8 / 2 * 4) + (row / 8 * 2) + (row % 2); }

  static TW_DEVICE void multiply(Array<Array<Acc, 4>, kRows>& acc, const Chunk* a, const Chunk* w) {
    TW_UNROLL
    for (int c = 0; c < 4; c += 2) {
      Mma::run(acc[0][c], acc[0][c + 1], acc[1][c], acc[1][c + 1], *a, {{w->word[c], w->word[c + 1]}});
    }
  }
};

}  // namespace tilewright::pingpong
