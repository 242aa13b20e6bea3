// A group word is a group's scale as fp32 bits, with the low 4 bits replaced by its zero point. One load then gives a
// kernel both. Nothing is lost of a bf16 or fp16 scale, and less than 2^-19 of a normal fp32 one.
#pragma once

#include "kernels/common/numeric.hpp"

namespace tilewright::group_word {

TW_CONSTANT uint32_t kZeroMask = 15U;
TW_CONSTANT uint32_t kDefaultZero = 8U;
TW_CONSTANT int kShortestSpan = 32;  ///< Every group is a multiple of this, unless it is a whole row.
TW_CONSTANT int kLongestSpan = 128;

TW_FN uint32_t make(float scale, uint32_t zero) { return (bit_cast<uint32_t>(scale) & ~kZeroMask) | zero; }
TW_FN float scale_of(uint32_t word) { return bit_cast<float>(word & ~kZeroMask); }
TW_FN constexpr uint32_t zero_of(uint32_t word) { return word & kZeroMask; }

/// code - zero.
TW_FN float steps(uint32_t code, uint32_t word) {
  return static_cast<float>(static_cast<int>(code) - static_cast<int>(zero_of(word)));
}

/// The k that one word covers. A larger group repeats its word.
TW_FN constexpr int span_for(int64_t k, int64_t groups) {
  int span = kLongestSpan;
  while (groups > 1 && k / groups % span != 0) span /= 2;
  return span;
}

/// The spans are 32, 64 and 128, so finding the entry that covers a k needs no division.
TW_FN constexpr int span_shift(int span) { return 5 + (span >> 6); }
TW_FN constexpr int64_t entry_of(int64_t k, int span) { return k >> span_shift(span); }

/// The words of one row, padding included.
TW_FN constexpr int64_t entries(int64_t k, int span) { return entry_of(round_up(k, kLongestSpan), span); }

}  // namespace tilewright::group_word
