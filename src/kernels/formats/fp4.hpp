// The formats "nvfp4" and "mxfp4": E2M1 codes, which differ in their group scales.
#pragma once

#include "kernels/formats/info.hpp"

namespace tilewright::formats {

template <class Scales>
struct Fp4 {
  static TW_FN constexpr FormatInfo info() { return Scales::info(); }

  /// The product is exact in bf16.
  static TW_FN float value(uint32_t code, uint32_t scale) { return from_e2m1(code) * Scales::value(scale); }

  /// Shifting a word left by 3 * reg puts the codes of registers 0 to 2 where bf16 wants their bits. Register 3 takes
  /// the bits that are left over.
  static TW_FN constexpr uint32_t scatter(uint32_t code, int reg) {
    if (reg < 3) return (((code & 8U) << 12) | ((code & 7U) << 6)) >> (3 * reg);
    return ((code & 3U) << 13) | ((code & 12U) << 8);
  }

  /// It works on two words at once, and leaves each one's code in its low bits.
  static TW_FN constexpr uint32_t gather(uint32_t words, int reg) {
    const uint32_t shifted = words << (3 * reg);
    return reg < 3 ? ((shifted >> 12) & 0x00080008U) | ((shifted >> 6) & 0x00070007U)
                   : ((words >> 13) & 0x00030003U) | ((words >> 8) & 0x000C000CU);
  }

  static TW_FN uint32_t choose_scale(float lowest, float highest, float global_scale) {
    return Scales::choose(greater(highest, -lowest) / kLargestE2m1, global_scale);
  }

  static TW_FN uint32_t encode(float weight, uint32_t scale, float global_scale) {
    const float step = Scales::value(scale) * global_scale;
    return step > 0.0F ? to_e2m1(weight / step) : 0;
  }
};

/// An E4M3 scale serves 16 codes, under a global scale.
struct Nvfp4Scales {
  static TW_FN constexpr FormatInfo info() {
    return {4, DType::u8, Scaling::group_bytes, 16, DType::e4m3, 0x80U, kLargestE2m1 * kLargestE4m3};
  }

  static TW_FN float value(uint32_t scale) { return from_finite_e4m3(scale); }

  static TW_FN uint32_t choose(float wanted, float global_scale) {
    return global_scale > 0.0F ? greater<uint32_t>(to_e4m3(wanted / global_scale), 1) : 1;
  }
};

/// A power of two serves 32 codes. It has fp32's range.
struct Mxfp4Scales {
  static TW_FN constexpr FormatInfo info() {
    return {4, DType::u8, Scaling::group_bytes, 32, DType::u8, 0, 0.0F, /*fits_f16=*/false};
  }

  static TW_FN float value(uint32_t scale) { return from_e8m0(static_cast<uint8_t>(scale)); }

  /// This is the least power of two with which nothing saturates.
  static TW_FN uint32_t choose(float wanted, float /*global_scale*/) {
    return ((bit_cast<uint32_t>(wanted) + 0x7FFFFFU) >> 23) & 0xFFU;
  }
};

using Nvfp4 = Fp4<Nvfp4Scales>;
using Mxfp4 = Fp4<Mxfp4Scales>;

}  // namespace tilewright::formats
