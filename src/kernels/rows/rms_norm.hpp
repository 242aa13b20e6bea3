// The `one_pass` kernel of rms_norm, for every GPU. A team keeps its row in registers while the squares are summed.
#pragma once

#include "kernels/epilogue/stock.hpp"
#include "kernels/rows/teams.hpp"

namespace tilewright::rows {

/// A thread keeps this many chunks. The rest of a longer row is read again, from the cache.
TW_CONSTANT int kHeld = 4;

/// Each strided element in flight has offsets of its own, and on AMD those of more than two spill scalar registers.
TW_CONSTANT int kInFlight = 8;
TW_CONSTANT int kInFlightOnAmd = 2;

struct NormParams {
  MatrixRef x, residual, out, sum;
  VectorRef weight;
  Teams teams;
  FastDivmod rows_per_batch;
  int32_t cols;
  float eps, weight_offset;
  Activation activation;
  bool in_chunks;         ///< Rows are whole aligned chunks of x's type. So is the weight, unless it is aligned fp32.
  bool interleaves_rows;  ///< Neighbours in memory belong to different rows, and so do neighbouring threads.
};

TW_DEVICE NormRows rows_of(const TW_THREAD NormParams& params, Member member) {
  int batch = member.row;
  const int row = params.rows_per_batch.divmod(batch);
  return {row_of(params.x, batch, row), row_of(params.residual, batch, row), row_of(params.out, batch, row),
          row_of(params.sum, batch, row), row_of(params.weight)};
}

template <DType Type>
struct NormChunks {
  TW_STATIC int kCount = kChunkBytes / size_of(Type);
  using Floats = Array<float, kCount>;

  struct Loaded {
    Chunk x, residual, weight;
  };

  NormRows rows;

  /// The weight is asked for along with x, so that a single row waits for memory only once.
  [[nodiscard]] TW_DEVICE Loaded load(int chunk) const {
    Loaded loaded{};
    loaded.x = load_words<4>(chunks_of<Type>(rows.x) + chunk);
    if (rows.residual.data != nullptr) loaded.residual = load_words<4>(chunks_of<Type>(rows.residual) + chunk);
    if (rows.weight.data != nullptr && rows.weight.dtype == Type) {
      loaded.weight = load_words<4>(chunks_of<Type>(rows.weight) + chunk);
    }
    return loaded;
  }

  [[nodiscard]] TW_DEVICE Floats sums(Loaded loaded) const {
    Floats h = decode<Type, kCount>(loaded.x);
    const Floats residual = decode<Type, kCount>(loaded.residual);
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) h[i] += residual[i];
    return h;
  }

  [[nodiscard]] TW_DEVICE float squares(Loaded loaded) const {
    const Floats h = sums(loaded);
    float total = 0;
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) total = fused_multiply_add(h[i], h[i], total);
    return total;
  }

  TW_DEVICE void store(const TW_THREAD NormParams& params, int chunk, Loaded loaded, float factor) const {
    Floats values = sums(loaded);
    if (rows.sum.data != nullptr) store_words(chunks_of<Type>(rows.sum) + chunk, encode<Type>(values));
    Floats weight = decode<Type, kCount>(loaded.weight);
    if (rows.weight.data != nullptr && rows.weight.dtype != Type) {
      weight =
          decode<DType::f32, kCount>(load_words<kCount>(chunks_of<DType::f32>(rows.weight) + (chunk * (kCount / 4))));
    }
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = values[i] * factor * (params.weight_offset + weight[i]);
    if (params.activation != Activation::none) visit(params.activation, ActivateAll<kCount, false>{values.items});
    store_words(chunks_of<Type>(rows.out) + chunk, encode<Type>(values));
  }
};

template <class Gpu, int Held, DType Type>
TW_DEVICE void normalize_chunks(const TW_THREAD NormParams& params, NormChunks<Type> row, Member member, ThreadId id,
                                TW_SHARED Sums* sums) {
  const int chunks = member.has_row ? params.cols / NormChunks<Type>::kCount : 0;
  const int beyond = member.place + (Held * member.threads);
  Array<typename NormChunks<Type>::Loaded, Held> held{};
  TW_UNROLL
  for (int i = 0; i < Held; ++i) {
    if (member.place + (i * member.threads) < chunks) held[i] = row.load(member.place + (i * member.threads));
  }
  float squares = 0;
  TW_NO_UNROLL
  for (int chunk = beyond; chunk < chunks; chunk += member.threads) squares += row.squares(row.load(chunk));
  TW_UNROLL
  for (int i = 0; i < Held; ++i) squares += row.squares(held[i]);
  squares = sum_of_team<Gpu>(squares, id, member.threads, sums);
  const float factor = inverse_rms(squares, static_cast<float>(params.cols), params.eps);
  TW_UNROLL
  for (int i = 0; i < Held; ++i) {
    const int chunk = member.place + (i * member.threads);
    if (chunk < chunks) row.store(params, chunk, held[i], factor);
  }
  TW_NO_UNROLL
  for (int chunk = beyond; chunk < chunks; chunk += member.threads) row.store(params, chunk, row.load(chunk), factor);
}

/// A thread's elements of a row that may have any type and stride. Count of them are in flight at once.
template <int Count>
struct NormElements {
  TW_STATIC int kCount = Count;
  using Floats = Array<float, kCount>;

  int first, step, count;

  /// An absent row holds zeros.
  [[nodiscard]] TW_DEVICE Floats load(RowRef row) const {
    if (row.data == nullptr) return {};
    return load_vec<kCount>(row.data, row.dtype, row.start + (first * row.stride), step * row.stride, count);
  }

  [[nodiscard]] TW_DEVICE Floats sums(const TW_THREAD NormRows& rows) const {
    Floats h = load(rows.x);
    const Floats residual = load(rows.residual);
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) h[i] += residual[i];
    return h;
  }

  TW_DEVICE void store(RowRef row, Floats values) const {
    store_vec(MatrixRef{row.data, 0, 0, step * row.stride, row.dtype}, row.start + (first * row.stride), count, values);
  }
};

template <class Gpu, class Elements>
TW_DEVICE void normalize_elements(const TW_THREAD NormParams& params, ThreadId id, TW_SHARED Sums* sums) {
  constexpr int kCount = Elements::kCount;
  if (params.interleaves_rows) {
    const auto teams = static_cast<uint32_t>(kThreads >> params.teams.thread_bits);
    id.local = ((id.local % teams) << params.teams.thread_bits) + (id.local / teams);
  }
  const Member member = member_of(params.teams, id);
  const NormRows rows = rows_of(params, member);
  Gpu::pdl_wait();
  const int own = member.has_row ? ceil_div(params.cols - member.place, member.threads) : 0;
  float squares = 0;
  TW_NO_UNROLL
  for (int done = 0; done < own; done += kCount) {
    const Elements elements{member.place + (done * member.threads), member.threads, lesser(own - done, kCount)};
    const typename Elements::Floats h = elements.sums(rows);
    float run = 0;
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) run = fused_multiply_add(h[i], h[i], run);
    squares += run;
  }
  const float factor =
      inverse_rms(sum_of_team<Gpu>(squares, id, member.threads, sums), static_cast<float>(params.cols), params.eps);
  TW_NO_UNROLL
  for (int done = 0; done < own; done += kCount) {
    const Elements elements{member.place + (done * member.threads), member.threads, lesser(own - done, kCount)};
    typename Elements::Floats values = elements.sums(rows);
    if (rows.sum.data != nullptr) elements.store(rows.sum, values);
    const typename Elements::Floats weight = elements.load(rows.weight);
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = values[i] * factor * (params.weight_offset + weight[i]);
    visit(params.activation, ActivateAll<kCount, false>{values.items});
    elements.store(rows.out, values);
  }
}

/// With fewer than kHeld, the rows must be in chunks.
template <class Gpu, DType Type, int Held = kHeld, int InFlight = kInFlight>
TW_DEVICE void rms_norm(const TW_THREAD NormParams& params, ThreadId id, TW_SHARED Sums* sums) {
  if (Held == kHeld && !params.in_chunks) return normalize_elements<Gpu, NormElements<InFlight>>(params, id, sums);
  const Member member = member_of(params.teams, id);
  const NormChunks<Type> row{rows_of(params, member)};
  Gpu::pdl_wait();
  normalize_chunks<Gpu, Held>(params, row, member, id, sums);
}

}  // namespace tilewright::rows
