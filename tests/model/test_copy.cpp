// The GPU copy kernels and their planner, on the host model.
#include <gtest/gtest.h>

#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "kernels/copy/host/plan.hpp"
#include "model/backend.hpp"
#include "model/guarded.hpp"

namespace tilewright::model {
namespace {

using Extents = CopyProblem::Extents;

struct Layout {
  Extents strides{};
  int64_t origin = 0, elements = 1;
};

/// Axes in any order, some with gaps after them and some backwards.
Layout random_layout(const Extents& shape, int rank, std::mt19937& random) {
  std::vector<int> order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  Layout layout;
  int64_t step = random() % 8 == 0 ? 2 : 1;
  for (const int axis : order) {
    const int64_t reach = std::max<int64_t>(shape[axis] - 1, 0) * step;
    const bool backwards = random() % 8 == 0;
    layout.strides[axis] = backwards ? -step : step;
    layout.origin += backwards ? reach : 0;
    layout.elements += reach;
    step += reach + static_cast<int64_t>(random() % 2 == 0 ? 0 : random() % 9);
  }
  return layout;
}

void copy_by_elements(const CopyProblem& problem, uint8_t* target) {
  const int bytes = problem.element_bytes;
  const int64_t count = std::reduce(problem.shape.begin(), problem.shape.begin() + problem.rank, 1L, std::multiplies());
  for (int64_t flat = 0; flat < count; ++flat) {
    int64_t from = 0;
    int64_t to = 0;
    bool padding = false;
    int64_t rest = flat;
    for (int axis = 0; axis < problem.rank; rest /= problem.shape[axis++]) {
      const int64_t index = rest % problem.shape[axis];
      from += index * problem.source_strides[axis];
      to += index * problem.target_strides[axis];
      padding = padding || index >= problem.source_shape[axis];
    }
    std::memset(target + (to * bytes), 0, bytes);
    if (padding) continue;
    std::memcpy(target + (to * bytes), static_cast<const uint8_t*>(problem.source) + (from * bytes), bytes);
  }
}

TEST(Copy, MatchesAnElementByElementCopyOnRandomLayouts) {
  int transposes = 0;
  for (unsigned seed = 0; seed < 600; ++seed) {
    std::mt19937 random(seed);
    CopyProblem problem{.element_bytes = 1 << (seed % 4), .rank = static_cast<int>(random() % 5)};
    for (int axis = 0; axis < problem.rank; ++axis) {
      problem.source_shape[axis] = static_cast<int64_t>(random() % (axis < 2 ? 150 : 4)) + (seed % 7 == 0 ? 0 : 1);
      problem.shape[axis] = problem.source_shape[axis] + static_cast<int64_t>(random() % 3 == 0 ? random() % 4 : 0);
    }
    const Layout from = random_layout(problem.source_shape, problem.rank, random);
    const Layout to = random_layout(problem.shape, problem.rank, random);
    const int64_t bytes = problem.element_bytes;
    const Guarded source(from.elements * bytes, bytes, random() % 2 == 0);
    const Guarded target(to.elements * bytes, bytes, random() % 2 == 0);
    std::ranges::generate(source.bytes(), [&] { return static_cast<uint8_t>(random()); });
    problem.source = source.data() + (from.origin * bytes);
    problem.target = target.data() + (to.origin * bytes);
    problem.source_strides = from.strides;
    problem.target_strides = to.strides;
    std::vector<uint8_t> expected(target.bytes().begin(), target.bytes().end());
    copy_by_elements(problem, expected.data() + (to.origin * bytes));

    const gpu::CopyPlan plan = gpu::plan_copy(problem);
    transposes += plan.transposes ? 1 : 0;
    run_copy(plan);
    ASSERT_TRUE(std::ranges::equal(target.bytes(), expected)) << "seed " << seed;
  }
  EXPECT_GT(transposes, 30);
}

TEST(Copy, JoinsTheImageAxesOfAChannelsFirstTensorIntoOneTranspose) {
  const Extents shape{8, 64, 56, 56};
  const gpu::CopyPlan plan = gpu::plan_copy({.element_bytes = 2,
                                             .rank = 4,
                                             .shape = shape,
                                             .source_shape = shape,
                                             .source_strides = {200704, 3136, 56, 1},
                                             .target_strides = {200704, 1, 3584, 64}});
  EXPECT_TRUE(plan.transposes);
  EXPECT_EQ(plan.blocks, 8 * 49);
}

}  // namespace
}  // namespace tilewright::model
