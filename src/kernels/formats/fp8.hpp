// The format "fp8": E4M3 codes.
#pragma once

#include "kernels/formats/info.hpp"

namespace tilewright::formats {

struct Fp8 {
  static TW_FN constexpr FormatInfo info() { return {8, DType::e4m3}; }

  /// Packing has refused NaN codes.
  static TW_FN float value(uint32_t code, uint32_t /*scale*/) { return from_finite_e4m3(code); }
};

}  // namespace tilewright::formats
