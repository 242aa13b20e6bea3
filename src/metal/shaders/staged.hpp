// The `direct` body for packed weights that many rows use. Each code is decoded once for a whole tile, into shared
// memory, or once for the whole product, into a dense matrix.
#pragma once

#include "kernels/gemm/direct/body.hpp"

namespace tilewright::direct {

TW_CONSTANT int kDecodedVec = 8;

/// 16-bit values, without row or block scales.
template <DType Type>
TW_FN Chunk decoded_vec(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  const WeightVec<kDecodedVec> codes = fetch_weight_vec<WeightLayout::rows, kDecodedVec>(weight, row, k);
  return encode<Type>(decode_weight_vec<WeightLayout::rows>(weight, row, k, codes));
}

/// Writes dense rows, each padded to whole runs.
template <DType Type>
struct ExpandWeight {
  PackedRef weight;
  TW_GLOBAL void* target;

  [[nodiscard]] TW_FN int64_t vecs_per_row() const { return ceil_div(weight.k, kDecodedVec); }
  [[nodiscard]] TW_FN int64_t count() const { return weight.n * vecs_per_row(); }

  TW_FN void operator()(int64_t index) const {
    const int64_t row = index / vecs_per_row();
    store_words(static_cast<TW_GLOBAL uint8_t*>(target) + (index * kChunkBytes),
                decoded_vec<Type>(weight, row, (index - (row * vecs_per_row())) * kDecodedVec));
  }
};

/// Where a word of a k tile of kTile rows lies. The same vector of neighbouring rows is spread over the banks.
template <int Depth>
TW_FN int staged_word(int w_row, int k) {
  constexpr int kVecs = Depth / kDecodedVec;
  return (((w_row * kVecs) + ((k / kDecodedVec) ^ (w_row % kVecs))) * 4) + (k % kDecodedVec / 2);
}

/// Reads one k tile, from its start.
template <class Op, DType Stored, int Depth>
class StagedLoader {
  using FragmentLayout = typename Op::WFragmentLayout;

 public:
  TW_FN StagedLoader(const TW_SHARED uint32_t* k_tile, int first_w_row, LaneCoord coord)
      : k_tile_(k_tile), first_w_row_(first_w_row), k_(FragmentLayout::first_k(coord)), coord_(coord) {}

  template <bool Bounded>
  TW_FN Fragment<Op::kOperand, FragmentLayout> next(const TW_THREAD GemmParams& /*params*/, int /*depth*/) {
    Fragment<Op::kOperand, FragmentLayout> values;
    TW_UNROLL
    for (int i = 0; i < FragmentLayout::kRows; ++i) {
      const TW_SHARED uint32_t* first = k_tile_ + staged_word<Depth>(first_w_row_ + FragmentLayout::row(coord_, i), k_);
      Vec<Stored, FragmentLayout::kVec> vec;
      TW_UNROLL
      for (int word = 0; word < FragmentLayout::kVec / 2; ++word) vec.word[word] = first[word];
      values[i] = convert<Stored, Op::kOperand, FragmentLayout::kVec>(vec);
    }
    k_ += Op::kDepth;
    return values;
  }

 private:
  const TW_SHARED uint32_t* k_tile_;
  int first_w_row_, k_;
  LaneCoord coord_;
};

TW_FN constexpr int staged_threads(int rows) { return rows / kTile * kThreads; }
TW_FN constexpr int staged_bytes(int depth) { return kTile * depth * 2; }

/// One thread's share of the k tile from `k` on. Absent rows and k are zeros.
template <DType Type, int Threads, int Depth>
TW_DEVICE void stage_k_tile(const TW_THREAD GemmParams& params, TW_SHARED uint32_t* k_tile, int64_t first_col,
                            int64_t k, int local) {
  constexpr int kVecs = Depth / kDecodedVec;
  for (int index = local; index < kTile * kVecs; index += Threads) {
    const int w_row = index / kVecs;
    const int within = index % kVecs * kDecodedVec;
    const int ahead = w_row / kBlock * (params.gated ? kHalfCols : kBlock);
    const Block block{0, 0, first_col + ahead, k};
    const OperandRow source = weight_at(params, block, w_row % kBlock);
    const Chunk vec = source.present && k + within < params.k_end
                          ? decoded_vec<Type>(params.packed, block.col + source.index, k + within)
                          : Chunk{};
    TW_UNROLL
    for (int word = 0; word < 4; ++word) k_tile[staged_word<Depth>(w_row, within) + word] = vec.word[word];
  }
}

/// A tile of `Rows` by kTile. Groups that lie outside the matrix still decode their share.
template <class Gpu, class Op, DType Input, int Rows, int Depth>
TW_DEVICE void staged_body(const TW_THREAD GemmParams& params, ThreadId id, TW_SHARED uint32_t* k_tile) {
  static_assert(Depth % Op::kDepth == 0, "a strip holds whole steps of the op");
  const Assignment work = find_work(params, id.block);
  if (!work.exists) return;
  const auto group = static_cast<int>(id.local / kLanes);
  const LaneCoord coord = Op::lane_coord(static_cast<int>(id.local % kLanes));
  const int block_cols = params.gated ? kHalfCols : kBlock;
  Span rows = tile_span(work.tile.row, Rows, params.m, false);
  Span cols = tile_span(work.tile.col, 2 * block_cols, params.cols, false);
  const int64_t first_col = cols.first;
  rows.first += group / 2 * kBlock;
  cols.first += group % 2 * block_cols;
  const bool present = rows.first < rows.end && cols.first < cols.end;

  MatrixLoader<Op, typename Op::AFragmentLayout, Input, int64_t, false> a(params, {0, rows.first, cols.first, 0},
                                                                          coord);
  Accumulators<float> acc{};
  TW_NO_UNROLL
  for (int64_t k = 0; k < params.k_end; k += Depth) {
    stage_k_tile<Input, staged_threads(Rows), Depth>(params, k_tile, first_col, k, static_cast<int>(id.local));
    Gpu::barrier();
    StagedLoader<Op, Input, Depth> w(k_tile, group % 2 * kBlock, coord);
    if (present) accumulate<Op>(params, acc, a, w, at_most(params.k_end - k, Depth), rows.first + kBlock <= params.m);
    Gpu::barrier();
  }
  if (present) finish<StockEpilogue>(params, work, acc, rows, cols, coord);
}

}  // namespace tilewright::direct
