// Division by a number that is known only at launch.
#pragma once

#include "kernels/common/portable.hpp"

namespace tilewright {

/// Divides numbers below 2^31 with one multiplication.
struct FastDivmod {
  uint32_t value = 1, multiplier = 0x80000000U, shift = 31;

  static TW_FN constexpr FastDivmod of(int64_t value) {
    uint32_t shift = 31;
    while ((int64_t{1} << (shift - 31)) < value) ++shift;
    return {static_cast<uint32_t>(value), static_cast<uint32_t>(ceil_div(int64_t{1} << shift, value)), shift};
  }

  /// Leaves the quotient in `number`, and returns the remainder.
  TW_FN int divmod(TW_THREAD int& number) const {
    const auto quotient = static_cast<int>((uint64_t{multiplier} * static_cast<uint32_t>(number)) >> shift);
    const int remainder = number - (quotient * static_cast<int>(value));
    number = quotient;
    return remainder;
  }
};

}  // namespace tilewright
