// The MMA op of plain arithmetic. Lanes exchange nothing, so it runs on any GPU, and on a CPU one lane after another.
#pragma once

#include "kernels/gemm/direct/block.hpp"

namespace tilewright::direct {

template <class SumType>
struct FmaOp {
  using Acc = SumType;
  TW_STATIC DType kOperand = DType::f32;
  TW_STATIC int kDepth = 4;
  using AFragmentLayout = RowFragmentLayout<kDepth, kDepth>;
  using WFragmentLayout = ColumnFragmentLayout<kDepth, kDepth>;

  static TW_FN LaneCoord lane_coord(int lane) { return {lane / 4, lane % 4}; }

  static TW_FN void multiply(TW_THREAD Accumulators<Acc>& acc, Fragment<kOperand, AFragmentLayout> a,
                             Fragment<kOperand, WFragmentLayout> w) {
    TW_UNROLL
    for (int i = 0; i < AFragmentLayout::kRows; ++i) {
      TW_UNROLL
      for (int j = 0; j < WFragmentLayout::kRows; ++j)
        acc[i][j / 4][j % 4] = add_products(acc[i][j / 4][j % 4], a[i], w[j]);
    }
  }

  static TW_FN float add_products(float sum, Words<kDepth> a, Words<kDepth> w) {
    TW_UNROLL
    for (int k = 0; k < kDepth; ++k)
      sum = fused_multiply_add(bit_cast<float>(a.word[k]), bit_cast<float>(w.word[k]), sum);
    return sum;
  }

  /// One k tile's int8 products are exact in fp32.
  static TW_FN int32_t add_products(int32_t sum, Words<kDepth> a, Words<kDepth> w) {
    return sum + static_cast<int32_t>(add_products(0.0F, a, w));
  }
};

}  // namespace tilewright::direct
