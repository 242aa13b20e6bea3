// A fitted correction of a cost model's estimate. The model's formulas give the trend, which holds for any problem and
// card. A perceptron with one hidden layer learns what they miss, from their own terms. tuning/correction.py fits it.
#pragma once

#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <span>

namespace tilewright {

/// What a model's formulas say of one configuration.
template <size_t Count>
struct Analysis {
  double nanoseconds = 0;
  std::array<float, Count> features{};
};

/// This is exact at powers of two and linear between them. A search takes hundreds, and the fit sees the same values.
inline float rough_log2(auto value) {
  return (static_cast<float>(std::bit_cast<int32_t>(static_cast<float>(value))) * 0x1p-23F) - 127;
}

inline float flag(bool value) { return value ? 1.0F : 0.0F; }
inline float share(auto part, auto whole) { return static_cast<float>(part) / static_cast<float>(whole); }

template <size_t Features>
struct Correction {
  static constexpr size_t kUnits = 64;
  using Units = std::array<float, kUnits>;

  /// The factor's logarithm stays within these. A search would seek out any great saving that was learnt wrongly, so
  /// the first is small.
  float most_saved, most_added;
  alignas(64) Units biases;
  Units outputs;
  std::array<Units, Features> weights;

  /// The corrected estimate is at least this, so a search can pass over many configurations.
  [[nodiscard]] double least(double nanoseconds) const { return nanoseconds * std::exp(-most_saved); }

  [[nodiscard]] double apply(const Analysis<Features>& analysis) const {
    // Nearly half of the features are zero. Listing the others costs no branch.
    std::array<uint8_t, Features> used{};
    size_t count = 0;
    for (size_t feature = 0; feature < Features; ++feature) {
      used[count] = static_cast<uint8_t>(feature);
      count += std::bit_cast<uint32_t>(analysis.features[feature]) != 0 ? 1 : 0;
    }
    // Half of the units fit a processor's vector registers.
    Lanes terms{};
    for (const size_t first : {size_t{0}, kUnits / 2}) {
      std::array<Lanes, kUnits / 2 / kLanes> hidden{};
      for (size_t i = 0; i < hidden.size(); ++i) hidden[i] = lanes_of(biases, first + (i * kLanes));
      for (const size_t feature : std::span(used).first(count)) {
        for (size_t i = 0; i < hidden.size(); ++i)
          hidden[i] += analysis.features[feature] * lanes_of(weights[feature], first + (i * kLanes));
      }
      for (size_t i = 0; i < hidden.size(); ++i)
        terms += (hidden[i] > 0 ? hidden[i] : Lanes{}) * lanes_of(outputs, first + (i * kLanes));
    }
    const float sum = terms[0] + terms[1] + terms[2] + terms[3];
    const float bound = sum < 0 ? most_saved : most_added;
    return analysis.nanoseconds * std::exp(sum * bound / std::sqrt((bound * bound) + (sum * sum)));
  }

 private:
  /// Left to itself, GCC vectorises the perceptron badly, and planning takes half as long again.
  static constexpr size_t kLanes = 4;
  using Lanes = float __attribute__((vector_size(16)));

  static Lanes lanes_of(const Units& units, size_t first) {
    Lanes lanes;
    std::memcpy(&lanes, &units[first], sizeof(lanes));
    return lanes;
  }
};

}  // namespace tilewright
