// The second stage of split-K: adds the partial sums and runs the epilogue.
#pragma once

#include "kernels/epilogue/stock.hpp"

namespace tilewright::reduce {

TW_CONSTANT int kThreads = 256;
TW_CONSTANT int kVec = 4;       ///< A thread takes this many columns.
TW_CONSTANT int kInFlight = 8;  ///< A thread loads this many splits before it adds any.

struct Params {
  EpilogueParams epilogue;
  const TW_GLOBAL uint32_t* partials = nullptr;  ///< These are fp32 or int32, dense as [split][batch][m][n].
  int64_t batch = 0, m = 0, n = 0, out_cols = 0;
  int32_t splits = 0;
  /// 2^log2_threads_per_vec threads share a vector: member t adds splits t, t + that many, ..., and the first adds the
  /// members in order.
  int32_t log2_threads_per_vec = 0;
};

/// It depends on nothing but `splits`, so neither does the order of addition.
TW_FN constexpr int log2_threads_per_vec_for(int splits) {
  int bits = 0;
  while (bits < 5 && (kInFlight << bits) < splits) ++bits;
  return bits;
}

TW_FN int64_t block_count(const TW_THREAD Params& params) {
  return ceil_div(params.batch * params.m * ceil_div(params.out_cols, kVec), kThreads >> params.log2_threads_per_vec);
}

struct Scratch {
  uint32_t acc[2 * kVec][kThreads];
};

template <class Acc, bool Vectors>
TW_FN Array<Acc, kVec> add_splits(const TW_THREAD Params& params, int64_t offset, int count, int member) {
  const int64_t split_stride = params.batch * params.m * params.n;
  Array<Acc, kVec> acc{};
  for (int first = member; first < params.splits; first += kInFlight << params.log2_threads_per_vec) {
    Array<Words<kVec>, kInFlight> loaded{};
    TW_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int split = first + (i << params.log2_threads_per_vec);
      if (split >= params.splits) continue;
      const TW_GLOBAL uint32_t* source = params.partials + ((split * split_stride) + offset);
      loaded[i] = Vectors ? load_words<kVec>(source) : gather_words<4, kVec>(source, 1, 0, count);
    }
    TW_UNROLL
    for (int i = 0; i < kInFlight * kVec; ++i) acc[i % kVec] += bit_cast<Acc>(loaded[i / kVec].word[i % kVec]);
  }
  return acc;
}

/// `Gpu::barrier()` is called only when log2_threads_per_vec is not zero.
template <class Gpu, class Acc, class Epilogue = StockEpilogue>
TW_DEVICE void body(const TW_THREAD Params& params, ThreadId id, TW_SHARED Scratch* scratch) {
  const int vecs_per_block = kThreads >> params.log2_threads_per_vec;
  const int member = static_cast<int>(id.local) / vecs_per_block;
  const int64_t vec = (int64_t{id.block} * vecs_per_block) + (id.local & (vecs_per_block - 1));
  const int64_t vecs_per_row = ceil_div(params.out_cols, kVec);
  const int64_t flat_row = vec / vecs_per_row;
  const int64_t col = (vec - (flat_row * vecs_per_row)) * kVec;
  const int64_t batch = params.batch == 1 ? 0 : flat_row / params.m;
  const auto count = static_cast<int>(lesser<int64_t>(kVec, params.out_cols - col));
  const bool live = flat_row < params.batch * params.m;
  const bool gated = is_gated(params.epilogue.activation);
  const bool vectors = params.out_cols % kVec == 0 && is_aligned(params.partials, kChunkBytes);

  Gpu::pdl_wait();
  const auto columns = Epilogue::template columns<kVec>(params.epilogue, live ? batch : 0, col, count);
  Array<Array<Acc, kVec>, 2> acc{};
  TW_UNROLL
  for (int side = 0; side < 2; ++side) {
    if (!live || (side == 1 && !gated)) continue;
    const int64_t offset = (flat_row * params.n) + col + (side * params.epilogue.up_offset);
    acc[side] = vectors ? add_splits<Acc, true>(params, offset, count, member)
                        : add_splits<Acc, false>(params, offset, count, member);
  }
  if (params.log2_threads_per_vec != 0) {
    TW_UNROLL
    for (int i = 0; i < 2 * kVec; ++i) scratch->acc[i][id.local] = bit_cast<uint32_t>(acc[i / kVec][i % kVec]);
    Gpu::barrier();
    if (member != 0) return;
    for (int other = static_cast<int>(id.local) + vecs_per_block; other < kThreads; other += vecs_per_block) {
      TW_UNROLL
      for (int i = 0; i < 2 * kVec; ++i) acc[i / kVec][i % kVec] += bit_cast<Acc>(uint32_t{scratch->acc[i][other]});
    }
  }
  if (!live) return;
  Array<Array<float, kVec>, 2> totals;
  TW_UNROLL
  for (int i = 0; i < 2 * kVec; ++i) totals[i / kVec][i % kVec] = static_cast<float>(acc[i / kVec][i % kVec]);
  Epilogue::finish(params.epilogue, columns, batch, flat_row - (batch * params.m), totals[0], totals[1]);
}

}  // namespace tilewright::reduce
