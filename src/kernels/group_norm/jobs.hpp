// group_norm's two passes over x. A thread takes a run: a few vectors that hold the same channels.
#pragma once

#include "kernels/common/vec.hpp"
#include "kernels/group_norm/moments.hpp"

namespace tilewright::moments {

/// One element, of any type and stride.
struct Element {
  TW_STATIC int kCount = 1;
  using Raw = float;

  static TW_FN Raw load(MatrixRef x, int64_t offset) { return load_float(x.data, x.dtype, offset); }
  static TW_FN Array<float, 1> widen(Raw raw) { return {{raw}}; }
  static TW_FN Array<float, 1> load_terms(const TW_GLOBAL float* terms) { return {{*terms}}; }
  static TW_FN void store(MatrixRef out, int64_t offset, Array<float, 1> values) {
    store_float(out.data, out.dtype, offset, values[0]);
  }
};

/// 16 aligned bytes, which hold channels if those come last, and otherwise pixels.
template <DType Type>
struct ChunkOf {
  TW_STATIC int kCount = kChunkBytes / size_of(Type);
  using Raw = Chunk;

  static TW_FN Raw load(MatrixRef x, int64_t offset) {
    return load_words<4>(static_cast<const TW_GLOBAL Bits<size_of(Type)>*>(x.data) + offset);
  }
  static TW_FN Array<float, kCount> widen(Raw raw) { return decode<Type, kCount>(raw); }
  static TW_FN Array<float, kCount> load_terms(const TW_GLOBAL float* terms) {
    return decode<DType::f32, kCount>(load_words<kCount>(terms));
  }
  static TW_FN void store(MatrixRef out, int64_t offset, Array<float, kCount> values) {
    store_words(static_cast<TW_GLOBAL Bits<size_of(Type)>*>(out.data) + offset, encode<Type>(values));
  }
};

struct Run {
  int64_t image, pixel, channel;  ///< The first vector starts here.
  int64_t index;                  ///< This counts the runs that have these channels.
  int32_t length;
};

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
  TW_STATIC int kCount = Vector::kCount, kInFlight = 8;
  TW_STATIC int kMostRegisters = 128;  ///< With fewer, the compiler makes each load wait for an earlier one's use.

  GroupNormProblem problem;
  Walk walk;
  TW_GLOBAL Moments* parts;
  int32_t part_channels;  ///< This divides both a group's channels and a vector's.

  [[nodiscard]] TW_FN int64_t count() const { return problem.batch * walk.runs * walk.columns; }

  /// The nearer the shift is to the run's mean, the fewer bits its squares lose.
  static TW_FN Array<float, kCount> mean_of(Array<typename Vector::Raw, kInFlight> loaded) {
    Array<float, kCount> means{};
    TW_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const Array<float, kCount> values = Vector::widen(loaded[i]);
      TW_UNROLL
      for (int j = 0; j < kCount; ++j) means[j] = fused_multiply_add(values[j], 1.0F / kInFlight, means[j]);
    }
    return means;
  }

  TW_FN void operator()(int64_t index) const {
    const Run run = walk.run_of(index);
    const int64_t start = offset_of(problem.x, run.image, run.pixel, run.channel);
    const int64_t step = int64_t{walk.pixel_step()} * problem.x.row_stride;
    Array<float, kCount> shifts{};
    Array<float, kCount> sums{};
    Array<float, kCount> squares{};
    TW_NO_UNROLL
    for (int first = 0; first < run.length; first += kInFlight) {
      // Steps past the run's end read its first vector again, so that no load waits for a branch.
      Array<typename Vector::Raw, kInFlight> loaded;
      TW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        loaded[i] = Vector::load(problem.x, start + ((first + i < run.length ? first + i : 0) * step));
      }
      if (first == 0) shifts = mean_of(loaded);
      TW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const Array<float, kCount> values = Vector::widen(loaded[i]);
        TW_UNROLL
        for (int j = 0; j < kCount; ++j) {
          const float distance = first + i < run.length ? values[j] - shifts[j] : 0.0F;
          sums[j] += distance;
          squares[j] = fused_multiply_add(distance, distance, squares[j]);
        }
      }
    }

    const int per_part = walk.channels_last ? part_channels : kCount;
    int64_t place = (((run.image * problem.channels) + run.channel) / part_channels * walk.runs) + run.index;
    ShiftedSums part{};
    TW_UNROLL
    for (int j = 0; j < kCount; ++j) {
      const Moments own = ShiftedSums{shifts[j], static_cast<float>(run.length), sums[j], squares[j]}.moments();
      if ((j & (per_part - 1)) == 0) part = {own.mean, 0, 0, 0};
      part.add(own);
      if (((j + 1) & (per_part - 1)) != 0) continue;
      store_moments(parts + place, part.moments());
      place += walk.runs;
    }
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
    const Values means = terms_of(run, ChannelTerms::kMean);
    const Values scales = terms_of(run, ChannelTerms::kScale);
    const Values biases = terms_of(run, ChannelTerms::kBias);
    const int64_t source = offset_of(problem.x, run.image, run.pixel, run.channel);
    const int64_t target = offset_of(problem.out, run.image, run.pixel, run.channel);
    TW_NO_UNROLL
    for (int first = 0; first < run.length; first += kInFlight) {
      Array<typename Vector::Raw, kInFlight> loaded{};
      TW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int32_t pixels = (first + i) * walk.pixel_step();
        if (first + i < run.length) loaded[i] = Vector::load(problem.x, source + (pixels * problem.x.row_stride));
      }
      TW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        Values values = Vector::widen(loaded[i]);
        TW_UNROLL
        for (int j = 0; j < kCount; ++j) values[j] = fused_multiply_add(values[j] - means[j], scales[j], biases[j]);
        visit(problem.activation, ActivateAll<kCount, false>{values.items});
        const int32_t pixels = (first + i) * walk.pixel_step();
        if (first + i < run.length) Vector::store(problem.out, target + (pixels * problem.out.row_stride), values);
      }
    }
  }
};

}  // namespace tilewright::moments
