// An fp32 number as the exact sum of three bf16 ones: the high, the middle and the low part. TF32 needs only two.
#pragma once

#include "cuda/gemm/split_layout.hpp"
#include "kernels/common/vec.hpp"

namespace tilewright::cuda::split {

/// Each word holds one part of both numbers. An infinity goes into the low part. There it meets only the other
/// operand's high part, and never a smaller one that is zero or has the wrong sign.
template <int Parts = kParts>
TW_DEVICE Array<uint32_t, Parts> parts_of(float first, float second) {
  const auto finite = [](float value) { return isinf(value) ? copysignf(1.0F, value) : value; };
  const auto widened = [](uint32_t pair) { return decode<DType::bf16, 2>({{pair}}); };
  Array<uint32_t, Parts> parts;
  parts[0] = ptx::cvt_satfinite_bf16x2_f32(finite(first), finite(second));
  const Array<float, 2> high = widened(parts[0]);
  Array<float, 2> middle{};
  if constexpr (Parts == 3) {
    parts[1] = ptx::cvt_bf16x2_f32(finite(first) - high[0], finite(second) - high[1]);
    middle = widened(parts[1]);
  }
  parts[Parts - 1] = ptx::cvt_bf16x2_f32(first - high[0] - middle[0], second - high[1] - middle[1]);
  return parts;
}

}  // namespace tilewright::cuda::split
