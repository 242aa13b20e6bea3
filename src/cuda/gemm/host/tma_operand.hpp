// The tables with which the TMA loaders walk each kind of operand. All but packed and split ones land with the 128-byte
// swizzle.
#pragma once

#include "core/problem.hpp"
#include "cuda/gemm/loader/params.hpp"
#include "cuda/gemm/split_layout.hpp"

namespace tilewright::cuda {

/// TMA rounds fp32 to TF32, unless the operand is said to have this type.
inline constexpr DType kUnroundedF32 = DType::i32;

struct TmaTiling {
  int rows;     ///< A tile has this many of the operand's rows.
  int parts;    ///< This many CTAs share the tile, and each loads one part.
  int tile_k;   ///< A k-tile has this many elements of k.
  int k_atoms;  ///< They fill this many swizzle atoms.
  bool fetches_ahead = false;
};

/// The matrix has `extent` rows, each dense along k.
TmaOperand k_major_operand(const GemmProblem& problem, const MatrixRef& matrix, int64_t extent,
                           const TmaTiling& tiling);

/// A tile of a grouped product's tokens starts at any row, and may read on into the next group.
TmaOperand grouped_rows_operand(const GemmProblem& problem, const TmaTiling& tiling);

/// The matrix is dense along its `extent` rows instead.
TmaOperand transposed_operand(const GemmProblem& problem, const MatrixRef& matrix, int64_t extent,
                              const TmaTiling& tiling);

/// The map interleaves the gate and up rows of a dense weight, so it needs no repacking.
TmaOperand gated_operand(const GemmProblem& problem, const TmaTiling& tiling);

/// Blocks of the `fragments` layout are copied as they lie.
TmaOperand packed_operand(const GemmProblem& problem, const TmaTiling& tiling);

/// For wgmma to read E4M3 blocks itself, those with the same k must lie together. Two CTAs that share a tile load one
/// of a k-tile's two blocks each.
TmaOperand packed_fp8_operand(const GemmProblem& problem, const TmaTiling& tiling);

/// The words land `offset` bytes into a stage.
GroupWordsOperand group_words_operand(const GemmProblem& problem, const TmaTiling& tiling, int offset);

/// A filter's taps have an axis of their own, so that a short last k-tile reads zeros and not the next tap.
TmaOperand filter_operand(const GemmProblem& problem, const TmaTiling& tiling);

/// The split copy of an fp32 operand is loaded as it lies.
TmaOperand split_parts_operand(const split::Shape& shape, const void* data, const TmaTiling& tiling);

TmaOperand im2col_operand(const GemmProblem& problem, const TmaTiling& tiling);

Im2colParams im2col_params(const GemmProblem& problem, int64_t k_tiles_per_tap);

}  // namespace tilewright::cuda
