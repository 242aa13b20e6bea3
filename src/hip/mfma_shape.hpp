// Which 16 x 16 MFMA serves each operand type.
#pragma once

#include "kernels/gemm/pingpong/host/catalogue.hpp"

namespace tilewright::hip {

template <int Architecture, DType Operand>
struct MfmaShape {
  static constexpr DType kOperand = Operand;
  static constexpr bool kCdna3 = Architecture == gpu::amd::kCdna3;
  static constexpr int kCdna4Words = Operand == DType::e4m3 ? 8 : 4;

  /// Of each operand, in each lane.
  static constexpr int kWords = kCdna3 ? 2 : kCdna4Words;
  static constexpr bool kFnuz = kCdna3 && Operand == DType::e4m3;
};

}  // namespace tilewright::hip
