// group_norm's two passes over x, as jobs in which each thread takes a run.
#pragma once

#include "kernels/group_norm/runs.hpp"

namespace tilewright::moments {

/// Each `lanes()` runs take turns over `lanes() * steps` vectors, so that neighbouring threads read neighbouring
/// memory.
struct Walk {
  int64_t vectors;  ///< A channel lies in this many.
  int64_t runs;     ///< They make this many runs, none of which is empty.
  int64_t columns;  ///< A pixel lies in this many vectors.
  int32_t lane_bits, steps;
  int32_t vector_pixels, vector_channels;
  bool channels_last;

  [[nodiscard]] TW_FN int32_t lanes() const { return 1 << lane_bits; }
  [[nodiscard]] TW_FN int32_t pixel_step() const { return vector_pixels << lane_bits; }

  [[nodiscard]] TW_FN Run run_of(int64_t thread_index) const {
    const int64_t image = thread_index / (runs * columns);
    const int64_t within = thread_index - (image * runs * columns);
    const int64_t slow = within / (channels_last ? columns : runs);
    const int64_t fast = within - (slow * (channels_last ? columns : runs));
    const int64_t index = channels_last ? slow : fast;
    const int64_t lane = index & (lanes() - 1);
    const int64_t first = ((index - lane) * steps) + lane;
    const int64_t length = lesser<int64_t>(((vectors - first - 1) >> lane_bits) + 1, steps);
    return {image, first * vector_pixels, (channels_last ? fast : slow) * vector_channels, index,
            static_cast<int32_t>(length)};
  }
};

/// The parts are (image, C / part_channels, run), so those of a group lie together.
template <class Vector>
struct SumRuns {
  TW_STATIC int kInFlight = 8;
  TW_STATIC int kMostRegisters = 128;  ///< With fewer, the compiler makes each load wait for an earlier one's use.

  GroupNormProblem problem;
  Walk walk;
  TW_GLOBAL Moments* parts;
  int32_t part_channels;  ///< This divides both a group's channels and a vector's.

  [[nodiscard]] TW_FN int64_t count() const { return problem.batch * walk.runs * walk.columns; }

  TW_FN void operator()(int64_t index) const {
    const Run run = walk.run_of(index);
    const Array<ShiftedSums, Vector::kCount> sums = sum_run<Vector, kInFlight>(problem.x, run, walk.pixel_step());
    const int64_t place = (((run.image * problem.channels) + run.channel) / part_channels * walk.runs) + run.index;
    store_parts(sums, walk.channels_last ? part_channels : Vector::kCount, parts + place, walk.runs);
  }
};

template <class Vector>
struct NormalizeRuns {
  TW_STATIC int kCount = Vector::kCount, kInFlight = 4;
  using Values = Array<float, kCount>;

  GroupNormProblem problem;
  Walk walk;
  ChannelTerms terms;

  [[nodiscard]] TW_FN int64_t count() const { return problem.batch * walk.runs * walk.columns; }

  [[nodiscard]] TW_FN Values terms_of(Run run, int term) const {
    const TW_GLOBAL float* const first = terms.at(run.image, term, run.channel);
    if (walk.channels_last) return Vector::load_terms(first);
    Values repeated;
    TW_UNROLL
    for (int j = 0; j < kCount; ++j) repeated[j] = *first;
    return repeated;
  }

  /// The runs come in reverse, because the first pass has left the end of x in the cache.
  TW_FN void operator()(int64_t index) const {
    const Run run = walk.run_of(count() - 1 - index);
    const RunTerms<kCount> own{terms_of(run, ChannelTerms::kMean), terms_of(run, ChannelTerms::kScale),
                               terms_of(run, ChannelTerms::kBias)};
    normalize_run<Vector, kInFlight>(problem, run, walk.pixel_step(), own);
  }
};

}  // namespace tilewright::moments
