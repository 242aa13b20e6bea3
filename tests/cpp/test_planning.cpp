// Overlap, staging and the choice of a route, none of which touches memory.
#include <gtest/gtest.h>

#include <random>
#include <set>

#include "core/planner.hpp"
#include "core/staging.hpp"

namespace tilewright {
namespace {

alignas(256) std::array<std::byte, 1024> memory;

std::multiset<int64_t> bytes_of(const TensorView& view) {
  std::multiset<int64_t> bytes;
  for (int64_t i = 0; i < view.shape[0]; ++i) {
    for (int64_t j = 0; j < view.shape[1]; ++j) {
      const int64_t first = (static_cast<std::byte*>(view.data) - memory.data()) +
                            (((i * view.strides[0]) + (j * view.strides[1])) * size_of(view.dtype));
      for (int byte = 0; byte < size_of(view.dtype); ++byte) bytes.insert(first + byte);
    }
  }
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto between = [&](int64_t low, int64_t high) { return std::uniform_int_distribution(low, high)(random); };
  const auto any_view = [&] {
    const DType dtype = std::array{DType::i8, DType::f16, DType::f32}[between(0, 2)];
    TensorView view =
        TensorView::dense(&memory[512 + (between(-8, 8) * size_of(dtype))], dtype, {between(0, 4), between(1, 4)});
    view.strides = {between(-12, 12), between(-3, 3)};
    return view;
  };
  for (int trial = 0; trial < 5000; ++trial) {
    const TensorView a = any_view();
    const TensorView b = any_view();
    const auto in_a = bytes_of(a);
    ASSERT_EQ(overlap(a, b), std::ranges::any_of(bytes_of(b), [&](int64_t byte) { return in_a.contains(byte); }))
        << trial;
    if (std::ranges::adjacent_find(in_a) != in_a.end()) {
      ASSERT_TRUE(overlaps_itself(a)) << trial;
    }
  }
}

GemmCall product(int64_t m, int64_t n, int64_t k) {
  const auto matrix = [](int64_t rows, int64_t cols) {
    return Operand{.view = TensorView::dense(memory.data(), DType::bf16, {rows, cols}), .first_col = 1};
  };
  return {.problem = {.m = m, .n = n, .k = k}, .operands = {matrix(m, k), matrix(n, k), matrix(m, n)}};
}

TEST(Staging, AlignedOperandsAreNeverCopied) {
  const std::vector<Staging> stagings = useful_stagings(product(5, 64, 72));
  ASSERT_EQ(stagings.size(), 1U);
  EXPECT_EQ(stagings[0].roles, 0U);
}

TEST(Staging, ASingleRowHasNoPitchToMend) {
  for (const Staging staging : useful_stagings(product(1, 63, 71))) EXPECT_FALSE(staging.has(kA) || staging.has(kOut));
}

TEST(Staging, CopiesComeCheapestFirstWithAlignedRows) {
  const GemmCall call = product(100, 65, 1001);
  const std::vector<Staging> stagings = useful_stagings(call);
  ASSERT_EQ(stagings.size(), 8U);
  EXPECT_TRUE(std::ranges::is_sorted(stagings, {}, [&](Staging staging) { return lower(call, staging).staged_bytes; }));
  const GemmProblem problem = lower(call, stagings.back());
  EXPECT_EQ(problem.k, 1001);
  EXPECT_EQ(problem.a.row_stride, 1024);
  EXPECT_EQ(problem.epilogue.out.row_stride, 80);
}

/// A problem is a number here. The route takes multiples of its unit.
struct Number {
  int value;
  Features features;
};

Features features_of(const Number& number) { return number.features; }

class UnitRoute final : public PlainRoute<Number> {
 public:
  UnitRoute(std::string_view name, int unit, bool eager, Features features = {})
      : name_(name), unit_(unit), eager_(eager), features_(features) {}

  [[nodiscard]] std::string_view name() const override { return name_; }
  [[nodiscard]] Features features() const override { return features_; }
  [[nodiscard]] std::string_view why_unsupported(const Number& problem, const DeviceFacts& /*device*/) const override {
    return problem.value % unit_ == 0 ? "" : "it is ragged";
  }
  [[nodiscard]] bool is_preferred(const Number& /*problem*/, const DeviceFacts& /*device*/) const override {
    return eager_;
  }
  void launch(const Number& /*problem*/, const Plan& /*plan*/, const LaunchContext& /*context*/) const override {}

 private:
  std::string_view name_;
  int unit_;
  bool eager_;
  Features features_;
};

/// The route's name and the form that it got, or the error.
std::string chosen(const std::vector<int>& values, std::string_view algo, Features features = {}) {
  const UnitRoute shy("shy", 1, false);
  const UnitRoute fast("fast", 8, true);
  const UnitRoute even("even", 2, true, {Feature::bias});
  const std::array<const Route<Number>*, 3> routes = {&shy, &fast, &even};
  const DeviceFacts device{.name = "a card"};
  std::vector<Number> forms;
  forms.reserve(values.size());
  for (const int value : values) forms.push_back({value, features});
  try {
    const Selection<Number> selection =
        Planner<Number>{.routes = routes, .forms = forms, .device = device}.choose(algo);
    return selection.algo() + " " + std::to_string(values[selection.form]);
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
}

TEST(Planner, TheFirstPreferredRouteGetsTheCheapestFormThatItTakes) {
  EXPECT_EQ(chosen({6, 8, 16}, ""), "fast 8");
  EXPECT_EQ(chosen({6}, ""), "even 6");
  EXPECT_EQ(chosen({7}, ""), "shy 7");
}

TEST(Planner, ARouteIsGivenOnlyTheFeaturesThatItDeclares) {
  EXPECT_EQ(chosen({8}, "", {Feature::bias}), "even 8");
  EXPECT_EQ(chosen({8}, "fast", {Feature::bias}),
            "algo 'fast' cannot run this call on a card: it does not take a bias. These can: even");
  EXPECT_EQ(chosen({8}, "", {Feature::residual}), "no route can run this call on a card: it does not take a residual");
}

TEST(RouteTable, ABackEndsRoutesComeBeforeTheOneMadeOfJobs) {
  const QuantizeRowsRoute& route = *cpu::backend().routes().of<QuantizeRowsProblem>().front();
  RouteTable table;
  table.add(route);
  const auto routes = table.of<QuantizeRowsProblem>();
  ASSERT_EQ(routes.size(), 2U);
  EXPECT_EQ(routes[0], &route);
  EXPECT_EQ(routes[1]->name(), "simple");
}

TEST(Planner, AForcedRouteRunsOrSaysWhyNot) {
  EXPECT_EQ(chosen({8}, "shy"), "shy 8");
  EXPECT_EQ(chosen({6}, "fast"), "algo 'fast' cannot run this call on a card: it is ragged. These can: shy, even");
  EXPECT_NE(chosen({8}, "fast:big").find("no variants"), std::string::npos);
  EXPECT_NE(chosen({8}, "slow").find("no such route"), std::string::npos);
}

}  // namespace
}  // namespace tilewright
