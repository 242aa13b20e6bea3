// The `direct` GEMM body: four groups of 32 lanes share a 64 x 64 tile, with no shared memory and no barrier.
#pragma once

#include "kernels/gemm/direct/loaders.hpp"

namespace tilewright::direct {

/// The loaders for each source. A kernel author may give `body` any struct with the members of `Parts`.
template <class Op, DType Input, GemmSource Source, class Index, WeightLayout Layout>
struct Loaders {
  using A = MatrixLoader<Op, typename Op::AFragmentLayout, Input, Index, false>;
  using W = PackedLoader<Op, Layout, Source == GemmSource::block_scaled>;
};

template <class Op, DType Input, class Index, WeightLayout Layout>
struct Loaders<Op, Input, GemmSource::dense, Index, Layout> {
  using A = MatrixLoader<Op, typename Op::AFragmentLayout, Input, Index, false>;
  using W = MatrixLoader<Op, typename Op::WFragmentLayout, Input, Index, true>;
};

template <class Op, DType Input, class Index, WeightLayout Layout>
struct Loaders<Op, Input, GemmSource::dense_blocks, Index, Layout> {
  using A = MatrixLoader<Op, typename Op::AFragmentLayout, Input, Index, false, true>;
  using W = MatrixLoader<Op, typename Op::WFragmentLayout, Input, Index, true, true>;
};

template <class Op, DType Input, class Index, WeightLayout Layout>
struct Loaders<Op, Input, GemmSource::conv, Index, Layout> {
  using A = Im2colLoader<Op, Input, false>;
  using W = MatrixLoader<Op, typename Op::WFragmentLayout, Input, Index, true>;
};

template <class Op, DType Input, class Index, WeightLayout Layout>
struct Loaders<Op, Input, GemmSource::aligned_conv, Index, Layout> {
  using A = Im2colLoader<Op, Input, true>;
  using W = MatrixLoader<Op, typename Op::WFragmentLayout, Input, Index, true>;
};

template <class MmaOp, DType Input, GemmSource Source = GemmSource::dense, class Index = int64_t,
          WeightLayout Layout = WeightLayout::rows, class EpilogueType = StockEpilogue>
struct Parts {
  using Op = MmaOp;
  using ALoader = typename Loaders<Op, Input, Source, Index, Layout>::A;
  using WLoader = typename Loaders<Op, Input, Source, Index, Layout>::W;
  using Epilogue = EpilogueType;
  TW_STATIC bool kMayResume = Source == GemmSource::dense && size_of(Input) > 1;
};

/// A tile computes from `first` on, and writes [first, end).
struct Span {
  int64_t first, end;
};

/// When clamped, the last tile slides back to end at the edge, and the one before it gives up the overlap.
TW_FN Span tile_span(uint32_t tile, int length, int64_t extent, bool clamped) {
  const int64_t first = int64_t{tile} * length;
  if (!clamped) return {first, lesser(first + length, extent)};
  const int64_t last_first = extent - length;
  return first >= last_first ? Span{last_first, extent} : Span{first, lesser(first + length, last_first)};
}

/// Multiplies the next `depth` of k. A block inside the matrix tests nothing until its last, partial k tile.
template <class Op, class ALoader, class WLoader>
TW_DEVICE void accumulate(const TW_THREAD GemmParams& params, TW_THREAD Accumulators<typename Op::Acc>& acc,
                          TW_THREAD ALoader& a, TW_THREAD WLoader& w, int64_t depth, bool inside) {
  if (inside) {
    TW_NO_UNROLL
    for (; depth >= Op::kDepth; depth -= Op::kDepth) {
      Op::multiply(acc, a.template next<false>(params, Op::kDepth), w.template next<false>(params, Op::kDepth));
    }
  }
  TW_NO_UNROLL
  for (; depth > 0; depth -= Op::kDepth) {
    const int tile_k = at_most(depth, Op::kDepth);
    Op::multiply(acc, a.template next<true>(params, tile_k), w.template next<true>(params, tile_k));
  }
}

/// A block scale is no number of the operand's type, so it multiplies the accumulators of its 128 k.
TW_FN void add_scaled(const TW_THREAD GemmParams& params, TW_THREAD Accumulators<float>& acc, Accumulators<float> part,
                      Block block, LaneCoord coord, int64_t k) {
  TW_UNROLL
  for (int j = 0; j < 8; ++j) {
    const OperandRow w_row = weight_at(params, block, ColumnFragmentLayout<1, 1>::row(coord, j));
    const bool scaled = params.packed.block_scales != nullptr && w_row.present;
    const float scale =
        scaled ? block_scale_at(expert_of(params.packed, block.batch), block.col + w_row.index, k) : 1.0F;
    TW_UNROLL
    for (int i = 0; i < 4; ++i)
      acc[i][j / 4][j % 4] = fused_multiply_add(part[i][j / 4][j % 4], scale, acc[i][j / 4][j % 4]);
  }
}

/// Only what is present is read. The accumulators of absent rows and columns are never stored.
TW_FN float scale_in(MatrixRef scales, bool present, int64_t row, int64_t k) {
  return present ? static_cast<const TW_GLOBAL float*>(scales.data)[offset_of(scales, 0, row, k / kScaleBlock)] : 0.0F;
}

/// This is `add_scaled` for dense operands, which both have block scales.
TW_FN void add_scaled_by_both(const TW_THREAD GemmParams& params, TW_THREAD Accumulators<float>& acc,
                              Accumulators<float> part, Block block, LaneCoord coord, int64_t k) {
  Array<float, 4> row_scales;
  TW_UNROLL
  for (int i = 0; i < 4; ++i) {
    const OperandRow row = row_at(params, block, RowFragmentLayout<1, 1>::row(coord, i));
    row_scales[i] = scale_in(params.a_block_scales, row.present, block.row + row.index, k);
  }
  TW_UNROLL
  for (int j = 0; j < 8; ++j) {
    const OperandRow w_row = weight_at(params, block, ColumnFragmentLayout<1, 1>::row(coord, j));
    const float scale = scale_in(params.w_block_scales, w_row.present, (block.col + w_row.index) / kScaleBlock, k);
    TW_UNROLL
    for (int i = 0; i < 4; ++i)
      acc[i][j / 4][j % 4] = fused_multiply_add(part[i][j / 4][j % 4] * row_scales[i], scale, acc[i][j / 4][j % 4]);
  }
}

/// The clamp chain's second pass starts from the first's accumulators. It reads only the cells that this tile writes.
template <class Acc>
TW_FN Accumulators<Acc> resume(const TW_THREAD GemmParams& params, int64_t batch, Span rows, Span cols,
                               LaneCoord coord) {
  const MatrixRef out = params.epilogue.out;
  Accumulators<Acc> acc;
  TW_UNROLL
  for (int vec = 0; vec < 8; ++vec) {
    const int64_t row = rows.first + RowFragmentLayout<1, 1>::row(coord, vec / 2);
    const int64_t col = cols.first + ColumnFragmentLayout<1, 1>::row(coord, vec % 2 * 4);
    const Words<4> bits =
        gather_words<4, 4>(static_cast<const TW_GLOBAL uint32_t*>(out.data) + offset_of(out, batch, row, col),
                           out.col_stride, 0, row < rows.end ? at_most(cols.end - col, 4) : 0);
    TW_UNROLL
    for (int c = 0; c < 4; ++c) acc[vec / 2][vec % 2][c] = bit_cast<Acc>(bits.word[c]);
  }
  return acc;
}

/// The accumulators rotate through the first vector's registers, so that the epilogue is compiled once and not eight
/// times.
template <class Epilogue, class Acc>
TW_DEVICE void finish(const TW_THREAD GemmParams& params, const TW_THREAD Assignment& work, Accumulators<Acc> acc,
                      Span rows, Span cols, LaneCoord coord) {
  TW_NO_UNROLL
  for (int h = 0; h < (params.gated ? 1 : 2); ++h) {
    const int64_t col = cols.first + ColumnFragmentLayout<1, 1>::row(coord, 4 * h);
    const int count = at_most(cols.end - col, 4);
    const auto columns = Epilogue::template columns<4>(params.epilogue, work.batch, col, count);
    TW_NO_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int64_t row = rows.first + RowFragmentLayout<1, 1>::row(coord, i);
      const Array<Acc, 4> second = acc[0][1];
      if (row < rows.end && count > 0) deliver<Epilogue>(params, work, columns, row, col, count, acc[0][0], second);
      TW_UNROLL
      for (int next = 1; next < 4; ++next) acc[next - 1] = acc[next];
      acc[3][0] = second;
    }
  }
}

template <class Parts>
TW_DEVICE void body(const TW_THREAD GemmParams& params, ThreadId id) {
  using Op = typename Parts::Op;
  using Acc = typename Op::Acc;
  const Assignment work = find_work(params, id.block);
  if (!work.exists) return;
  const auto group = static_cast<int>(id.local / kLanes);
  const LaneCoord coord = Op::lane_coord(static_cast<int>(id.local % kLanes));
  const int block_cols = params.gated ? kHalfCols : kBlock;
  Span rows = params.clamped ? tile_span(work.tile.row, kTile, params.m, true)
                             : Span{work.first_row, lesser(work.first_row + kTile, work.end_row)};
  Span cols = tile_span(work.tile.col, 2 * block_cols, params.cols, params.clamped);
  rows.first += group / 2 * kBlock;
  cols.first += group % 2 * block_cols;
  if (rows.first >= rows.end || cols.first >= cols.end) return;

  const Block block{work.batch, rows.first, cols.first, work.k_begin, at_most(work.end_row - rows.first, kBlock)};
  const bool inside = block.rows == kBlock && block.col + block_cols <= params.cols;
  typename Parts::ALoader a(params, block, coord);
  typename Parts::WLoader w(params, block, coord);
  Accumulators<Acc> acc{};
  if constexpr (Parts::kMayResume) {
    if (params.resumes) acc = resume<Acc>(params, work.batch, rows, cols, coord);
  }
  if constexpr (Parts::WLoader::kHasBlockScales) {
    TW_NO_UNROLL
    for (int64_t k = work.k_begin; k < work.k_end; k += kScaleBlock) {
      Accumulators<Acc> part{};
      accumulate<Op>(params, part, a, w, at_most(work.k_end - k, kScaleBlock), /*inside=*/false);
      if constexpr (Parts::ALoader::kHasBlockScales) {
        add_scaled_by_both(params, acc, part, block, coord, k);
      } else {
        add_scaled(params, acc, part, block, coord, k);
      }
    }
  } else {
    accumulate<Op>(params, acc, a, w, work.k_end - work.k_begin, inside);
  }
  finish<typename Parts::Epilogue>(params, work, acc, rows, cols, coord);
}

}  // namespace tilewright::direct
