// The `direct` body's MMA op for M1 to M4, and for full-precision fp32 on M5: 8 x 8 simdgroup matrices.
#pragma once

#include "kernels/gemm/direct/block.hpp"

namespace tilewright::apple {

/// With lane bits l4 to l0, g is (l4 l2 l1) and t is (l3 l0).
TW_FN direct::LaneCoord seat_of(int lane) {
  return {((lane >> 2) & 4) | ((lane >> 1) & 3), ((lane >> 2) & 2) | (lane & 1)};
}

/// Lane (g, t) holds row g and columns 2t and 2t + 1 of a matrix, and there is no transposed form. So for row or column
/// i of step s to mean k = 4i + s, a lane loads 8 k of four rows of A, and 4 k of eight weight rows.
/// Operands are fp32, which these chips multiply as fast as fp16.
template <class SumType>
struct SimdgroupOp {
  using Acc = SumType;
  TW_STATIC DType kOperand = DType::f32;
  TW_STATIC int kSteps = 4;
  TW_STATIC int kDepth = 8 * kSteps;
  using AFragmentLayout = direct::RowFragmentLayout<2 * kSteps, kDepth>;
  using WFragmentLayout = direct::ColumnFragmentLayout<kSteps, kDepth>;
  using Matrix = metal::simdgroup_matrix<float, 8, 8>;

  static TW_FN direct::LaneCoord lane_coord(int lane) { return seat_of(lane); }

  static TW_FN Matrix matrix_of(float first, float second) {
    Matrix matrix;
    matrix.thread_elements()[0] = first;
    matrix.thread_elements()[1] = second;
    return matrix;
  }

  static TW_FN void multiply(thread direct::Accumulators<float>& acc, direct::Fragment<kOperand, AFragmentLayout> a,
                             direct::Fragment<kOperand, WFragmentLayout> w) {
    TW_UNROLL
    for (int step = 0; step < kSteps; ++step) {
      TW_UNROLL
      for (int i = 0; i < AFragmentLayout::kRows; ++i) {
        const Matrix left = matrix_of(as_type<float>(a[i].word[step]), as_type<float>(a[i].word[kSteps + step]));
        TW_UNROLL
        for (int j = 0; j < WFragmentLayout::kRows; j += 2) {
          const Matrix right = matrix_of(as_type<float>(w[j].word[step]), as_type<float>(w[j + 1].word[step]));
          Matrix sum = matrix_of(acc[i][j / 4][j % 4], acc[i][j / 4][(j % 4) + 1]);
          metal::simdgroup_multiply_accumulate(sum, left, right, sum);
          acc[i][j / 4][j % 4] = sum.thread_elements()[0];
          acc[i][j / 4][(j % 4) + 1] = sum.thread_elements()[1];
        }
      }
    }
  }

  /// There is no integer form, but one k tile's int8 products are exact in fp32.
  static TW_FN void multiply(thread direct::Accumulators<int32_t>& acc, direct::Fragment<kOperand, AFragmentLayout> a,
                             direct::Fragment<kOperand, WFragmentLayout> w) {
    direct::Accumulators<float> partial{};
    multiply(partial, a, w);
    TW_UNROLL
    for (int e = 0; e < 32; ++e) acc[e / 8][e / 4 % 2][e % 4] += static_cast<int32_t>(partial[e / 8][e / 4 % 2][e % 4]);
  }
};

}  // namespace tilewright::apple
