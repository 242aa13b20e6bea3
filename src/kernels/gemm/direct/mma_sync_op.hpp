// The MMA op over NVIDIA's mma.sync. `Mma::run` is the instruction: 16 rows, 8 columns, and 32 bytes of k.
#pragma once

#include "kernels/gemm/direct/block.hpp"

namespace tilewright::direct {

template <class Mma>
struct MmaSyncOp {
  static constexpr DType kOperand = Mma::kOperand;
  using Acc = typename AccumulatorOf<kOperand>::Type;
  static constexpr int kVec = kChunkBytes / size_of(kOperand);
  static constexpr int kDepth = 4 * kVec;
  using AFragmentLayout = RowFragmentLayout<kVec, kDepth>;

  /// An instruction leaves a lane two columns. With these rows, four instructions leave it four adjacent ones in each
  /// half of the block, and the rows that it loads are adjacent too.
  struct WFragmentLayout {
    static constexpr int kRows = 4, kVec = AFragmentLayout::kVec;
    static TW_FN int row(LaneCoord coord, int i) { return (coord.g % 2 * kHalfCols) + (coord.g / 2 * 4) + i; }
    static TW_FN int first_k(LaneCoord coord) { return AFragmentLayout::first_k(coord); }
  };

  static TW_FN LaneCoord lane_coord(int lane) { return {lane / 4, lane % 4}; }

  static TW_DEVICE void multiply(Accumulators<Acc>& acc, Fragment<kOperand, AFragmentLayout> a,
                                 Fragment<kOperand, WFragmentLayout> w) {
    TW_UNROLL
    for (int k = 0; k < 4; k += 2) {
      TW_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const Words<4> left{{a[i].word[k], a[i + 1].word[k], a[i].word[k + 1], a[i + 1].word[k + 1]}};
        TW_UNROLL
        for (int j = 0; j < 4; ++j) {
          Mma::run(acc[i][0][j], acc[i][1][j], acc[i + 1][0][j], acc[i + 1][1][j], left,
                   {{w[j].word[k], w[j].word[k + 1]}});
        }
      }
    }
  }
};

}  // namespace tilewright::direct
