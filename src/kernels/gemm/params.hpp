// One launch of the `direct` or `pingpong` body, and each block's share of it.
#pragma once

#include "kernels/epilogue/stock.hpp"
#include "kernels/experts/groups.hpp"
#include "kernels/formats/layout.hpp"
#include "kernels/gemm/morton.hpp"

namespace tilewright {

/// Which loaders a kernel has.
enum class GemmSource : unsigned char {
  dense,
  conv,
  aligned_conv,  ///< Every 16-byte vector is aligned, and none crosses a filter tap.
  packed,
  block_scaled,  ///< The weight is packed, with or without 128 x 128 scales.
  dense_blocks,  ///< Both operands are dense and have block scales.
};

struct GemmParams {
  MatrixRef a, w;
  PackedRef packed;
  ConvGeometry conv;
  EpilogueParams epilogue;
  MortonGrid grid;
  int64_t first_block = 0;  ///< This is not 0 where the grid needs several launches.
  int64_t batch = 1, m = 0;
  int64_t cols = 0;  ///< This counts the output's columns.
  int64_t k_begin = 0, k_end = 0, k_per_split = 0;
  bool gated = false;      ///< A tile's second half of weight rows are the `up` partners of its first.
  bool raw = false;        ///< The accumulators' bits go to epilogue.out, one batch entry for each slice.
  bool clamped = false;    ///< In `direct`, the last tile of each axis slides back inside the matrix.
  bool resumes = false;    ///< In `direct`, the accumulators start from epilogue.out.
  bool a_vectors = false;  ///< The rows of A are dense and start on 16-byte boundaries.
  bool w_vectors = false;
  MatrixRef a_block_scales, w_block_scales;
  RowGroups groups;
  int32_t tile_rows = 0;
};

struct Assignment {
  TileIndex tile;
  int64_t batch;  ///< With groups of rows, this is the expert.
  int64_t slice;  ///< This is split * batches + batch.
  int64_t k_begin, k_end;
  bool exists;
  int64_t first_row, end_row;  ///< The tile starts at the first. Its group, or else the matrix, ends at the second.
};

TW_FN Assignment find_work(const TW_THREAD GemmParams& params, uint32_t block) {
  const int64_t index = params.first_block + block;
  const int32_t tile_bits = params.grid.row_bits + params.grid.col_bits;
  const int64_t slice = index >> tile_bits;
  const TileIndex tile = morton_tile(params.grid, static_cast<uint64_t>(index - (slice << tile_bits)));
  const int64_t split = params.batch == 1 ? slice : slice / params.batch;
  const int64_t k_begin = params.k_begin + (split * params.k_per_split);
  Assignment work{tile,
                  slice - (split * params.batch),
                  slice,
                  k_begin,
                  lesser(params.k_end, k_begin + params.k_per_split),
                  tile.row < params.grid.rows && tile.col < params.grid.cols,
                  int64_t{tile.row} * params.tile_rows,
                  params.m};
  if (params.groups.offsets != nullptr && work.exists) {
    const GroupTile group = find_group_tile(params.groups, tile.row, static_cast<uint32_t>(params.tile_rows));
    work.batch = group.expert;
    work.exists = group.first_row < group.end_row;
    work.first_row = group.first_row;
    work.end_row = group.end_row;
  }
  return work;
}

/// The launch as one block sees it: the matrix ends where the block's group does, and the packed weight is its expert.
TW_FN GemmParams narrowed(GemmParams params, const TW_THREAD Assignment& work) {
  params.m = work.end_row;
  params.packed = expert_of(params.packed, work.batch);
  return params;
}

/// How far the second half of a tile's weight rows lies from the first, which is `rows` long.
TW_FN int64_t second_half_offset(const TW_THREAD GemmParams& params, int cols) {
  return params.gated ? params.epilogue.up_offset : cols;
}

/// `amount`, kept within [0, limit].
TW_FN int at_most(int64_t amount, int limit) {
  return static_cast<int>(greater<int64_t>(0, lesser<int64_t>(amount, limit)));
}

/// Sends a vector of accumulators through the epilogue, or stores it as it is.
template <class Epilogue, class Acc, int N, class Columns>
TW_DEVICE void deliver(const TW_THREAD GemmParams& params, const TW_THREAD Assignment& work,
                       const TW_THREAD Columns& columns, int64_t row, int64_t col, int count, Array<Acc, N> acc,
                       Array<Acc, N> up_acc) {
  Words<N> bits;
  Array<float, N> values;
  Array<float, N> up_values;
  TW_UNROLL
  for (int i = 0; i < N; ++i) {
    bits.word[i] = bit_cast<uint32_t>(acc[i]);
    values[i] = static_cast<float>(acc[i]);
    up_values[i] = static_cast<float>(up_acc[i]);
  }
  if (!params.raw) return Epilogue::finish(params.epilogue, columns, work.batch, row, values, up_values);
  const MatrixRef out = params.epilogue.out;
  store_elements<4>(static_cast<TW_GLOBAL uint32_t*>(out.data) + offset_of(out, work.slice, row, col), out.col_stride,
                    count, bits);
}

}  // namespace tilewright
