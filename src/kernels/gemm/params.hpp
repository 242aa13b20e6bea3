// One launch of the `direct` or `pingpong` body, and each block's share of it.
#pragma once

#include "kernels/epilogue/stock.hpp"
#include "kernels/formats/layout.hpp"
#include "kernels/gemm/morton.hpp"

namespace tilewright {

/// Which loaders a kernel has.
enum class GemmSource : unsigned char {
  dense,
  conv,
  aligned_conv,  ///< no 16-byte run crosses a filter tap, and each is aligned
  packed,
  block_scaled,  ///< packed, with or without 128 x 128 scales
  dense_blocks,  ///< dense, with block scales on both operands
};

struct GemmParams {
  MatrixRef a, w;
  PackedRef packed;
  ConvGeometry conv;
  EpilogueParams epilogue;
  MortonGrid grid;
  int64_t first_block = 0;  ///< of this launch, where one launch cannot hold all
  int64_t batch = 1, m = 0;
  int64_t cols = 0;  ///< of the output
  int64_t k_begin = 0, k_end = 0, k_per_split = 0;
  bool gated = false;    ///< a tile's second half of weight rows are the `up` partners of its first
  bool raw = false;      ///< store the sums' bits in epilogue.out, with one batch entry for each split and batch entry
  bool clamped = false;  ///< `direct`: the last tile of each axis slides back inside the matrix
  bool resumes = false;  ///< `direct`: the sums start from epilogue.out
  bool a_vectors = false;  ///< rows are dense and start on 16-byte boundaries
  bool w_vectors = false;
  MatrixRef a_block_scales, w_block_scales;
};

struct Assignment {
  TileIndex tile;
  int64_t batch;
  int64_t slice;  ///< split * batches + batch
  int64_t k_begin, k_end;
  bool exists;
};

TW_FN Assignment find_work(const TW_THREAD GemmParams& params, uint32_t block) {
  const int64_t index = params.first_block + block;
  const int32_t tile_bits = params.grid.row_bits + params.grid.col_bits;
  const int64_t slice = index >> tile_bits;
  const TileIndex tile = morton_tile(params.grid, static_cast<uint64_t>(index - (slice << tile_bits)));
  const int64_t split = params.batch == 1 ? slice : slice / params.batch;
  const int64_t k_begin = params.k_begin + (split * params.k_per_split);
  return {tile,
          slice - (split * params.batch),
          slice,
          k_begin,
          lesser(params.k_end, k_begin + params.k_per_split),
          tile.row < params.grid.rows && tile.col < params.grid.cols};
}

/// How far the second half of a tile's weight rows lies from the first, which is `lines` long.
TW_FN int64_t second_half_offset(const TW_THREAD GemmParams& params, int lines) {
  return params.gated ? params.epilogue.up_offset : lines;
}

/// `amount`, kept within [0, limit].
TW_FN int at_most(int64_t amount, int limit) {
  return static_cast<int>(greater<int64_t>(0, lesser<int64_t>(amount, limit)));
}

/// Sends a run of sums through the epilogue, or stores it as it is.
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
