// The format "int4": codes 0 to 15, with a float scale and a zero point for each group.
#pragma once

#include "kernels/formats/group_word.hpp"
#include "kernels/formats/info.hpp"

namespace tilewright::formats {

struct Int4 {
  static TW_FN constexpr FormatInfo info() { return {4, DType::u8, Scaling::affine_groups}; }

  static TW_FN float value(uint32_t code, uint32_t word) {
    return group_word::steps(code, word) * group_word::scale_of(word);
  }

  static TW_FN constexpr uint32_t scatter(uint32_t code, int reg) { return code << (4 * reg); }

  /// It works on two words at once, and leaves each one's code in its low bits.
  static TW_FN constexpr uint32_t gather(uint32_t words, int reg) { return (words >> (4 * reg)) & 0x000F000FU; }

  /// The range holds 0. The scale is rounded up to its 16-bit type, so no weight is off by more than half a step.
  static TW_FN uint32_t choose_word(float lowest, float highest, DType scale_type) {
    const float wanted = ((0.5F * highest) - (0.5F * lowest)) / 7.5F;  // Halving keeps the difference finite.
    const bool brain = scale_type == DType::bf16;
    const uint16_t nearest = brain ? to_bf16(wanted) : to_f16(wanted);
    const bool too_small = (brain ? from_bf16(nearest) : from_f16(nearest)) < wanted;
    const auto bits = static_cast<uint16_t>(too_small ? nearest + 1 : nearest);
    const float scale = brain ? from_bf16(bits) : from_f16(bits);
    return group_word::make(scale, encode(-lowest, group_word::make(scale, 0), 1.0F));
  }

  static TW_FN uint32_t encode(float weight, uint32_t word, float /*global_scale*/) {
    const float scale = group_word::scale_of(word);
    const auto zero = static_cast<float>(group_word::zero_of(word));
    const float steps = lesser(greater(scale > 0.0F ? weight / scale : 0.0F, -zero), 15.0F - zero);
    // The sum leaves the nearest integer in the low bits, in two's complement.
    return (bit_cast<uint32_t>(steps + 0x1.8p23F) + group_word::zero_of(word)) & 15U;
  }
};

}  // namespace tilewright::formats
