// What the `direct` and `pingpong` routes share: a back end's kernels, and launches with or without split-K.
#pragma once

#include "core/alignment.hpp"
#include "core/route.hpp"
#include "kernels/gemm/params.hpp"
#include "kernels/gemm/split_k_reduce.hpp"

namespace tilewright::gpu {

/// All that a back end supplies to one body's routes.
struct GemmKernels {
  /// `instance` indexes the body's catalogue.
  void (*multiply)(int instance, const GemmParams&, uint32_t blocks, const LaunchContext&);
  void (*reduce)(const reduce::Params&, bool integer_acc, const LaunchContext&);
};

struct Tiling {
  int instance = 0;
  int rows = 0, lines = 0;  ///< These are the extents along M and N. Released programs spell them this way.
  int64_t k_unit = 1;       ///< Splits start at multiples of this.
  int splits = 0;           ///< With 0 there are no partial results.
};

[[nodiscard]] int64_t tile_count(const GemmProblem& problem, int rows, int cols);

/// At most `limit` splits, of which none is empty.
[[nodiscard]] int split_count(int64_t k, int64_t k_unit, int64_t limit);

[[nodiscard]] size_t partial_bytes(const GemmProblem& problem, int splits);

[[nodiscard]] GemmParams gemm_params(const GemmProblem& problem, const Tiling& tiling);

/// Runs every tile of `slices` splits and batch entries, in as many launches as a grid's limits call for.
void launch_tiles(const GemmKernels& kernels, int instance, GemmParams params, int64_t slices,
                  const LaunchContext& context);

void launch_gemm(const GemmKernels& kernels, const GemmProblem& problem, const Tiling& tiling,
                 const LaunchContext& context);

}  // namespace tilewright::gpu
