// How a matrix product is cut into tasks: a pure function of the problem, the vector width and the thread count.
#pragma once

#include "cpu/kernels.hpp"

namespace tilewright::cpu {

struct Tiling {
  int rows = 0, cols = 0;     ///< These are the output's extents in a whole tile.
  bool packs_weights = true;  ///< If this is false, A is packed and the weights are broadcast.

  [[nodiscard]] int64_t count(const GemmProblem& problem) const;
  [[nodiscard]] Tile tile(const GemmProblem& problem, int64_t index) const;
};

Tiling blocked_tiling(const GemmProblem& problem, const Kernels& kernels, int threads);
Tiling amx_patch_tiling(const GemmProblem& problem, int threads);
Tiling stream_tiling(const GemmProblem& problem, int threads);

}  // namespace tilewright::cpu
