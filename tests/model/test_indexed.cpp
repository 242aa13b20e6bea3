// CUDA's `indexed` kernel.
#include <gtest/gtest.h>

#include "cuda/gemm/split_k_reduce.hpp"
#include "cuda/routes.hpp"
#include "kernels/gemm/host/split_k_reduce.hpp"
#include "model/backend.hpp"
#include "model/convolutions.hpp"

namespace tilewright {
namespace model {
namespace {

constexpr Device kGpu{DeviceKind::cuda, 0};

/// Planning needs some route for what `indexed` leaves. No test runs it.
class OtherRoute final : public PlainRoute<GemmProblem> {
  [[nodiscard]] std::string_view name() const override { return "other"; }
  [[nodiscard]] Features features() const override {
    return kEveryInputType | kDenseProducts | kDenseConvolutions | kStockEpilogue | Features{Feature::convolution_3d};
  }
  void launch(const GemmProblem& /*problem*/, const Plan& /*plan*/, const LaunchContext& /*context*/) const override {
    FAIL();
  }
};

Subject every_tile() { return {.device = kGpu, .prefix = "indexed:", .most_rows = 70, .most_depth = 150}; }

TEST(NvidiaIndexed, MultipliesInAnyLayout) {
  for (const unsigned seed : {0, 2, 3, 5, 8, 9, 12})
    EXPECT_GT(check_linear(every_tile(), kFloats[(seed + 1) % 3], seed), 0);
  EXPECT_GT(check_batched_matmul({kGpu, "indexed:64x"}, DType::bf16, 0), 0);
}

TEST(NvidiaIndexed, SplitsADeepK) { EXPECT_GT(check_plain_product(every_tile(), DType::f16, {9, 20, 700}), 0); }

TEST(NvidiaIndexed, TakesTf32WhenAllowed) {
  EXPECT_GT(check_plain_product(every_tile(), DType::f32, {20, 40, 50}, Precision::fast), 0);
}

TEST(NvidiaIndexed, Convolves) {
  unsigned seed = 0;
  for (const Convolution kind : {Convolution::flat, Convolution::upsampled, Convolution::volume}) {
    for (const DType input : kFloats) {
      for (const char* tile : {"indexed:32x32x32", "indexed:128x"})
        EXPECT_GT(check_convolution({kGpu, tile}, kind, input, ++seed), 0);
    }
  }
}

TEST(NvidiaIndexed, BroadcastsInOneLaunch) {
  Random random(1);
  const Tensor a = Tensor(kGpu, DType::bf16, {3, 1, 5, 9}).fill(random, 4);
  const Tensor b = Tensor(kGpu, DType::bf16, {1, 4, 9, 7}, Layout::transposed).fill(random, 4);
  Result result{DType::f32, {3, 4, 5, 7}, Layout::misaligned, std::vector<double>(420)};
  for (int i = 0; i < 420; ++i) {
    for (int k = 0; k < 9; ++k)
      result.expected[i] += a[(i / 140 * 45) + (i / 7 % 5 * 9) + k] * b[(i / 35 % 4 * 63) + (k * 7) + (i % 7)];
  }
  const auto plan = [&](const auto& out, const auto& options) { return matmul(a.view(), b.view(), out, options); };
  EXPECT_GT(check(every_tile(), result, plan), 0);
}

}  // namespace
}  // namespace model

void cuda::reduce_partials(const GemmProblem& problem, const float* partials, int splits,
                           const LaunchContext& context) {
  model::run_reduce(gpu::reduce_params(problem, partials, splits), /*integer_acc=*/false, context);
}

const Backend& cuda::backend() {
  static const model::OtherRoute other;
  RouteTable routes;
  routes.add(indexed_convolution_route(), indexed_route(), other);
  static const model::ModelBackend instance({{DeviceKind::cuda, 0, 90, 132, 227 * 1024, "Hopper"}}, routes,
                                            WeightLayout::fragments);
  return instance;
}

}  // namespace tilewright
