#include "cpu/filter_blocks.hpp"

#include <algorithm>

#include "cpu/tasks.hpp"

namespace tilewright::cpu {
namespace {

constexpr int64_t kLeastRows = 48;  ///< Fewer would not repay loading the filters.

double cycles_of_row(const GemmProblem& problem, const Kernels& kernels, int64_t filters) {
  return static_cast<double>(ceil_div(filters, kernels.lanes) * (problem.k + 8)) / 2;
}

/// A block stays in L2, and is narrower if the threads would otherwise have too few tasks.
int64_t most_filters(const GemmProblem& problem, const Kernels& kernels) {
  constexpr int kWeightWords = 64 * 1024;
  const int panel = kernels.lanes * kernels.panel_vectors;
  const int threads =
      threads_for(cycles_of_row(problem, kernels, problem.n) * static_cast<double>(problem.batch * problem.m));
  const int64_t cuts = threads == 1 ? 1 : ceil_div(int64_t{2} * threads, ceil_div(problem.m, kLeastRows));
  const int64_t share = round_up(ceil_div(problem.batch * problem.n, cuts), panel);
  return std::clamp<int64_t>(lesser(share, kWeightWords / problem.k / panel * panel), panel, kMaxPackedLines);
}

}  // namespace

void run_blocks_of_rows(int64_t blocks, int64_t rows, double cycles,
                        const std::function<void(int64_t, int64_t, int64_t)>& task) {
  // Rows are counted block by block, so that a range seldom loads two blocks' filters.
  const int64_t units = ceil_div(rows, kLeastRows);
  run_ranges(blocks * units, cycles * static_cast<double>(lesser(rows, kLeastRows)), [&](int64_t first, int64_t last) {
    for (int64_t block = first / units; block * units < last; ++block) {
      const int64_t start = block * units;
      task(block, greater<int64_t>(first - start, 0) * kLeastRows, lesser((last - start) * kLeastRows, rows));
    }
  });
}

void run_filter_blocks(const GemmProblem& problem, const Kernels& kernels, decltype(Kernels::patch) kernel) {
  const int64_t most = most_filters(problem, kernels);
  const int64_t even = ceil_div(problem.n, ceil_div(problem.n, most));
  const int64_t filters = lesser(problem.n, round_up(even, kernels.lanes * kernels.panel_vectors));
  const int64_t across = ceil_div(problem.n, filters);
  // Neighbouring groups of a convolution share cache lines of the image and of the output.
  const bool joins = problem.is_conv && problem.n % kernels.lanes == 0 && groups_adjoin(problem);
  const int64_t groups =
      joins ? std::clamp<int64_t>(lesser(most / problem.n, kMaxIndirectDepth / problem.k), 1, problem.batch) : 1;
  const auto task = [&](int64_t index, int64_t first, int64_t last) {
    const int64_t group = index / across * groups;
    const int64_t filter = index % across * filters;
    const FilterBlock block{group, filter, static_cast<int>(lesser(groups, problem.batch - group)),
                            static_cast<int>(lesser(filters, problem.n - filter))};
    kernel(problem, block, first, last, scratch());
  };
  run_blocks_of_rows(ceil_div(problem.batch, groups) * across, problem.m,
                     cycles_of_row(problem, kernels, groups * filters), task);
}

}  // namespace tilewright::cpu
