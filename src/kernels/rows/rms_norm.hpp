// The `one_pass` kernel of rms_norm, for every GPU. A team keeps its row in registers while the squares are summed.
#pragma once

#include "kernels/rows/teams.hpp"

namespace tilewright::rows {

/// A thread keeps this many chunks. The rest of a longer row is read again, from the cache.
TW_CONSTANT int kHeld = 4;

struct NormParams {
  MatrixRef x, residual, out, sum;
  VectorRef weight;
  Teams teams;
  FastDivmod rows_per_batch;
  int32_t cols;
  float eps, weight_offset;
  Activation activation;
  bool in_chunks;  ///< Rows are whole aligned chunks of x's type. So is the weight, unless it is aligned fp32.
};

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

template <class Gpu, DType Type>
TW_DEVICE void normalize_chunks(const TW_THREAD NormParams& params, NormChunks<Type> row, Member member, ThreadId id,
                                TW_SHARED Sums* sums) {
  const int chunks = member.has_row ? params.cols / NormChunks<Type>::kCount : 0;
  const int beyond = member.place + (kHeld * member.threads);
  Array<typename NormChunks<Type>::Loaded, kHeld> held{};
  TW_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (member.place + (i * member.threads) < chunks) held[i] = row.load(member.place + (i * member.threads));
  }
  float squares = 0;
  TW_NO_UNROLL
  for (int chunk = beyond; chunk < chunks; chunk += member.threads) squares += row.squares(row.load(chunk));
  TW_UNROLL
  for (int i = 0; i < kHeld; ++i) squares += row.squares(held[i]);
  squares = sum_of_team<Gpu>(squares, id, member.threads, sums);
  const float factor = inverse_rms(squares, static_cast<float>(params.cols), params.eps);
  TW_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    const int chunk = member.place + (i * member.threads);
    if (chunk < chunks) row.store(params, chunk, held[i], factor);
  }
  TW_NO_UNROLL
  for (int chunk = beyond; chunk < chunks; chunk += member.threads) row.store(params, chunk, row.load(chunk), factor);
}

template <class Gpu, DType Type>
TW_DEVICE void rms_norm(const TW_THREAD NormParams& params, ThreadId id, TW_SHARED Sums* sums) {
  const Member member = member_of(params.teams, id);
  int batch = member.row;
  const int row = params.rows_per_batch.divmod(batch);
  const NormRows own{row_of(params.x, batch, row), row_of(params.residual, batch, row), row_of(params.out, batch, row),
                     row_of(params.sum, batch, row), row_of(params.weight)};
  Gpu::pdl_wait();
  if (params.in_chunks) return normalize_chunks<Gpu>(params, NormChunks<Type>{own}, member, id, sums);

  const int cols = member.has_row ? params.cols : 0;
  const float squares = sum_of_squares(own.x, own.residual, member.place, member.threads, cols);
  const float factor =
      inverse_rms(sum_of_team<Gpu>(squares, id, member.threads, sums), static_cast<float>(params.cols), params.eps);
  TW_NO_UNROLL
  for (int col = member.place; col < cols; col += member.threads) {
    normalize(own, col, factor, params.weight_offset, params.activation);
  }
}

}  // namespace tilewright::rows
