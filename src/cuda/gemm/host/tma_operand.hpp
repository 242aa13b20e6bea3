// The tables with which the TMA loaders walk each kind of operand. All but packed weights land with the 128-byte
// swizzle.
#pragma once

#include "core/problem.hpp"
#include "cuda/gemm/loader/params.hpp"

namespace tilewright::cuda {

struct TmaTiling {
  int rows;     ///< A tile has this many of the operand's rows.
  int parts;    ///< This many CTAs share the tile, and each loads one part.
  int tile_k;   ///< A k-tile has this many elements of k.
  int k_atoms;  ///< They fill this many swizzle atoms.
};

/// The matrix has `extent` rows, each dense along k.
TmaOperand k_major_operand(const GemmProblem& problem, const MatrixRef& matrix, int64_t extent,
                           const TmaTiling& tiling);

/// The matrix is dense along its `extent` rows instead.
TmaOperand transposed_operand(const GemmProblem& problem, const MatrixRef& matrix, int64_t extent,
                              const TmaTiling& tiling);

/// The map interleaves the gate and up rows of a dense weight, so it needs no repacking.
TmaOperand gated_operand(const GemmProblem& problem, const TmaTiling& tiling);

/// Blocks of the `fragments` layout are copied as they lie.
TmaOperand packed_operand(const PackedRef& packed, const TmaTiling& tiling);

/// For wgmma to read E4M3 blocks itself, those with the same k must lie together. Two CTAs that share a tile load one
/// of a k-tile's two blocks each.
TmaOperand packed_fp8_operand(const PackedRef& packed, const TmaTiling& tiling);

/// The words land `offset` bytes into a stage.
GroupWordsOperand group_words_operand(const PackedRef& packed, const TmaTiling& tiling, int offset);

/// A filter's taps have an axis of their own, so that a short last k-tile reads zeros and not the next tap.
TmaOperand filter_operand(const GemmProblem& problem, const TmaTiling& tiling);

TmaOperand im2col_operand(const GemmProblem& problem, const TmaTiling& tiling);

Im2colParams im2col_params(const GemmProblem& problem, int64_t k_tiles_per_tap);

}  // namespace tilewright::cuda
