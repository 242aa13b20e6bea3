#include "cpu/tiling.hpp"

#include <limits>

namespace tilewright::cpu {
namespace {

/// One side of the output, and the cycles that it takes to fetch a word of its operand.
struct Side {
  int64_t extent;
  int lines_each;  ///< This is 2 where an output column has a gate row and an up row.
  double to_pack, to_broadcast;
};

Side side_of(int64_t extent, int lines_each, const MatrixRef& matrix, bool contiguous) {
  if (contiguous || matrix.col_stride == 1) return {extent, lines_each, 0.8, 0.25};
  if (matrix.row_stride != 1) return {extent, lines_each, 3.0, 2.5};
  return {extent, lines_each, lines_each == 1 ? 0.5 : 3.0, matrix.dtype == DType::f32 ? 0.8 : 2.5};
}

/// Threads never run quite level, so part of a task is spent waiting for the last.
double rounds_of(int64_t tasks, int threads) {
  return static_cast<double>(ceil_div(tasks, threads)) + (threads > 1 ? 0.25 : 0.0);
}

struct Cut {
  int packed = 0, broadcast = 0;
  double cycles = std::numeric_limits<double>::infinity();
};

Cut best_cut(const GemmProblem& problem, Side packed, Side broadcast, const Kernels& kernels, int threads,
             double cycles_per_sum) {
  const int panel = kernels.lanes * kernels.panel_vectors;
  const MmaFacts& mma = kernels.mma;
  const double depth = static_cast<double>(problem.k) / mma.per_word;
  Cut best;
  for (int most = kMaxPackedLines; most >= panel; most /= 2) {
    const int64_t even = ceil_div(packed.extent, ceil_div(packed.extent * packed.lines_each, most));
    const int64_t width = lesser(packed.extent, round_up(even, panel / packed.lines_each));
    const int64_t lanes = round_up(width * packed.lines_each, kernels.lanes);
    const int64_t across = problem.batch * ceil_div(packed.extent, width);
    const int64_t tallest = lesser<int64_t>(kMaxLines, kAccumulatorWords / lanes) / mma.strip_lines * mma.strip_lines;
    const int64_t fewest = ceil_div(broadcast.extent * broadcast.lines_each, tallest);
    for (int64_t down = fewest; down <= fewest + (4 * (threads - 1)); ++down) {
      const int64_t height =
          lesser(broadcast.extent, round_up(ceil_div(broadcast.extent, down), mma.strip_lines / broadcast.lines_each));
      const auto lines = static_cast<double>(round_up(height * broadcast.lines_each, mma.strip_lines / 2));
      const auto wide = static_cast<double>(lanes);
      // A panel of one vector has too few sums to reach the full rate.
      const double multiply = lines * greater(wide / kernels.lanes, 1.6) / mma.vectors_per_cycle;
      const double task = (depth * (multiply + (wide * packed.to_pack) + (lines * broadcast.to_broadcast))) +
                          (lines * wide * cycles_per_sum);
      const double rounds = rounds_of(across * ceil_div(broadcast.extent, height), threads);
      if (rounds * task < best.cycles) best = {static_cast<int>(width), static_cast<int>(height), rounds * task};
    }
  }
  return best;
}

}  // namespace

int64_t Tiling::count(const GemmProblem& problem) const {
  return problem.batch * ceil_div(problem.m, rows) * ceil_div(problem.out_cols(), cols);
}

Tile Tiling::tile(const GemmProblem& problem, int64_t index) const {
  const int64_t down = ceil_div(problem.m, rows);
  const int64_t across = ceil_div(problem.out_cols(), cols);
  const int64_t row = index / across % down * rows;
  const int64_t col = index % across * cols;
  return {.batch = index / across / down,
          .row = row,
          .col = col,
          .rows = static_cast<int>(lesser<int64_t>(rows, problem.m - row)),
          .cols = static_cast<int>(lesser<int64_t>(cols, problem.out_cols() - col))};
}

Tiling blocked_tiling(const GemmProblem& problem, const Kernels& kernels, int threads) {
  const Side a = side_of(problem.m, 1, problem.a, problem.is_conv);
  const Side w = side_of(problem.out_cols(), problem.gated() ? 2 : 1, problem.w, problem.is_packed);
  const Cut plain = best_cut(problem, w, a, kernels, threads, 0.5);
  const Cut swapped = best_cut(problem, a, w, kernels, threads, 1.0);  // Its accumulators must be transposed.
  if (swapped.cycles < plain.cycles) return {.rows = swapped.packed, .cols = swapped.broadcast, .packs_weights = false};
  return {.rows = plain.broadcast, .cols = plain.packed, .packs_weights = true};
}

Tiling amx_patch_tiling(const GemmProblem& problem, int threads) {
  constexpr int kPanel = 2 * kAmxSide;
  constexpr int64_t kMostRows = 1 << 24;
  // These are cycles: to pack a word of a filter, to copy a word of the image, and to finish a sum.
  constexpr double kToPack = 0.8, kToCopy = 0.6, kToFinish = 0.4;
  const int64_t words = amx_patch_steps(problem.conv) * kAmxSide;
  const int64_t widest = lesser<int64_t>(kMaxPackedLines, kAccumulatorWords / words / kPanel * kPanel);
  const int64_t line = lesser<int64_t>(problem.conv.out_width, kMostRows);
  Tiling best;
  double least = std::numeric_limits<double>::infinity();
  for (int64_t most = widest; most > 0; most -= kPanel) {
    const int64_t cols = lesser(problem.n, round_up(ceil_div(problem.n, ceil_div(problem.n, most)), kPanel));
    const auto wide = static_cast<double>(round_up(cols, kAmxSide));
    const double each_row = (wide * ((static_cast<double>(words) / (kAmxSide * kAmxSide)) + kToFinish)) +
                            (kToCopy * problem.conv.channels * problem.conv.filter_depth / 2);
    const int64_t fewest = ceil_div(problem.m, kMostRows);
    for (int64_t down = fewest; down <= fewest + (4 * (threads - 1)); ++down) {
      const int64_t rows = round_up(ceil_div(problem.m, down), problem.m >= down * line ? line : 1);
      const Tiling tiling{.rows = static_cast<int>(rows), .cols = static_cast<int>(cols)};
      const double task = (wide * static_cast<double>(words) * kToPack) + (static_cast<double>(rows) * each_row);
      const double cycles = rounds_of(tiling.count(problem), threads) * task;
      if (cycles < least) best = tiling;
      least = lesser(least, cycles);
    }
  }
  return best;
}

Tiling stream_tiling(const GemmProblem& problem, int threads) {
  // Weights stored as (K, N) are read in runs as wide as a tile, which must therefore be wide.
  const bool across = !problem.is_packed && problem.w.col_stride != 1;
  const int64_t tasks = threads == 1 ? 1 : ceil_div((across ? 1 : 8) * threads, problem.batch);
  const int64_t cols = round_up(ceil_div(problem.out_cols(), tasks), 32);
  return {.rows = kMaxStreamRows, .cols = static_cast<int>(lesser<int64_t>(cols, kMaxLines / 2))};
}

}  // namespace tilewright::cpu
