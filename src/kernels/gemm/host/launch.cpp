#include "kernels/gemm/host/launch.hpp"

#include "kernels/gemm/host/split_k_reduce.hpp"

namespace tilewright::gpu {
namespace {

/// AMD counts a grid's threads in 32 bits.
constexpr int64_t kMostBlocks = int64_t{1} << 22;

int64_t k_per_split(int64_t k, int64_t k_unit, int64_t splits) {
  return ceil_div(ceil_div(k, k_unit), splits) * k_unit;
}

int64_t row_tiles(const GemmProblem& problem, int rows) {
  return problem.is_grouped() ? group_tile_count(problem.groups, problem.m, rows) : ceil_div(problem.m, rows);
}

}  // namespace

int64_t tile_count(const GemmProblem& problem, int rows, int cols) {
  return problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.n, cols);
}

int split_count(int64_t k, int64_t k_unit, int64_t limit) {
  return k == 0 ? 1 : static_cast<int>(ceil_div(k, k_per_split(k, k_unit, greater<int64_t>(limit, 1))));
}

size_t partial_bytes(const GemmProblem& problem, int splits) {
  return static_cast<size_t>(splits * problem.batch * problem.m * problem.n) * sizeof(float);
}

GemmParams gemm_params(const GemmProblem& problem, const Tiling& tiling) {
  const bool split = tiling.splits > 0;
  return {.a = problem.a,
          .w = problem.w,
          .packed = problem.packed,
          .conv = problem.conv,
          .epilogue = problem.epilogue,
          .grid = morton_grid(row_tiles(problem, tiling.rows), ceil_div(problem.n, tiling.lines)),
          .batch = problem.batch,
          .m = problem.m,
          .cols = split ? problem.n : problem.out_cols(),
          .k_end = problem.k,
          .k_per_split = k_per_split(problem.k, tiling.k_unit, greater(tiling.splits, 1)),
          .gated = !split && problem.gated(),
          .raw = split,
          .a_vectors = has_vector_rows(problem.a, problem.batch, problem.a_rows()),
          .w_vectors = has_vector_rows(problem.w, problem.weight_batch(), problem.n),
          .a_block_scales = problem.a_block_scales,
          .w_block_scales = problem.w_block_scales,
          .groups = problem.groups,
          .tile_rows = tiling.rows};
}

void launch_tiles(const GemmKernels& kernels, int instance, GemmParams params, int64_t slices,
                  const LaunchContext& context) {
  const int64_t blocks = slices << (params.grid.row_bits + params.grid.col_bits);
  for (; params.first_block < blocks; params.first_block += kMostBlocks) {
    kernels.multiply(instance, params, static_cast<uint32_t>(lesser(blocks - params.first_block, kMostBlocks)),
                     context);
  }
}

void launch_gemm(const GemmKernels& kernels, const GemmProblem& problem, const Tiling& tiling,
                 const LaunchContext& context) {
  GemmParams params = gemm_params(problem, tiling);
  if (tiling.splits == 0) return launch_tiles(kernels, tiling.instance, params, problem.batch, context);
  params.epilogue = {.out = {context.workspace, problem.m * problem.n, problem.n, 1, DType::f32}};
  launch_tiles(kernels, tiling.instance, params, tiling.splits * problem.batch, context);
  kernels.reduce(reduce_params(problem, context.workspace, tiling.splits), problem.a.dtype == DType::i8, context);
}

}  // namespace tilewright::gpu
