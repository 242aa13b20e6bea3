// AMX's permission, and its kernel: on the model, and on the processor too if that has it.
#include <gtest/gtest.h>

#include "amx_model.hpp"
#include "cpu/amx_support.hpp"
#include "cpu/targets.hpp"
#include "model/checkpoint.hpp"
#include "model/convolutions.hpp"
#include "model/operations.hpp"

namespace tilewright::cpu {
namespace {

/// The tests of every other file then run on the model too.
class ModelTargets : public testing::Environment {
  void SetUp() override {
    if (!targets().empty()) offer_amx_model();
  }
};

// NOLINTNEXTLINE(bugprone-throwing-static-initialization): the tests have no main of their own
[[maybe_unused]] const auto* const registered = testing::AddGlobalTestEnvironment(new ModelTargets);

// Sapphire Rapids has these bits of CPUID's leaf 7, and Linux gives it this XCR0.
constexpr uint32_t kFeatures = 0x0340'0000;
constexpr uint64_t kXcr0 = 0x6'02E7;

TEST(AmxSupport, NeedsTheProcessorTheSavedStateAndPermission) {
  const auto granted = [] { return true; };
  EXPECT_EQ(amx_support(kFeatures, kXcr0, granted), (AmxSupport{.bf16 = true, .int8 = true}));
  EXPECT_EQ(amx_support(0x0300'0000, kXcr0, granted), (AmxSupport{.int8 = true}));
  EXPECT_EQ(amx_support(kFeatures, kXcr0, [] { return false; }), AmxSupport{});
  const auto never_asked = []() -> bool { throw std::logic_error("permission was requested in vain"); };
  EXPECT_EQ(amx_support(0x0240'0000, kXcr0, never_asked), AmxSupport{});
  EXPECT_EQ(amx_support(kFeatures, 0x2'02E7, never_asked), AmxSupport{});
  EXPECT_EQ(amx_support(kFeatures, 0x4'02E7, never_asked), AmxSupport{});
}

/// The parameter starts the names of the targets.
class Amx : public testing::TestWithParam<std::string> {
 protected:
  static model::Subject subject() { return {Device{}, "blocked:" + GetParam()}; }

 private:
  void SetUp() override {
    const auto is_meant = [](const Target& target) { return target.name.starts_with(GetParam()); };
    if (std::ranges::none_of(targets(), is_meant)) GTEST_SKIP() << "no such target";
  }
};

INSTANTIATE_TEST_SUITE_P(Tiles, Amx, testing::Values("model_amx", "amx"));

TEST_P(Amx, TakesEveryLayoutAndEpilogue) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    SCOPED_TRACE(seed);
    EXPECT_GT(model::check_linear(subject(), DType::bf16, seed), 0);
    EXPECT_GT(model::check_linear(subject(), DType::i8, seed), 0);
    EXPECT_GT(model::check_batched_matmul(subject(), DType::bf16, seed), 0);
  }
}

TEST_P(Amx, ReadsAlignedTilesWhereTheyLie) {
  // Dense rows of whole cache lines are aligned, because a tensor ends where a page does.
  for (const auto [m, n, k] : {model::Extents{16, 80, 1088}, {70, 32, 128}, {96, 70, 576}}) {
    model::Random random(k);
    const model::Tensor a = model::Tensor({}, DType::bf16, {m, k}).fill(random, 4);
    const model::Tensor w = model::Tensor({}, DType::bf16, {n, k}).fill(random, 4);
    model::Result result{DType::f32, {m, n}, model::Layout::dense, std::vector<double>(m * n)};
    for (int64_t i = 0; i < m * n; ++i) {
      for (int64_t l = 0; l < k; ++l) result.expected[i] += a[(i / n * k) + l] * w[(i % n * k) + l];
    }
    const auto plan = [&](const TensorView& out, const Options& options) {
      return linear(a.view(), w.view(), out, {}, options);
    };
    EXPECT_GT(model::check(subject(), result, plan), 0);
  }
}

TEST_P(Amx, Int8IsExactAtBothExtremes) {
  constexpr int64_t kRows = 18, kDepth = 1028;
  model::Tensor a({}, DType::i8, {kRows, kDepth});
  model::Tensor one({}, DType::f32, {1});
  one.set(0, 1);
  const auto extreme = [](int64_t row) { return row % 2 == 0 ? -128.0 : 127.0; };
  for (int64_t i = 0; i < kRows * kDepth; ++i) a.set(i, extreme(i / kDepth));
  model::Result result{DType::f32, {kRows, kRows}, model::Layout::dense};
  for (int64_t i = 0; i < kRows * kRows; ++i) result.expected.push_back(kDepth * extreme(i / kRows) * extreme(i));
  const auto plan = [&](const TensorView& out, const Options& options) {
    return scaled_linear(a.view(), a.view(), one.view(), one.view(), out, {}, options);
  };
  EXPECT_GT(model::check(subject(), result, plan), 0);
}

TEST_P(Amx, DecodesEveryFormat) {
  for (const WeightFormat format : model::kFormats) {
    int runs = 0;  // Some seeds draw block scales, which AMX leaves to other targets.
    for (unsigned seed = 0; seed < 4; ++seed) runs += model::check_packed(subject(), DType::bf16, format, seed);
    EXPECT_GT(runs, 0);
  }
}

TEST_P(Amx, GathersPairsOfChannels) {
  int runs = 0;
  for (unsigned seed = 0; seed < 8; ++seed) {
    const auto kind = seed % 2 == 0 ? model::Convolution::flat : model::Convolution::volume;
    runs += model::check_convolution(subject(), kind, DType::bf16, seed);
  }
  EXPECT_GE(runs, 3);
}

TEST_P(Amx, LoadsTilesFromAPatch) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    SCOPED_TRACE(seed);
    const auto kind = seed % 3 == 0 ? model::Convolution::volume : model::Convolution::flat;
    EXPECT_GT(model::check_convolution({Device{}, "patch:" + GetParam()}, kind, DType::bf16, seed), 0);
  }
}

}  // namespace
}  // namespace tilewright::cpu
