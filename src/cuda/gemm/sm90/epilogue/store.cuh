// A piece is the part of the output that one warp finishes at a time. This file moves pieces to and from memory.
#pragma once

#include "cuda/gemm/sm90/params.hpp"
#include "cuda/gemm/sm90/tile.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/ptx/scalar.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/tma.cuh"

namespace tilewright::hopper {

struct SubtileCoord {
  int plane, row, col;
  int rows, cols;    ///< from here to the end of the output, and of the tile along Q
  int tile, within;  ///< along Q
};

/// A piece is a grid of 8x8 matrices, and each thread holds two neighbouring values of each.
template <Tile T, bool Gated>
struct EpiSubtile {
  static constexpr bool kTransposed = T.swapped();
  static constexpr int kRows = kTransposed ? T.chunk() : 16;
  static constexpr int kCols = (kTransposed ? 16 : T.chunk()) / (Gated ? 2 : 1);
  static constexpr int kPairs = kRows * kCols / 64;
  static constexpr int kBytes = kRows * kCols * 2;
  static constexpr int kSlabs = T.staging_bytes() / kBytes;  ///< pieces that a warp can stage at once

  using Values = float[2 * kPairs];
  using Pairs = uint32_t[kPairs];

  /// From the position along P, and that along Q `within` a tile.
  static TW_DEVICE SubtileCoord corner(const OutputParams& output, int plane, int p, int tile, int within) {
    if constexpr (Gated) (kTransposed ? p : within) /= 2;
    const int q = (tile * output.span) + within;
    const int q_left = lesser((kTransposed ? output.rows : output.cols) - q, output.span - within);
    if constexpr (kTransposed) return {plane, q, p, q_left, output.cols - p, tile, within};
    return {plane, p, q, output.rows - p, q_left, tile, within};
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
    auto* const first = static_cast<Element*>(matrix.data) + (at.plane * matrix.batch_stride) +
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

  /// TMA's swizzle for rows of this length.
  static TW_DEVICE uint32_t swizzled(int row, int col) {
    const uint32_t offset = ((row * kCols) + col) * 2;
    return offset ^ ((offset >> 3) & ((kCols * 2) - 16));
  }

  static TW_DEVICE void stage(uint32_t slab, const Pairs& pairs) {
    const auto line = static_cast<int>(threadIdx.x % 32);
    const uint32_t own = slab + ptx::opaque(swizzled(matrix_row(line / 8) + (line % 8), matrix_col(line / 8)));
    TW_UNROLL
    for (int i = 0; i < kPairs; i += 4)
      ptx::stmatrix_x4<kTransposed>(own ^ (((matrix_row(i) * kCols) + matrix_col(i)) * 2), &pairs[i]);
  }

  /// `turn` counts this warp's stores, which use its slabs in rotation.
  static TW_DEVICE void store_by_tma(const OutputParams& output, SubtileCoord at, const Pairs& pairs, uint32_t staging,
                                     uint32_t& turn) {
    if (at.within >= T.narrowest() / (Gated ? 2 : 1) && at.within >= output.span) return;
    const uint32_t slab = staging + (turn++ % kSlabs * kBytes);
    ptx::tma_store_wait_read<kSlabs - 1>();
    __syncwarp();
    stage(slab, pairs);
    ptx::fence_proxy_async();
    __syncwarp();
    const bool clipped = T.narrowest() < T.width && at.tile < output.clipped_tiles;
    const int q = at.within + (clipped ? 0 : at.tile * output.span);
    const int4 box{kTransposed ? at.col : q, kTransposed ? q : at.row, clipped ? at.tile : 0, at.plane};
    if (ptx::elect_sync()) ptx::tma_store(clipped ? &output.tile_map : &output.map, box, slab);
  }

  /// For 16-bit outputs that TMA cannot address: passing through a slab gives neighbouring lanes neighbouring columns.
  static TW_DEVICE void store_by_lanes(const OutputParams& output, SubtileCoord at, const Pairs& pairs, uint32_t slab) {
    __syncwarp();
    stage(slab, pairs);
    __syncwarp();
    constexpr int kAcross = lesser(kCols, 32);
    const MatrixRef& out = output.epilogue.out;
    const int col = lane() % kAcross;
    const int rows = lesser(kRows, at.rows);
    int row = lane() / kAcross;
    auto* target = static_cast<uint16_t*>(out.data) + offset_of(out, at.plane, at.row + row, 0) + at.col + col;
#pragma unroll 4
    for (; row < rows; row += 32 / kAcross, target += 32 / kAcross * out.row_stride) {
      TW_UNROLL
      for (int right = 0; right < kCols; right += kAcross) {
        const uint16_t bits = ptx::shared_at<uint16_t>(slab + swizzled(row, col + right));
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

  static TW_DEVICE void store(const OutputParams& output, SubtileCoord at, const Values& values, uint32_t staging,
                              uint32_t& turn) {
    const MatrixRef& out = output.epilogue.out;
    if (out.dtype == DType::f32) {
      store_floats(output, at, values);
      return;
    }
    Pairs pairs;
    pack(out.dtype, values, pairs);
    if constexpr (kSlabs == 0 || kPairs % 4 != 0) {
      for_each<uint16_t, 1>(
          out, at, [&](int i, uint16_t& element) { element = static_cast<uint16_t>(pairs[i / 2] >> (i % 2 * 16)); });
    } else if (output.by_tma) {
      store_by_tma(output, at, pairs, staging, turn);
    } else {
      store_by_lanes(output, at, pairs, staging);
    }
  }
};

}  // namespace tilewright::hopper
