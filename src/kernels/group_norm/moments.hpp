// Means and variances that do not cancel. Each sum is of distances from its first terms, so a large mean drops out. No
// sum is long, so an outlier among those terms costs only a few bits.
#pragma once

#include "kernels/common/arithmetic.hpp"
#include "kernels/common/registers.hpp"
#include "kernels/epilogue/params.hpp"
#include "kernels/group_norm/params.hpp"
#include "kernels/rows/elements.hpp"

namespace tilewright::moments {

struct alignas(kChunkBytes) Moments {
  float count;
  float mean, mean_low;  ///< The second is what rounding took from the first.
  float squares;         ///< This is the sum of squared distances from the mean.
};

/// Metal cannot assign a struct between address spaces, so these move its words. On NVIDIA they serve shared memory
/// too.
TW_FN Moments load_moments(const TW_GLOBAL Moments* source) { return bit_cast<Moments>(load_words<4>(source)); }
TW_FN void store_moments(TW_GLOBAL Moments* target, Moments value) {
#if defined(__METAL_VERSION__)
  store_words(target, bit_cast<Chunk>(value));
#else
  *target = value;
#endif
}

struct ShiftedSums {
  float shift, count, sum, squares;

  TW_FN void add(Moments part) {
    const float distance = (part.mean - shift) + part.mean_low;
    count += part.count;
    sum += part.count * distance;
    squares += part.squares + (part.count * distance * distance);
  }

  [[nodiscard]] TW_FN Moments moments() const {
    const float excess = sum * (1 / count);
    const float mean = shift + excess;
    return {count, mean, (shift - mean) + excess, greater(squares - (sum * excess), 0.0F)};
  }
};

/// Merges `count` parts that lie `step` apart, in order. Many loads are in flight at once.
TW_FN Moments merge(const TW_GLOBAL Moments* parts, int64_t step, int count) {
  constexpr int kInFlight = 16;
  ShiftedSums sums{};
  TW_NO_UNROLL
  for (int first = 0; first < count; first += kInFlight) {
    Array<Moments, kInFlight> loaded;
    TW_UNROLL
    for (int i = 0; i < kInFlight; ++i) loaded[i] = load_moments(parts + (lesser(first + i, count - 1) * step));
    if (first == 0) sums.shift = loaded[0].mean;
    TW_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i < count) sums.add(loaded[i]);
    }
  }
  return sums.moments();
}

/// A channel's result is activation((x - mean) * scale + bias). For each image, the workspace has these three rows.
struct ChannelTerms {
  TW_STATIC int kMean = 0, kScale = 1, kBias = 2, kRows = 3;

  TW_GLOBAL float* data;
  int64_t channels;

  [[nodiscard]] TW_FN TW_GLOBAL float* at(int64_t image, int term, int64_t channel) const {
    return data + (((image * kRows) + term) * channels) + channel;
  }
};

/// Each group has `parts` moments, which become `merged`.
struct MergeParts {
  TW_STATIC int kFanIn = 32;
  TW_STATIC int kMostRegisters = 128;  ///< With fewer, the compiler makes each load wait for an earlier one's use.

  const TW_GLOBAL Moments* source;
  TW_GLOBAL Moments* target;
  int64_t groups, parts, merged;

  [[nodiscard]] TW_FN int64_t count() const { return groups * merged; }

  TW_FN void operator()(int64_t index) const {
    const int64_t first = index % merged;
    const auto taken = static_cast<int>(ceil_div(parts - first, merged));
    store_moments(target + index, merge(source + (index / merged * parts) + first, merged, taken));
  }
};

/// Each channel merges its group's last few moments by itself, which saves a launch.
struct FinishChannels {
  TW_STATIC int kMostParts = 64;

  GroupNormProblem problem;
  const TW_GLOBAL Moments* source;
  int32_t parts;
  ChannelTerms terms;

  [[nodiscard]] TW_FN int64_t count() const { return problem.batch * problem.channels; }

  TW_FN void operator()(int64_t index) const {
    const int64_t image = index / problem.channels;
    const int64_t channel = index % problem.channels;
    const float weight = element_or(problem.weight, 0, channel, 1.0F);
    const float bias = element_or(problem.bias, 0, channel, 0.0F);
    const Moments group = merge(source + (index / problem.group_channels * parts), 1, parts);
    const float scale = rows::inverse_rms(group.squares, group.count, problem.eps) * weight;
    *terms.at(image, ChannelTerms::kMean, channel) = group.mean;
    *terms.at(image, ChannelTerms::kScale, channel) = scale;
    *terms.at(image, ChannelTerms::kBias, channel) = bias - (group.mean_low * scale);
  }
};

}  // namespace tilewright::moments
