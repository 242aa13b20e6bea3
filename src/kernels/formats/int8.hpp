// The format "int8": signed bytes, with no zero point.
#pragma once

#include "kernels/formats/info.hpp"

namespace tilewright::formats {

struct Int8 {
  static TW_FN constexpr FormatInfo info() { return {8, DType::i8}; }

  static TW_FN float value(uint32_t code, uint32_t /*scale*/) { return static_cast<int8_t>(code); }
};

}  // namespace tilewright::formats
