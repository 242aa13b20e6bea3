// The `one_pass` kernel of quantize_rows, for every GPU. A few threads share a span, which is a row or one of its
// groups. They keep its elements in registers while their maxima meet in shared memory.
#pragma once

#include "kernels/common/fast_divmod.hpp"
#include "kernels/quantize/rounding.hpp"

namespace tilewright::quantize {

TW_CONSTANT int kThreads = 256;

/// A thread keeps this many vectors. The rest of a longer span is read again, from the cache.
TW_CONSTANT int kHeld = 4;

/// Maxima meet in two rounds, of up to this many each.
TW_CONSTANT int kRadix = 16;

struct Params {
  MatrixRef x, q;  ///< Their rows are dense.
  TW_GLOBAL float* scale;
  int64_t scale_stride, scale_group_stride;
  FastDivmod groups;  ///< A row has this many spans.
  int32_t spans, cols, span_cols;
  int32_t thread_bits;  ///< 2 to this power is the number of threads that share a span.
};

struct Scratch {
  uint32_t of_threads[kThreads];
  uint32_t of_teams[kThreads / kRadix];
};

TW_FN int64_t block_count(const TW_THREAD Params& params) {
  return ceil_div(int64_t{params.spans}, kThreads >> params.thread_bits);
}

/// The maximum of the aligned `count` values around `place`.
TW_DEVICE uint32_t maximum_around(const TW_SHARED uint32_t* values, int place, int count) {
  uint32_t largest = 0;
  for (int i = 0; i < count; ++i) largest = greater(largest, values[(place & -count) + i]);
  return largest;
}

template <class Gpu>
TW_DEVICE uint32_t maximum_of_span(uint32_t own, int local, int threads, TW_SHARED Scratch* scratch) {
  scratch->of_threads[local] = own;
  Gpu::barrier();
  if (threads <= kRadix) return maximum_around(scratch->of_threads, local, threads);
  if (local < kThreads / kRadix) scratch->of_teams[local] = maximum_around(scratch->of_threads, local * kRadix, kRadix);
  Gpu::barrier();
  return maximum_around(scratch->of_teams, local / kRadix, threads / kRadix);
}

template <DType Type>
struct Span {
  TW_STATIC int kBytes = size_of(Type);

  const TW_GLOBAL Bits<kBytes>* x;
  TW_GLOBAL uint8_t* q;
  int length;

  [[nodiscard]] TW_DEVICE Vec<Type, kVec> load(int col) const {
    return load_elements<kBytes, kVec * kBytes / 4>(x + col, 1, lesser(length - col, kVec));
  }

  TW_DEVICE void store(const TW_THREAD Params& params, int col, Vec<Type, kVec> vec, uint32_t largest) const {
    const Words<2> codes = params.q.dtype == DType::i8 ? codes_of<Type, DType::i8>(vec, largest)
                                                       : codes_of<Type, DType::e4m3>(vec, largest);
    store_elements<1>(q + col, 1, lesser(length - col, kVec), codes);
  }
};

template <class Gpu, DType Type>
TW_DEVICE void body(const TW_THREAD Params& params, ThreadId id, TW_SHARED Scratch* scratch) {
  const auto local = static_cast<int>(id.local);
  const int threads = 1 << params.thread_bits;
  int row = (static_cast<int>(id.block) * (kThreads >> params.thread_bits)) + (local >> params.thread_bits);
  const bool exists = row < params.spans;
  const int group = params.groups.divmod(row);
  const int start = group * params.span_cols;
  const Span<Type> span{
      static_cast<const TW_GLOBAL Bits<size_of(Type)>*>(params.x.data) + offset_of(params.x, 0, row, start),
      static_cast<TW_GLOBAL uint8_t*>(params.q.data) + offset_of(params.q, 0, row, start),
      exists ? lesser(params.span_cols, params.cols - start) : 0};
  const int first = (local & (threads - 1)) * kVec;
  const int stride = threads * kVec;
  Gpu::pdl_wait();

  Array<Vec<Type, kVec>, kHeld> held{};
  TW_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (first + (i * stride) < span.length) held[i] = span.load(first + (i * stride));
  }
  uint32_t largest = 0;
  TW_NO_UNROLL
  for (int col = first + (kHeld * stride); col < span.length; col += stride) {
    largest = greater(largest, largest_of<Type>(span.load(col)));
  }
  TW_UNROLL
  for (int i = 0; i < kHeld; ++i) largest = greater(largest, largest_of<Type>(held[i]));
  largest = maximum_of_span<Gpu>(largest, local, threads, scratch);

  if (exists && first == 0) {
    params.scale[(row * params.scale_stride) + (group * params.scale_group_stride)] = scale_of(largest, params.q.dtype);
  }
  TW_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (first + (i * stride) < span.length) span.store(params, first + (i * stride), held[i], largest);
  }
  TW_NO_UNROLL
  for (int col = first + (kHeld * stride); col < span.length; col += stride) {
    span.store(params, col, span.load(col), largest);
  }
}

}  // namespace tilewright::quantize
