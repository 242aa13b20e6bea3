// The Hopper body's planner and tile scheduler, which need no GPU.
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <tuple>

#include "cuda/gemm/sm90/host/search.hpp"

namespace tilewright::hopper {
namespace {

ProblemKey on_h100(ProblemKey shape) {
  shape.processors = 132;
  shape.shared_bytes = 232448;
  shape.clusters = {0, 132, 66, 39, 30, 22, 17, 15, 15};
  return shape;
}

ProblemKey random_shape(std::mt19937& random) {
  const auto up_to = [&](int64_t most) { return std::uniform_int_distribution<int64_t>(1, most)(random); };
  const auto one_in = [&](int64_t count) { return up_to(count) == 1; };
  ProblemKey shape{.batch = up_to(2), .m = up_to(one_in(2) ? 40 : 900), .n = up_to(1500), .tap_k = up_to(3000)};
  shape.packed = one_in(3);
  shape.format = one_in(2) ? WeightFormat::fp8 : WeightFormat::nvfp4;
  if (!shape.packed && one_in(2)) shape.type = one_in(2) ? DType::i8 : DType::e4m3;
  shape.promotes = shape.type == DType::e4m3;
  shape.batch_invariant = one_in(5);
  return on_h100(shape);
}

/// For each (batch, p, q) inside the output, the runs of steps that blocks take, by their first step.
using Coverage = std::map<std::tuple<int, int, int>, std::multimap<int, int>>;

Coverage coverage_of(const Schedule& schedule, const DerivedSizes& layout) {
  Coverage coverage;
  for (int unit = 0; unit < schedule.units; ++unit) {
    for (int rank = 0; rank < schedule.cluster_size(); ++rank) {
      const WorkTile work = schedule.work_of(unit, schedule.coord_of(rank));
      if (int64_t{work.p} * layout.tile.rows >= layout.p_extent) continue;
      if (int64_t{work.q} * layout.width >= layout.q_extent) continue;
      coverage[{work.batch, work.p, work.q}].emplace(work.first_step, work.steps);
    }
  }
  return coverage;
}

bool takes_each_step_once(const std::multimap<int, int>& runs, int64_t steps) {
  int next = 0;
  for (const auto& [first, count] : runs) {
    if (first != next || count < 1) return false;
    next += count;
  }
  return next == steps;
}

TEST(HopperPlanning, DivisorsAreExact) {
  for (const int value : {1, 2, 3, 7, 132, 4095, 65537, (1 << 30) + 1, INT32_MAX}) {
    for (const int number : {0, 1, value - 1, value, 123456789, INT32_MAX - 1, INT32_MAX}) {
      int quotient = number;
      EXPECT_EQ(FastDivmod::of(value).divmod(quotient), number % value);
      EXPECT_EQ(quotient, number / value);
    }
  }
}

TEST(HopperPlanning, EveryCandidateTakesEachStepOfEachTileOnce) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 40; ++round) {
    const ProblemKey shape = random_shape(random);
    for (KernelConfig choice : candidates(shape)) {
      choice.band = 1 + (round % 5);
      choice = completed(choice, shape);
      const DerivedSizes layout(shape, choice);
      const Coverage coverage = coverage_of(schedule_of(choice, shape), layout);
      ASSERT_EQ(coverage.size(),
                shape.batch * ceil_div(layout.p_extent, layout.tile.rows) * ceil_div(layout.q_extent, layout.width));
      for (const auto& [tile, runs] : coverage)
        ASSERT_TRUE(takes_each_step_once(runs, layout.steps)) << name_of(choice);
    }
  }
}

TEST(HopperPlanning, CompletedCandidatesFitAndKeepTheirNames) {
  std::mt19937 random(2);  // NOLINT(bugprone-random-generator-seed)
  for (int round = 0; round < 200; ++round) {
    const ProblemKey shape = random_shape(random);
    const std::vector<KernelConfig> choices = candidates(shape);
    ASSERT_FALSE(choices.empty());
    for (const KernelConfig& open : choices) {
      const KernelConfig choice = completed(open, shape);
      ASSERT_EQ(why_invalid(choice, shape), "") << name_of(choice);
      ASSERT_LE(DerivedSizes(shape, choice).shared_bytes(choice.stages), shape.shared_bytes);
      ASSERT_EQ(name_of(parse_choice(name_of(choice))), name_of(choice));
      ASSERT_TRUE(!shape.batch_invariant || choice.cluster_k * choice.splits == 1);
    }
  }
}

TEST(HopperPlanning, ChoicesSuitTheirShapes) {
  EXPECT_TRUE(kTiles[best_choice(on_h100({.m = 1, .n = 4096, .tap_k = 4096})).tile].swapped());
  const KernelConfig deep = best_choice(on_h100({.m = 64, .n = 128, .tap_k = 1 << 17}));
  EXPECT_GE(deep.cluster_k * deep.splits, 8);
  const KernelConfig large = best_choice(on_h100({.m = 16384, .n = 16384, .tap_k = 8192}));
  EXPECT_GE(kTiles[large.tile].rows * kTiles[large.tile].width, 128 * 192);
  EXPECT_EQ(large.cluster_k * large.splits, 1);
}

TEST(HopperPlanning, ChoicesThatCannotRunAreRefused) {
  const ProblemKey halves = on_h100({.m = 512, .n = 512, .tap_k = 512});
  ProblemKey bytes = halves;
  bytes.type = DType::i8;
  ProblemKey unclustered = halves;
  unclustered.clusters = {0, halves.processors};
  EXPECT_EQ(why_invalid(parse_choice("128x136,p=4"), halves), "");
  EXPECT_NE(why_invalid(parse_choice("128x136,p=3"), halves), "");
  EXPECT_NE(why_invalid(parse_choice("128x136"), bytes), "");
  EXPECT_NE(why_invalid(parse_choice("128x136,p=2"), unclustered), "");
  EXPECT_EQ(best_choice(unclustered).cluster_size(), 1);
}

TEST(HopperPlanning, BadNamesAreRefused) {
  for (const char* name :
       {"", "100x100", "128x256,", "128x256,p", "128x132", "128x256,p=5", "128x256,p=2x", "128x256,z=1"}) {
    EXPECT_THROW(parse_choice(name), std::invalid_argument) << name;
  }
}

}  // namespace
}  // namespace tilewright::hopper
