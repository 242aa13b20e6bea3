// An epilogue subtile is the part of the output that one warp finishes at a time. This file moves it to and from
// memory.
#pragma once

#include "cuda/gemm/sm90/params.hpp"
#include "cuda/gemm/sm90/tile.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/tma.cuh"
#include "kernels/common/ptx_math.cuh"

namespace tilewright::cuda::sm90 {

/// Where a subtile lies in the output.
struct SubtileCoord {
  int out_batch, row, col;
  int rows, cols;      ///< This many remain before the output ends, or before the tile does along N.
  int n_tile, within;  ///< The subtile starts `within` of the output's rows or columns into this tile along N.
};

/// A warp's shared memory for output. It holds a few store stages, which the warp uses in rotation.
struct StoreStaging {
  uint32_t address;
  uint32_t stores = 0;
};

/// A subtile is a grid of 8 x 8 matrices, and each thread holds two neighbouring values of each. If the tile swaps A
/// and B, the subtile is transposed on its way out.
template <Tile T, bool Gated>
struct EpiSubtile {
  static constexpr bool kTransposed = T.swap_ab();
  static constexpr int kRows = kTransposed ? T.subtile_n() : 16;
  static constexpr int kCols = (kTransposed ? 16 : T.subtile_n()) / (Gated ? 2 : 1);
  static constexpr int kPairs = kRows * kCols / 64;
  static constexpr int kBytes = kRows * kCols * 2;
  static constexpr int kStoreStages = T.store_bytes_per_warp() / kBytes;

  using Values = float[2 * kPairs];
  using Pairs = uint32_t[kPairs];

  static TW_DEVICE int first_along_n(const OutputParams& output, int n_tile) {
    return T.grouped() && kTransposed ? n_tile : n_tile * output.tile_span;
  }

  /// `m` and `within` count accumulators, of which a gated activation makes half as many outputs. The rows end at
  /// `rows`.
  static TW_DEVICE SubtileCoord coord(const OutputParams& output, int out_batch, int m, int n_tile, int within,
                                      int rows) {
    if constexpr (Gated) (kTransposed ? m : within) /= 2;
    const int n = first_along_n(output, n_tile) + within;
    const int n_left = lesser((kTransposed ? rows : output.cols) - n, output.tile_span - within);
    if constexpr (kTransposed) return {out_batch, n, m, n_left, output.cols - m, n_tile, within};
    return {out_batch, m, n, rows - m, n_left, n_tile, within};
  }

  static TW_DEVICE int lane() { return static_cast<int>(ptx::opaque(threadIdx.x) % 32); }
  static TW_DEVICE constexpr int matrix_row(int matrix) {
    return 8 * (kTransposed ? matrix / (kCols / 8) : matrix % 2);
  }
  static TW_DEVICE constexpr int matrix_col(int matrix) {
    return 8 * (kTransposed ? matrix % (kCols / 8) : matrix / 2);
  }

  /// Calls visit(index, element of `matrix`) for every `Stride`-th of this thread's values that lies inside the output.
  template <class Element, int Stride, class Visit>
  static TW_DEVICE void for_each(const MatrixRef& matrix, SubtileCoord at, Visit visit) {
    const int row = kTransposed ? lane() % 4 * 2 : lane() / 4;
    const int col = kTransposed ? lane() / 4 : lane() % 4 * 2;
    const int64_t row_stride = ptx::opaque(matrix.row_stride);
    auto* const first = static_cast<Element*>(matrix.data) + (at.out_batch * matrix.batch_stride) +
                        ((at.row + row) * row_stride) + at.col + col;
    TW_UNROLL
    for (int i = 0; i < 2 * kPairs; i += Stride) {
      const int down = matrix_row(i / 2) + (kTransposed ? i % 2 : 0);
      const int right = matrix_col(i / 2) + (kTransposed ? 0 : i % 2);
      if (down < at.rows - row && right < at.cols - col) visit(i, first[(down * row_stride) + right]);
    }
  }

  /// All loads are issued before any is used.
  static TW_DEVICE void add_residual(const OutputParams& output, SubtileCoord at, Values& values) {
    const MatrixRef& residual = output.epilogue.residual;
    if (residual.dtype == DType::f32) {
      for_each<float, 1>(residual, at, [&](int i, float element) { values[i] += element; });
      return;
    }
    Pairs pairs = {};
    if (!kTransposed && output.residual_paired) {
      for_each<uint16_t, 2>(residual, at,
                            [&](int i, uint16_t& element) { pairs[i / 2] = reinterpret_cast<uint32_t&>(element); });
    } else {
      for_each<uint16_t, 1>(residual, at, [&](int i, uint32_t element) { pairs[i / 2] |= element << (i % 2 * 16); });
    }
    TW_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      const auto bits = static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16));
      values[i] += residual.dtype == DType::bf16 ? from_bf16(bits) : from_f16(bits);
    }
  }

  static TW_DEVICE void pack(DType dtype, const Values& values, Pairs& pairs) {
    if (dtype == DType::bf16) {
      TW_UNROLL
      for (int i = 0; i < kPairs; ++i) pairs[i] = ptx::cvt_bf16x2_f32(values[2 * i], values[(2 * i) + 1]);
    } else {
      TW_UNROLL
      for (int i = 0; i < kPairs; ++i) pairs[i] = ptx::cvt_f16x2_f32(values[2 * i], values[(2 * i) + 1]);
    }
  }

  /// This applies the swizzle that TMA has for rows of this length.
  static TW_DEVICE uint32_t swizzled(int row, int col) {
    const uint32_t offset = ((row * kCols) + col) * 2;
    return offset ^ ((offset >> 3) & ((kCols * 2) - 16));
  }

  static TW_DEVICE void stage(uint32_t buffer, const Pairs& pairs) {
    const auto line = static_cast<int>(threadIdx.x % 32);
    const uint32_t own = buffer + ptx::opaque(swizzled(matrix_row(line / 8) + (line % 8), matrix_col(line / 8)));
    TW_UNROLL
    for (int i = 0; i < kPairs; i += 4)
      ptx::stmatrix_x4<kTransposed>(own ^ (((matrix_row(i) * kCols) + matrix_col(i)) * 2), &pairs[i]);
  }

  static TW_DEVICE void store_by_tma(const OutputParams& output, SubtileCoord at, const Pairs& pairs,
                                     StoreStaging& staging) {
    // A subtile that starts within the least width needs no test at run time.
    const bool always_used = at.within < T.min_n() / (Gated ? 2 : 1);
    if (!always_used && at.within >= output.tile_span) return;
    const uint32_t buffer = staging.address + (staging.stores++ % kStoreStages * kBytes);
    ptx::tma_store_wait_read<kStoreStages - 1>();
    __syncwarp();
    stage(buffer, pairs);
    ptx::fence_proxy_async();
    __syncwarp();
    const bool clipped = T.min_n() < T.n && at.n_tile < output.clipped_tiles;
    const int n = at.within + (clipped ? 0 : first_along_n(output, at.n_tile));
    const int4 box{kTransposed ? at.col : n, kTransposed ? n : at.row, clipped ? at.n_tile : 0, at.out_batch};
    if (ptx::elect_sync()) ptx::tma_store(clipped ? &output.tile_map : &output.map, box, buffer);
  }

  /// This is for 16-bit outputs that TMA cannot address or clip. Staging them gives neighbouring lanes neighbouring
  /// columns.
  static TW_DEVICE void store_by_lanes(const OutputParams& output, SubtileCoord at, const Pairs& pairs,
                                       uint32_t buffer) {
    __syncwarp();
    stage(buffer, pairs);
    __syncwarp();
    constexpr int kAcross = lesser(kCols, 32);
    const MatrixRef& out = output.epilogue.out;
    const int col = lane() % kAcross;
    const int rows = lesser(kRows, at.rows);
    int row = lane() / kAcross;
    auto* target = static_cast<uint16_t*>(out.data) + offset_of(out, at.out_batch, at.row + row, 0) + at.col + col;
#pragma unroll 4
    for (; row < rows; row += 32 / kAcross, target += 32 / kAcross * out.row_stride) {
      TW_UNROLL
      for (int right = 0; right < kCols; right += kAcross) {
        const uint16_t bits = ptx::shared_at<uint16_t>(buffer + swizzled(row, col + right));
        if (col + right < at.cols) target[right] = bits;
      }
    }
  }

  static TW_DEVICE void store_floats(const OutputParams& output, SubtileCoord at, const Values& values) {
    if (!kTransposed && output.paired) {
      for_each<float, 2>(output.epilogue.out, at, [&](int i, float& element) {
        reinterpret_cast<float2&>(element) = {values[i], values[i + 1]};
      });
    } else {
      for_each<float, 1>(output.epilogue.out, at, [&](int i, float& element) { element = values[i]; });
    }
  }

  static TW_DEVICE void store(const OutputParams& output, SubtileCoord at, const Values& values,
                              StoreStaging& staging) {
    const MatrixRef& out = output.epilogue.out;
    if (out.dtype == DType::f32) {
      store_floats(output, at, values);
      return;
    }
    Pairs pairs;
    pack(out.dtype, values, pairs);
    if constexpr (kStoreStages == 0 || kPairs % 4 != 0) {
      for_each<uint16_t, 1>(
          out, at, [&](int i, uint16_t& element) { element = static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16)); });
    } else if (output.by_tma && (!T.grouped() || at.rows >= kRows)) {
      store_by_tma(output, at, pairs, staging);
    } else {
      if constexpr (T.grouped()) ptx::tma_store_wait_read<0>();
      store_by_lanes(output, at, pairs, staging.address);
    }
  }
};

}  // namespace tilewright::cuda::sm90
