// A fitted correction of a cost model's estimate. The model's formulas give the trend, which holds for any problem and
// card. A perceptron with one hidden layer learns what they miss, from their own terms. tuning/correction.py fits it.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <numeric>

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
  static constexpr size_t kUnits = 32;
  using Units = std::array<float, kUnits>;

  /// The factor's logarithm stays within these. A search would seek out any great saving that was learnt wrongly, so
  /// the first is small.
  float most_saved, most_added;
  Units biases, outputs;
  std::array<Units, Features> weights;

  /// The corrected estimate is at least this, so a search can pass over many configurations.
  [[nodiscard]] double least(double nanoseconds) const { return nanoseconds * std::exp(-most_saved); }

  [[nodiscard]] double apply(const Analysis<Features>& analysis) const {
    Units hidden = biases;
    for (size_t feature = 0; feature < Features; ++feature) {
      const float value = analysis.features[feature];
      for (size_t unit = 0; unit < kUnits; ++unit) hidden[unit] += value * weights[feature][unit];
    }
    for (size_t unit = 0; unit < kUnits; ++unit) hidden[unit] = std::max(hidden[unit], 0.0F) * outputs[unit];
    const float sum = std::reduce(hidden.begin(), hidden.end());
    const float bound = sum < 0 ? most_saved : most_added;
    return analysis.nanoseconds * std::exp(sum * bound / std::sqrt((bound * bound) + (sum * sum)));
  }
};

}  // namespace tilewright
