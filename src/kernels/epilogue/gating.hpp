// A gated weight's rows are [gate; up]. Tensor-core kernels alternate the two halves in runs of eight rows, because one
// thread then holds both accumulators of an output.
#pragma once

#include "kernels/common/portable.hpp"

namespace tilewright::gating {

TW_CONSTANT int kRows = 8;          ///< This many gate rows are followed by their up rows.
TW_CONSTANT int kPair = 2 * kRows;  ///< The pattern repeats after this many rows.

/// The rows of the interleaved form, in which each half is padded to whole runs.
template <class Index>
TW_FN constexpr Index padded_rows(Index n) {
  return round_up(n, kPair);
}

/// Where a row lies in the interleaved form. The up rows start at `middle`.
template <class Index>
TW_FN constexpr Index interleave(Index row, Index middle) {
  const Index within = row < middle ? row : row - middle;
  return (within / kRows * kPair) + (row < middle ? 0 : kRows) + (within % kRows);
}

/// The output column to which a row of the interleaved form belongs. It is `middle` or more for padding.
template <class Index>
TW_FN constexpr Index column_of(Index stored) {
  return (stored / kPair * kRows) + (stored % kRows);
}

/// The inverse of `interleave`.
template <class Index>
TW_FN constexpr Index deinterleave(Index stored, Index middle) {
  return column_of(stored) + (stored % kPair < kRows ? 0 : middle);
}

}  // namespace tilewright::gating
