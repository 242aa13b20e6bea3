// The MMA op over AMD's 16 x 16 MFMA instructions. `Mfma::run(d, p, q)` takes `Mfma::kWords` of each operand a lane.
#pragma once

#include "kernels/gemm/pingpong/tile.hpp"

namespace tilewright::pingpong {

/// Its members mean what MmaSyncOp's do.
template <class Mfma>
struct MfmaOp {
  static constexpr DType kOperand = Mfma::kOperand;
  using Acc = typename AccumulatorOf<kOperand>::Type;
  static constexpr int kRows = 1;
  static constexpr int kSpan = ceil_div(Mfma::kWords, 4);
  static constexpr bool kShortAccumulator = false;
  static constexpr bool kFnuz = Mfma::kFnuz;

  static TW_FN ChunkCoord a_cell(int lane) { return {lane % 16, lane / 16}; }
  static TW_FN ChunkCoord w_cell(int lane) { return a_cell(lane); }
  static TW_FN int row(int lane, int /*i*/) { return lane % 16; }
  static TW_FN int quarter(int lane) { return lane / 16; }
  static TW_FN int column(int row) { return row; }

  /// The weight is the left operand, so that a lane gets adjacent columns. Both operands order k alike.
  static TW_DEVICE void multiply(Array<Array<Acc, 4>, kRows>& acc, const Chunk* a, const Chunk* w) {
    TW_UNROLL
    for (int first = 0; first < 4 * kSpan; first += Mfma::kWords) {
      Words<Mfma::kWords> left;
      Words<Mfma::kWords> right;
      TW_UNROLL
      for (int i = 0; i < Mfma::kWords; ++i) {
        left.word[i] = w[(first + i) / 4].word[(first + i) % 4];
        right.word[i] = a[(first + i) / 4].word[(first + i) % 4];
      }
      Mfma::run(acc[0], left, right);
    }
  }
};

}  // namespace tilewright::pingpong
