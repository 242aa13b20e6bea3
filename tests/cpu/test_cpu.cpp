// The SIMD routes on every target of this processor, with operands between unmapped pages.
#include <gtest/gtest.h>

#include "core/backend.hpp"
#include "cpu/targets.hpp"
#include "cpu/tiling.hpp"
#include "model/checkpoint.hpp"
#include "model/convolutions.hpp"
#include "model/operations.hpp"
#include "model/rows.hpp"
#include "model/tensor.hpp"

namespace tilewright::cpu {
namespace {

model::Subject subject(const char* prefix) { return {Device{}, prefix}; }

class Simd : public testing::Test {
  void SetUp() override {
    if (backend().routes().of<GemmProblem>().front()->name() == "loops") GTEST_SKIP() << "no SIMD target";
  }
};

TEST_F(Simd, BlockedMatchesTheReference) { model::check_every_product(subject("blocked:"), 1, /*with_fp32=*/true); }

TEST_F(Simd, ShallowMatchesTheReference) {
  model::Subject shallow = subject("shallow:");
  shallow.most_depth = kChunk;
  int runs = 0;
  for (unsigned seed = 0; seed < 16; ++seed) {
    const DType input = seed % 4 == 0 ? DType::f16 : DType::f32;
    runs += model::check_linear(shallow, input, seed) + model::check_batched_matmul(shallow, input, seed);
  }
  EXPECT_GE(runs, 16);
}

TEST_F(Simd, StreamDecodesEveryFormat) {
  unsigned seed = 0;
  for (const WeightFormat format : model::kFormats) {
    for (const DType input : {DType::bf16, DType::f16}) {
      EXPECT_GT(model::check_packed(subject("stream:"), input, format, seed++), 0);
    }
  }
}

TEST_F(Simd, EveryGroupSizeAndBlockScales) {
  for (unsigned seed = 0; seed < 5; ++seed) {
    for (const char* route : {"stream:", "blocked:"}) {
      EXPECT_GT(model::check_packed(subject(route), DType::bf16, WeightFormat::int4, seed), 0);
      if (seed < 2) {
        EXPECT_GT(model::check_block_scaled(subject(route), seed), 0);
      }
    }
    EXPECT_GT(model::check_quantize_groups(subject("lines:"), seed), 0);
  }
}

TEST_F(Simd, ProductsCrossEveryCacheBlock) {
  for (const DType input : {DType::f32, DType::bf16, DType::i8, DType::e4m3}) {
    for (const model::Extents size : {model::Extents{3, 9, 9001}, {2100, 5, 7}, {5, 2100, 7}}) {
      EXPECT_GT(model::check_plain_product(subject("stream:"), input, size), 0);
      EXPECT_GT(model::check_plain_product(subject("blocked:"), input, size), 0);
    }
  }
}

TEST_F(Simd, ReadsEveryFp8Code) { EXPECT_GT(model::check_every_fp8_code(subject("blocked:")), 0); }

TEST_F(Simd, LineKernelsMatchTheReference) {
  for (unsigned seed = 0; seed < 24; ++seed) {
    EXPECT_GT(model::check_conv1d(subject("lines:"), seed), 0);
    EXPECT_GT(model::check_quantize_rows(subject("lines:"), seed), 0);
    EXPECT_GT(model::check_rms_norm(subject("lines:"), seed), 0);
    EXPECT_GT(model::check_group_norm(subject("lines:"), seed), 0);
  }
}

/// A filter of three taps along the first axis of (tokens, channels), which starts from zeros.
struct Filtering {
  static constexpr int64_t kTokens = 150, kChannels = 128, kWidth = 3;

  explicit Filtering(model::Layout layout)
      : x({}, DType::bf16, {kTokens, kChannels}, layout),
        taps({}, DType::bf16, {kChannels, kWidth}),
        out({}, DType::bf16, {kTokens, kChannels}, layout),
        expected(kTokens * kChannels) {
    std::mt19937 random(static_cast<unsigned>(layout));
    x.fill(random, 30);
    taps.fill(random, 30);
    for (int64_t i = 0; i < kTokens * kChannels; ++i) {
      for (int64_t back = 0; back < kWidth && back <= i / kChannels; ++back) {
        expected[i] += x[i - (back * kChannels)] * taps[(i % kChannels * kWidth) + kWidth - 1 - back];
      }
    }
  }

  model::Tensor x, taps, out;
  std::vector<double> expected;
};

TEST_F(Simd, Conv1dReadsBf16InPairs) {
  for (const model::Layout layout : {model::Layout::dense, model::Layout::transposed}) {
    const Filtering job(layout);
    model::Tensor offsets({}, DType::i32, {2});
    offsets.set(0, 0);
    offsets.set(1, Filtering::kTokens);
    causal_conv1d_varlen(job.x.view().permuted({1, 0}), {.weight = job.taps.view(), .activation = Activation::none},
                         {.offsets = offsets.view()}, job.out.view().permuted({1, 0}), "lines")
        .run(nullptr, {});
    job.out.expect(job.expected);
  }
}

TEST_F(Simd, DepthwiseMatchesTheReference) {
  const Filtering job(model::Layout::dense);
  const auto image = [](const model::Tensor& tensor) {
    return TensorView::dense(tensor.view().data, DType::bf16, {1, Filtering::kTokens, 1, Filtering::kChannels}, {})
        .permuted({0, 3, 1, 2});
  };
  const TensorView filter =
      TensorView::dense(job.taps.view().data, DType::bf16, {Filtering::kChannels, 1, Filtering::kWidth, 1}, {});
  const Call call = conv2d(image(job.x), filter, image(job.out),
                           {.padding = {2, 0, 0, 0}, .groups = Filtering::kChannels}, {}, {.algo = "depthwise"});
  model::execute(call);
  job.out.expect(job.expected);
}

TEST_F(Simd, SmallGroupsMatchTheReferenceInChannelsFirstOrder) {
  constexpr int64_t kGroups = 9, kSide = 6, kPixels = kSide * kSide;
  for (const DType dtype : {DType::f32, DType::bf16}) {
    for (const int64_t filters : {1, 2, 4, 8}) {
      const int64_t channels = kGroups * filters;
      model::Tensor x({}, dtype, {1, channels, kSide, kSide});
      model::Tensor weight({}, dtype, {channels, filters, 1, 2});
      model::Tensor out({}, dtype, {1, channels, kSide, kSide});
      std::mt19937 random(static_cast<unsigned>(filters));
      x.fill(random, 3);
      weight.fill(random, 3);
      std::vector<double> expected(channels * kPixels);
      for (int64_t i = 0; i < channels * kPixels; ++i) {
        const int64_t filter = i / kPixels;
        for (int64_t c = 0; c < filters; ++c) {
          for (int64_t tap = 0; tap < 2 && (i % kSide) + tap < kSide; ++tap) {
            const int64_t channel = (filter / filters * filters) + c;
            expected[i] += x[(channel * kPixels) + (i % kPixels) + tap] * weight[(((filter * filters) + c) * 2) + tap];
          }
        }
      }
      model::execute(conv2d(x.view(), weight.view(), out.view(), {.padding = {0, 0, 0, 1}, .groups = kGroups}, {},
                            {.algo = "depthwise"}));
      out.expect(expected);
    }
  }
}

TEST_F(Simd, PatchMatchesTheReference) {
  int runs = 0;
  for (unsigned seed = 0; seed < 12; ++seed) {
    const auto kind = seed % 3 == 0 ? model::Convolution::volume : model::Convolution::flat;
    runs += model::check_convolution(subject("patch:"), kind, seed % 2 == 0 ? DType::f32 : DType::f16, seed);
  }
  EXPECT_GE(runs, 6);
}

TEST_F(Simd, PlanarAgreesWithPlainLoops) {
  for (unsigned seed = 0; seed < 12; ++seed) {
    model::Random random(seed);
    const int64_t reach = seed % 3;
    const Conv2dGeometry geometry{.stride = {random.between(1, 2), random.between(1, 2)},
                                  .padding = {reach, reach / 2, reach, reach},
                                  .groups = random.between(1, 2)};
    const model::Shape image{1, 2 * geometry.groups, random.between(2, 5) + (seed % 4 == 2 ? 20 : 0),
                             seed < 6 ? 19 : 300};
    const DType dtype = random.float_type();
    const model::Tensor x = model::Tensor({}, dtype, image).fill(random, 3);
    const model::Tensor weight =
        model::Tensor({}, dtype, {(seed + 1) * geometry.groups, 2, reach + 1, reach + 1}).fill(random, 3);
    model::Result result{.dtype = dtype, .layout = model::Layout::dense};
    std::vector<float> sums;
    const auto allocate = [&](TensorView layout) {
      result.shape.assign(layout.shape.begin(), layout.shape.begin() + layout.rank);
      sums.resize(layout.elements());
      return TensorView::dense(sums.data(), DType::f32, {1, layout.shape[1], layout.shape[2], layout.shape[3]});
    };
    model::execute(conv2d(x.view(), weight.view(), allocate, geometry, {}, {.out_dtype = DType::f32, .algo = "loops"}));
    result.expected.assign(sums.begin(), sums.end());
    const auto plan = [&](const TensorView& out, const Options& options) {
      return conv2d(x.view(), weight.view(), out, geometry, {}, options);
    };
    EXPECT_GT(model::check(subject("planar:"), result, plan), 0);
  }
}

void expect_tiles_to_fit(const GemmProblem& problem, const Kernels& kernels, int threads) {
  const Tiling tiling = blocked_tiling(problem, kernels, threads);
  const int weight_lines = tiling.cols * (problem.gated() ? 2 : 1);
  const int packed = round_up(tiling.packs_weights ? weight_lines : tiling.rows, kernels.lanes);
  const int broadcast = round_up(tiling.packs_weights ? tiling.rows : weight_lines, kernels.mma.strip_lines);
  ASSERT_LE(packed, kMaxPackedLines);
  ASSERT_LE(broadcast, kMaxLines);
  ASSERT_LE(packed * broadcast, kAccumulatorWords);
  const Tile last = tiling.tile(problem, tiling.count(problem) - 1);
  ASSERT_EQ(last.row + last.rows, problem.m);
  ASSERT_EQ(last.col + last.cols, problem.out_cols());
}

TEST(Tiling, FitsTheScratchMemoryAtAnySize) {
  for (const Kernels& kernels :
       {Kernels{4, 4}, Kernels{8, 2}, Kernels{16, 4}, amx_target("", {}, DType::i8, nullptr).kernels}) {
    for (int64_t m = 1; m < 10'000'000; m += m + 1) {
      for (int64_t n = 2; n < 10'000'000; n += n + 2) {
        for (const Activation activation : {Activation::none, Activation::swiglu}) {
          const GemmProblem problem{.m = m, .n = n, .k = 512, .epilogue = {.activation = activation}};
          for (const int threads : {1, 7}) expect_tiles_to_fit(problem, kernels, threads);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tilewright::cpu
