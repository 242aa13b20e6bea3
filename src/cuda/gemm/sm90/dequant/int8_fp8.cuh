// The dequantizers of the 8-bit formats.
#pragma once

#include "cuda/gemm/sm90/dequant/dequantizer.cuh"

namespace tilewright::cuda::sm90 {

/// `Derived::pair(codes, upper)` decodes the lower or the upper two bytes of a word.
template <class Derived>
class ByteDequantizer {
 public:
  static constexpr float kPrescale = 1.0F;

  TW_DEVICE void load(uint32_t block, int thread) {
    planes_[0] = load_plane(block, thread);
    planes_[1] = load_plane(block + fragments::kPlaneBytes, thread);
  }

  TW_DEVICE void decode(int k_step, const RowTerms& /*terms*/, uint32_t (&fragment)[4]) const {
    TW_UNROLL
    for (int i = 0; i < 4; ++i)
      fragment[i] = Derived::pair(planes_[k_step / 2].word[(k_step % 2 * 2) + (i % 2)], i / 2 == 1);
  }

 private:
  ByteDequantizer() = default;
  friend Derived;

  Chunk planes_[2];
};

template <DType Type>
class Dequantizer<formats::Fp8, Type> : public ByteDequantizer<Dequantizer<formats::Fp8, Type>> {
 public:
  /// sm_90 converts E4M3 to fp16 but not to bf16. For bf16 the code's bits move into the low end of the exponent, and
  /// one exact multiplication rescales them.
  static TW_DEVICE uint32_t pair(uint32_t codes, bool upper) {
    if constexpr (Type == DType::f16) {
      return ptx::cvt_f16x2_e4m3x2(static_cast<uint16_t>(upper ? codes >> 16 : codes));
    } else {
      const uint32_t sign_extended = ptx::prmt(codes, 0, upper ? 0xB3A2 : 0x9180);
      return ptx::mul_x2<Type>((sign_extended << 4) & both_halves(0x87F0), power_of_two_x2<DType::bf16>(120));
    }
  }
};

template <DType Type>
class Dequantizer<formats::Int8, Type> : public ByteDequantizer<Dequantizer<formats::Int8, Type>> {
 public:
  /// The code becomes the low bits of a float whose last place is 1, and a subtraction removes the rest.
  static TW_DEVICE uint32_t pair(uint32_t codes, bool upper) {
    if constexpr (Type == DType::f16) {
      // 0x6400 is 1024, so this is (1024 + 128 + code) - (1024 + 128).
      const uint32_t biased = ptx::prmt(codes ^ 0x80808080U, 0x64, upper ? 0x4342 : 0x4140);
      return ptx::sub_x2<Type>(biased, both_halves(0x6480));
    } else {
      // 0x4300 is 128, so this is (128 + the low seven bits) - (128, or 256 for a negative code).
      const uint32_t both = ptx::prmt(codes, 0x43, upper ? 0x4342 : 0x4140);
      return ptx::sub_x2<Type>(both & both_halves(0xFF7F), both & both_halves(0xFF80));
    }
  }
};

}  // namespace tilewright::cuda::sm90
