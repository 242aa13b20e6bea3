// A thread's work in each of group_norm's passes. It takes a run: evenly spaced vectors that hold the same channels.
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

/// The nearer the shift is to a run's mean, the fewer bits its squares lose.
template <class Vector, int InFlight>
TW_FN Array<float, Vector::kCount> mean_of(Array<typename Vector::Raw, InFlight> loaded) {
  Array<float, Vector::kCount> means{};
  TW_UNROLL
  for (int i = 0; i < InFlight; ++i) {
    const Array<float, Vector::kCount> values = Vector::widen(loaded[i]);
    TW_UNROLL
    for (int j = 0; j < Vector::kCount; ++j) means[j] = fused_multiply_add(values[j], 1.0F / InFlight, means[j]);
  }
  return means;
}

template <int Count>
TW_FN Array<ShiftedSums, Count> empty_sums(Array<float, Count> shifts, int32_t length) {
  Array<ShiftedSums, Count> sums;
  TW_UNROLL
  for (int j = 0; j < Count; ++j) sums[j] = {shifts[j], static_cast<float>(length), 0, 0};
  return sums;
}

template <int Count>
TW_FN void add_vector(TW_THREAD Array<ShiftedSums, Count>& sums, Array<float, Count> values, bool counts = true) {
  TW_UNROLL
  for (int j = 0; j < Count; ++j) {
    const float distance = counts ? values[j] - sums[j].shift : 0.0F;
    sums[j].sum += distance;
    sums[j].squares = fused_multiply_add(distance, distance, sums[j].squares);
  }
}

/// Gives the sums of each of a vector's places.
template <class Vector, int InFlight>
TW_FN Array<ShiftedSums, Vector::kCount> sum_run(MatrixRef x, Run run, int32_t pixel_step) {
  constexpr int kCount = Vector::kCount;
  const int64_t start = offset_of(x, run.image, run.pixel, run.channel);
  const int64_t step = pixel_step * x.row_stride;
  Array<ShiftedSums, kCount> sums{};
  TW_NO_UNROLL
  for (int first = 0; first < run.length; first += InFlight) {
    // Steps past the run's end read its first vector again, so that no load waits for a branch.
    Array<typename Vector::Raw, InFlight> loaded;
    TW_UNROLL
    for (int i = 0; i < InFlight; ++i)
      loaded[i] = Vector::load(x, start + ((first + i < run.length ? first + i : 0) * step));
    if (first == 0) sums = empty_sums(mean_of<Vector>(loaded), run.length);
    TW_UNROLL
    for (int i = 0; i < InFlight; ++i) add_vector(sums, Vector::widen(loaded[i]), first + i < run.length);
  }
  return sums;
}

/// Merges each `per_part` places, a power of two, and stores those parts `step` apart.
template <int Count>
TW_FN void store_parts(Array<ShiftedSums, Count> sums, int per_part, TW_GLOBAL Moments* target, int64_t step) {
  ShiftedSums part{};
  TW_UNROLL
  for (int j = 0; j < Count; ++j) {
    const Moments own = sums[j].moments();
    if ((j & (per_part - 1)) == 0) part = {own.mean, 0, 0, 0};
    part.add(own);
    if (((j + 1) & (per_part - 1)) != 0) continue;
    store_moments(target, part.moments());
    target += step;
  }
}

/// A place's result is activation((x - mean) * scale + bias).
template <int Count>
struct RunTerms {
  Array<float, Count> means, scales, biases;

  [[nodiscard]] TW_FN Array<float, Count> apply(Array<float, Count> values, Activation activation) const {
    TW_UNROLL
    for (int j = 0; j < Count; ++j) values[j] = fused_multiply_add(values[j] - means[j], scales[j], biases[j]);
    visit(activation, ActivateAll<Count, false>{values.items});
    return values;
  }
};

template <class Vector, int InFlight>
TW_FN void normalize_run(const TW_THREAD GroupNormProblem& problem, Run run, int32_t pixel_step,
                         RunTerms<Vector::kCount> terms) {
  constexpr int kCount = Vector::kCount;
  const int64_t source = offset_of(problem.x, run.image, run.pixel, run.channel);
  const int64_t target = offset_of(problem.out, run.image, run.pixel, run.channel);
  TW_NO_UNROLL
  for (int first = 0; first < run.length; first += InFlight) {
    Array<typename Vector::Raw, InFlight> loaded{};
    TW_UNROLL
    for (int i = 0; i < InFlight; ++i) {
      const int32_t pixels = (first + i) * pixel_step;
      if (first + i < run.length) loaded[i] = Vector::load(problem.x, source + (pixels * problem.x.row_stride));
    }
    TW_UNROLL
    for (int i = 0; i < InFlight; ++i) {
      const Array<float, kCount> values = terms.apply(Vector::widen(loaded[i]), problem.activation);
      const int32_t pixels = (first + i) * pixel_step;
      if (first + i < run.length) Vector::store(problem.out, target + (pixels * problem.out.row_stride), values);
    }
  }
}

}  // namespace tilewright::moments
