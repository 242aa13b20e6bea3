// The dequantizers of the FP4 formats. A code's bits move into the low end of a 16-bit float's exponent, and the
// multiplication by its group's scale also rescales them.
#pragma once

#include "cuda/gemm/sm90/dequant/dequantizer.cuh"

namespace tilewright::cuda::sm90 {

/// Gives register `reg` of a word that Fp4::scatter laid out, times 2^-126 in bf16 or 2^-14 in fp16. For the last
/// register, one multiplication gathers the scattered bits.
template <DType Type>
TW_DEVICE uint32_t tiny_e2m1_pair(uint32_t word, int reg) {
  const uint32_t moved = reg < 3 ? word << (3 * reg) : ((word >> 10) & both_halves(0x1B)) * (8 + 256 + 16384);
  if constexpr (Type == DType::bf16) return moved & both_halves(0x81C0);
  return (moved & both_halves(0x8000)) | ((moved << 3) & both_halves(0x0E00));
}

template <DType Type>
class Dequantizer<formats::Nvfp4, Type> {
 public:
  /// The largest scale would overflow if it carried the whole factor that the codes lack.
  static constexpr float kPrescale = 128.0F;

  /// Four lanes share their two rows, so each widens the scales of one k-step: the even or the odd bytes of a word.
  TW_DEVICE void load(uint32_t block, int thread) {
    codes_ = load_plane(block, thread);
    const uint32_t bytes = ptx::shared_at<uint32_t>(block + fragments::kPlaneBytes + (thread / 2 * 4));
    const uint32_t moved = __funnelshift_l(bytes, bytes, (Type == DType::f16 ? 7 : 4) - (8 * (thread % 2)));
    if constexpr (Type == DType::f16) {
      scales_ = ptx::mul_x2<Type>(moved & both_halves(0x3F80), both_halves(0x7800));
    } else {
      scales_ = ptx::mul_x2<Type>(moved & both_halves(0x07F0), power_of_two_x2<DType::bf16>(127));
      scales_ = ptx::mul_x2<Type>(scales_, power_of_two_x2<DType::bf16>(112));
    }
  }

  TW_DEVICE void decode(int k_step, const RowTerms& /*terms*/, uint32_t (&fragment)[4]) const {
    const uint32_t scales = __shfl_sync(0xFFFFFFFFU, scales_, k_step, kStepsPerAtom);
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      fragment[i] = ptx::mul_x2<Type>(tiny_e2m1_pair<Type>(codes_.word[k_step], i), ptx::repeat_half(scales, i % 2));
    }
  }

 private:
  Chunk codes_;
  uint32_t scales_;
};

/// fp16 lacks these scales' range, so a row's term is the power of two that brings its largest scale within it.
template <DType Type>
class Dequantizer<formats::Mxfp4, Type> {
 public:
  static constexpr float kPrescale = 1.0F;

  TW_DEVICE void load(uint32_t block, int thread) {
    codes_ = load_plane(block, thread);
    scales_ = ptx::shared_at<uint32_t>(block + fragments::kPlaneBytes + (thread / 4 * 4));
  }

  TW_DEVICE void decode(int k_step, const RowTerms& terms, uint32_t (&fragment)[4]) const {
    // A scale byte is a bf16's exponent, except that 0 means 2^-127, which is a subnormal.
    const uint32_t exponents = (k_step < 2 ? scales_ << 7 : scales_ >> 1) & both_halves(0x7F80);
    uint32_t scales = __vmaxu2(exponents, both_halves(0x0040));
    if constexpr (Type == DType::f16) {
      scales = ptx::cvt_f16x2_f32(from_bf16(scales) * bit_cast<float>(terms[0]),
                                  from_bf16(scales >> 16) * bit_cast<float>(terms[1]));
    }
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t pair = ptx::mul_x2<Type>(tiny_e2m1_pair<Type>(codes_.word[k_step], i),
                                              power_of_two_x2<Type>(Type == DType::bf16 ? 126 : 14));
      fragment[i] = ptx::mul_x2<Type>(pair, ptx::repeat_half(scales, i % 2));
    }
  }

 private:
  Chunk codes_;
  uint32_t scales_;
};

}  // namespace tilewright::cuda::sm90
