// What comes before and after a grouped product: safe offsets, gathered rows, zeros, and the sum over slots.
#pragma once

#include "kernels/epilogue/stock.hpp"
#include "kernels/experts/groups.hpp"
#include "kernels/experts/sort_jobs.hpp"

namespace tilewright {

/// Writes a span of offsets that routes can trust: each is the largest given so far, kept within [0, rows].
struct ClampOffsets {
  IndexRef given;
  TW_GLOBAL int32_t* offsets;
  int32_t entries, rows;

  [[nodiscard]] TW_FN int32_t span() const { return ceil_div(entries, kMostScanSpans); }
  [[nodiscard]] TW_FN int64_t count() const { return ceil_div(entries, span()); }

  /// Many loads are in flight at once, since one after another they would take longer than a small product.
  template <class Index>
  [[nodiscard]] TW_FN int64_t largest_before(int32_t end) const {
    constexpr int kInFlight = 32;
    const TW_GLOBAL Index* const values = static_cast<const TW_GLOBAL Index*>(given.data);
    Index largest = 0;
    TW_NO_UNROLL
    for (int32_t first = 0; first < end; first += kInFlight) {
      TW_UNROLL
      for (int i = 0; i < kInFlight; ++i) largest = greater(largest, values[lesser(first + i, end - 1) * given.stride]);
    }
    return largest;
  }

  TW_FN void operator()(int64_t index) const {
    const int32_t first = static_cast<int32_t>(index) * span();
    int64_t largest = given.dtype == DType::i32 ? largest_before<int32_t>(first) : largest_before<int64_t>(first);
    for (int32_t at = first; at < lesser(first + span(), entries); ++at) {
      largest = greater(largest, index_or(given, at, 0));
      offsets[at] = static_cast<int32_t>(lesser<int64_t>(largest, rows));
    }
  }
};

/// Zeroes the rows that are in no group. There are seldom any, so few threads look at each row.
struct ZeroUngroupedRows {
  RowGroups groups;
  MatrixRef out;
  int64_t rows, cols;

  TW_STATIC int kThreadsPerRow = 8;
  TW_STATIC int kRun = 4;

  [[nodiscard]] TW_FN int64_t count() const { return rows * kThreadsPerRow; }

  TW_FN void operator()(int64_t index) const {
    const int64_t row = index / kThreadsPerRow;
    if (is_in_a_group(groups, row)) return;
    for (int64_t col = index % kThreadsPerRow * kRun; col < cols; col += int64_t{kThreadsPerRow} * kRun) {
      store_vec(out, offset_of(out, 0, row, col), static_cast<int>(lesser<int64_t>(kRun, cols - col)),
                Array<float, kRun>{});
    }
  }
};

/// Copies the rows that a grouped product reads, as dense rows. Padding, and rows in no group, are zeros.
struct GatherRows {
  MatrixRef x;
  RowGroups groups;
  const TW_GLOBAL int32_t* order;  ///< If it is present, column j of the first expert's rows is x's column order[j].
  int64_t order_stride;            ///< Each expert's order lies this far after that of the one before.
  TW_GLOBAL uint8_t* target;
  int64_t rows, k, row_chunks;

  /// A thread has this many chunks of one row in flight, since it must first wait for that row's index.
  TW_STATIC int kHeld = 4;

  /// All rows are copied one slab of columns at a time, so that the part of x which several of them read stays cached.
  TW_STATIC int kRowThreads = 16;
  TW_STATIC int kSlabChunks = kHeld * kRowThreads;

  [[nodiscard]] TW_FN int64_t count() const { return ceil_div(row_chunks, kSlabChunks) * rows * kRowThreads; }

  TW_FN void operator()(int64_t index) const {
    const int64_t slab = index / kRowThreads / rows;
    const int64_t row = (index / kRowThreads) - (slab * rows);
    const int64_t first = (slab * kSlabChunks) + (index % kRowThreads);
    TW_GLOBAL uint8_t* const line = target + (row * row_chunks * kChunkBytes);
    const bool grouped = is_in_a_group(groups, row);
    if (grouped && order == nullptr && x.col_stride == 1 && k * size_of(x.dtype) == row_chunks * kChunkBytes) {
      const TW_GLOBAL uint8_t* const source =
          static_cast<const TW_GLOBAL uint8_t*>(x.data) + (offset_of(x, 0, source_of(row), 0) * size_of(x.dtype));
      if (is_aligned(source, kChunkBytes)) return copy_chunks(source, line, first);
    }
    TW_NO_UNROLL
    for (int64_t chunk = first; chunk < lesser(first + kSlabChunks, row_chunks); chunk += kRowThreads) {
      Chunk words{};
      if (grouped) words = x.dtype == DType::f32 ? load<4>(row, chunk) : load<2>(row, chunk);
      store_words(line + (chunk * kChunkBytes), words);
    }
  }

  [[nodiscard]] TW_FN int64_t source_of(int64_t row) const {
    return groups.sources != nullptr ? groups.sources[row] : row;
  }

  TW_FN void copy_chunks(const TW_GLOBAL uint8_t* source, TW_GLOBAL uint8_t* line, int64_t first) const {
    Array<Chunk, kHeld> held;
    TW_UNROLL
    for (int i = 0; i < kHeld; ++i)
      held[i] = load_words<4>(source + (lesser(first + (i * kRowThreads), row_chunks - 1) * kChunkBytes));
    TW_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      const int64_t chunk = first + (i * kRowThreads);
      if (chunk < row_chunks) store_words(line + (chunk * kChunkBytes), held[i]);
    }
  }

  template <int Bytes>
  [[nodiscard]] TW_FN Chunk load(int64_t row, int64_t chunk) const {
    constexpr int kRun = kChunkBytes / Bytes;
    const int64_t first = chunk * kRun;
    Chunk words{};
    if (first >= k) return words;
    const auto present = static_cast<int>(lesser<int64_t>(kRun, k - first));
    const TW_GLOBAL Bits<Bytes>* source =
        static_cast<const TW_GLOBAL Bits<Bytes>*>(x.data) + offset_of(x, 0, source_of(row), 0);
    if (order == nullptr) return load_elements<Bytes, 4>(source + (first * x.col_stride), x.col_stride, present);
    const TW_GLOBAL int32_t* columns = order + (group_of_row(groups, row) * order_stride) + first;
    TW_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (i < present) set_element<Bytes>(words, i, source[columns[i] * x.col_stride]);
    }
    return words;
  }
};

/// Sums a run of one token's columns.
struct CombineSlots {
  CombineSlotsProblem problem;

  TW_STATIC int kRun = 8;

  /// This many slots are loaded before any is added, so that their latencies overlap.
  TW_STATIC int kSlotsAtOnce = 8;

  [[nodiscard]] TW_FN int64_t count() const { return problem.tokens * ceil_div(problem.cols, kRun); }

  template <DType Type>
  TW_FN void add_slots(int32_t token, int32_t first, int64_t col, TW_THREAD Array<float, kRun>& sums) const {
    constexpr int kBytes = size_of(Type);
    constexpr int kSlots = kSlotsAtOnce * 2 / kBytes;
    Array<int32_t, kSlots> rows;
    Array<float, kSlots> weights;
    Array<Vec<Type, kRun>, kSlots> vecs{};
    TW_UNROLL
    for (int i = 0; i < kSlots; ++i)
      rows[i] = first + i < problem.slots ? problem.positions[(token * problem.slots) + first + i] : -1;
    TW_UNROLL
    for (int i = 0; i < kSlots * kBytes / 2; ++i) {
      // A run of fp32 is two chunks, of which the second may lie beyond the padding.
      const int slot = i % kSlots;
      const int part = i / kSlots * 4;
      if (rows[slot] < 0 || col + part >= problem.cols) continue;
      const Chunk chunk = load_words<4>(static_cast<const TW_GLOBAL Bits<kBytes>*>(problem.rows.data) +
                                        (rows[slot] * problem.rows.row_stride) + col + part);
      TW_UNROLL
      for (int j = 0; j < 4; ++j) vecs[slot].word[part + j] = chunk.word[j];
    }
    TW_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      const int64_t offset = offset_of(problem.weights, 0, token, lesser(first + i, problem.slots - 1));
      weights[i] = load_float(problem.weights.data, problem.weights.dtype, offset);
    }
    TW_UNROLL
    for (int i = 0; i < kSlots; ++i) {
      const Array<float, kRun> values = decode<Type, kRun>(vecs[i]);
      TW_UNROLL
      for (int j = 0; j < kRun; ++j) sums[j] = fused_multiply_add(rows[i] >= 0 ? weights[i] : 0.0F, values[j], sums[j]);
    }
  }

  TW_FN void operator()(int64_t index) const {
    const auto token = static_cast<int32_t>(index / ceil_div(problem.cols, kRun));
    const int64_t col = (index - (token * ceil_div(problem.cols, kRun))) * kRun;
    const auto present = static_cast<int>(lesser<int64_t>(kRun, problem.cols - col));
    const DType dtype = problem.rows.dtype;
    Array<float, kRun> sums{};
    for (int32_t slot = 0; slot < problem.slots; slot += kSlotsAtOnce * 2 / size_of(dtype)) {
      if (dtype == DType::bf16) add_slots<DType::bf16>(token, slot, col, sums);
      if (dtype == DType::f16) add_slots<DType::f16>(token, slot, col, sums);
      if (dtype == DType::f32) add_slots<DType::f32>(token, slot, col, sums);
    }
    if (problem.residual.data != nullptr) {
      add_residual(problem.residual, offset_of(problem.residual, 0, token, col), present, sums);
    }
    store(offset_of(problem.out, 0, token, col), present, sums);
  }

  /// Metal has no store of more than 16 bytes.
  TW_FN void store(int64_t offset, int present, Array<float, kRun> sums) const {
    const MatrixRef out = problem.out;
    if (out.dtype != DType::f32) {
      return store_elements<2>(static_cast<TW_GLOBAL uint16_t*>(out.data) + offset, out.col_stride, present,
                               out.dtype == DType::bf16 ? encode<DType::bf16>(sums) : encode<DType::f16>(sums));
    }
    TW_UNROLL
    for (int first = 0; first < kRun; first += 4) {
      if (first >= present) continue;
      const Array<float, 4> part{{sums[first], sums[first + 1], sums[first + 2], sums[first + 3]}};
      store_vec(out, offset + (first * out.col_stride), lesser(present - first, 4), part);
    }
  }
};

}  // namespace tilewright
