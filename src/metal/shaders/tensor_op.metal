// The `direct` body's MMA op for the matrix units of M5, through Metal 4 tensor operations.
#pragma once

#include "metal/shaders/simdgroup_op.metal"

#if __METAL_VERSION__ >= 400
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

namespace tilewright::apple {

template <DType Type>
struct Native {
  using Element = float;
};
template <>
struct Native<DType::bf16> {
  using Element = bfloat;
};
template <>
struct Native<DType::f16> {
  using Element = half;
};
template <>
struct Native<DType::i8> {
  using Element = int8_t;
};

/// Deducing the operands' types drops their address space, which some compilers keep in a decltype and then refuse.
template <class Acc, class Matmul, class Left, class Right>
TW_FN auto destination_for(thread Matmul& matmul, thread Left& /*left*/, thread Right& /*right*/) {
  return matmul.template get_destination_cooperative_tensor<Left, Right, Acc>();
}

/// Element e of lane (g, t) is row g + 8 (e / 4) and column 4t + e % 4 of a 16 x 16 fragment. One operation takes a
/// fragment of A and two of the weight. A lane loads 16 bytes of each row, and each four elements feed one step.
/// fp32 operands keep 10 bits of fraction.
template <DType Operand>
struct TensorOp {
  using Acc = typename AccumulatorOf<Operand>::Type;
  using Element = typename Native<Operand>::Element;
  TW_STATIC DType kOperand = Operand;
  TW_STATIC int kVec = kChunkBytes / size_of(Operand);
  TW_STATIC int kDepth = 4 * kVec;
  using AFragmentLayout = direct::RowFragmentLayout<kVec, kDepth>;
  using WFragmentLayout = AFragmentLayout;

  static TW_FN direct::LaneCoord lane_coord(int lane) { return seat_of(lane); }

  static TW_FN Element element(Chunk vec, int index) {
    return as_type<Element>(element_of<size_of(Operand)>(vec, index));
  }

  static TW_FN void multiply(thread direct::Accumulators<Acc>& acc, direct::Fragment<kOperand, AFragmentLayout> a,
                             direct::Fragment<kOperand, WFragmentLayout> w) {
    constexpr auto kShape = mpp::tensor_ops::matmul2d_descriptor(
        16, 32, 16, /*transpose_left=*/false, /*transpose_right=*/true, /*relaxed_precision=*/true,
        mpp::tensor_ops::matmul2d_descriptor::mode::multiply_accumulate);
    mpp::tensor_ops::matmul2d<kShape, metal::execution_simdgroup> matmul;
    TW_UNROLL
    for (int k = 0; k < kVec; k += 4) {
      TW_UNROLL
      for (int i = 0; i < AFragmentLayout::kRows; i += 2) {
        auto left = matmul.template get_left_input_cooperative_tensor<Element, Element, Acc>();
        auto right = matmul.template get_right_input_cooperative_tensor<Element, Element, Acc>();
        auto sum = destination_for<Acc>(matmul, left, right);
        TW_UNROLL
        for (short e = 0; e < 8; ++e) left[e] = element(a[i + (e / 4)], k + (e % 4));
        TW_UNROLL
        for (short e = 0; e < 16; ++e) {
          right[e] = element(w[e / 4], k + (e % 4));
          sum[e] = acc[i + (e / 4 % 2)][e / 8][e % 4];
        }
        matmul.run(left, right, sum);
        TW_UNROLL
        for (short e = 0; e < 16; ++e) acc[i + (e / 4 % 2)][e / 8][e % 4] = sum[e];
      }
    }
  }
};

}  // namespace tilewright::apple
#endif
