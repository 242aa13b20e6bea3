// The dequantizer of int4. It gives code - zero, and leaves the group's scale to the accumulators.
#pragma once

#include "cuda/gemm/sm90/dequant/dequantizer.cuh"

namespace tilewright::cuda::sm90 {

/// The low eight bits of a bf16 or an fp16 count evenly from zero, through the subnormals. So a masked nibble is
/// already a float, in either half of that byte, and one exact FMA rescales it and subtracts the zero point. Eight
/// weights take one shift, four masks and four FMAs.
template <DType Type>
class Dequantizer<formats::Int4, Type> {
 public:
  /// fp16's largest power of two brings its least subnormal only this near to 1.
  static constexpr float kPrescale = 512.0F;

  static TW_DEVICE uint32_t row_term(uint32_t word) {
    return ptx::mul_x2<Type>(ptx::repeat_half(word & 15U, 0), both_halves(0x8000) | power_of_two_x2<Type>(kExponent));
  }

  TW_DEVICE void load(uint32_t block, int thread) { codes_ = load_plane(block, thread); }

  TW_DEVICE void decode(int k_step, const RowTerms& terms, uint32_t (&fragment)[4]) const {
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2;
      const uint32_t nibbles = (codes_.word[k_step] >> (i / 2 * 8)) & both_halves(15U << (4 * row));
      fragment[i] = ptx::fma_x2<Type>(nibbles, power_of_two_x2<Type>(kExponent - (4 * row)), terms[row]);
    }
  }

 private:
  /// The least subnormal is 2^-133 in bf16, and 2^-24 in fp16.
  static constexpr int kExponent = (Type == DType::bf16 ? 133 : 24) - 9;

  Chunk codes_;
};

}  // namespace tilewright::cuda::sm90
