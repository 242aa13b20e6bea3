// What a problem may ask of a route. Each route lists the features that it takes, and the planner refuses the rest for
// it. So a feature that is added here reaches no route until that route says so.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

namespace tilewright {

#define TW_FOR_EACH_FEATURE(X)                                                \
  X(f32_inputs, "fp32 inputs")                                                \
  X(half_inputs, "bf16 or fp16 inputs")                                       \
  X(byte_inputs, "int8 or E4M3 inputs")                                       \
  X(matrices, "plain matrix products")                                        \
  X(convolution, "convolutions")                                              \
  X(convolution_3d, "3-D convolutions")                                       \
  X(batched_lines, "an output whose pixels are not evenly spaced")            \
  X(upsampling, "an image that is upsampled first")                           \
  X(batch, "batches or groups")                                               \
  X(outer_batch, "a batch with two strides")                                  \
  X(dense_weight, "dense weights")                                            \
  X(packed_weight, "packed weights")                                          \
  X(block_scales, "block scales")                                             \
  X(zero_points, "weights with zero points")                                  \
  X(input_block_scales, "block scales on both operands")                      \
  X(weight_beyond_f16, "fp16 inputs with a format that exceeds fp16's range") \
  X(scales, "row or column scales")                                           \
  X(bias, "a bias")                                                           \
  X(activation, "an activation")                                              \
  X(gating, "gated activations")                                              \
  X(residual, "a residual")                                                   \
  X(output_moments, "writing the moments of its output")                      \
  X(grouped_rows, "rows in groups, with a weight for each")                   \
  X(gathered_rows, "gathered rows")                                           \
  X(pair_rows, "rows that each name their expert")                            \
  X(packed_sequences, "packed sequences")                                     \
  X(packed_updates, "packed sequences in an update")                          \
  X(rollback, "counts of accepted tokens")                                    \
  X(circular_states, "circular states")                                       \
  X(row_groups, "groups within a row")

enum class Feature : uint8_t {
#define TW_ENUMERATOR(name, words) name,
  TW_FOR_EACH_FEATURE(TW_ENUMERATOR)
#undef TW_ENUMERATOR
};

class Features {
 public:
  constexpr Features() = default;
  constexpr Features(std::initializer_list<Feature> features) {
    for (const Feature feature : features) add_if(true, feature);
  }

  /// Only a route that hands its problem on to other routes may take this.
  static constexpr Features all() {
    Features features;
    features.bits_ = ~features.bits_;
    return features;
  }

  constexpr void add_if(bool condition, Feature feature) {
    bits_ |= static_cast<uint32_t>(condition) << static_cast<int>(feature);
  }

  constexpr Features operator|(Features other) const {
    other.bits_ |= bits_;
    return other;
  }

  /// Names the first of these features that `taken` lacks. It is empty if there is none.
  [[nodiscard]] constexpr std::string_view why_not_within(Features taken) const {
#define TW_REASON(name, words) std::string_view("it does not take " words),
    constexpr std::array kReasons = {TW_FOR_EACH_FEATURE(TW_REASON)};
#undef TW_REASON
    static_assert(kReasons.size() <= 32);
    const uint32_t missing = bits_ & ~taken.bits_;
    return missing == 0 ? std::string_view() : kReasons[std::countr_zero(missing)];
  }

 private:
  uint32_t bits_ = 0;
};

// These sets are shorthand for routes' lists. They never grow, or routes would take a new feature unawares.
inline constexpr Features kEveryInputType{Feature::f32_inputs, Feature::half_inputs, Feature::byte_inputs};
inline constexpr Features kUngatedEpilogue{Feature::bias, Feature::activation, Feature::residual};
inline constexpr Features kStockEpilogue = kUngatedEpilogue | Features{Feature::scales, Feature::gating};
inline constexpr Features kDenseProducts{Feature::matrices, Feature::batch, Feature::dense_weight};
inline constexpr Features kDenseConvolutions{Feature::convolution, Feature::batch, Feature::dense_weight};
inline constexpr Features kPackedProducts{Feature::matrices, Feature::packed_weight, Feature::block_scales};

}  // namespace tilewright
