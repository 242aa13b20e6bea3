// The kernels of the HIP back end as gfx942 and gfx950 run them.
#include <gtest/gtest.h>

#include "cpu/routes.hpp"
#include "kernels/common/visit_type.hpp"
#include "kernels/conv1d/host/route.hpp"
#include "kernels/gemm/direct/host/routes.hpp"
#include "kernels/quantize/host/route.hpp"
#include "model/amd.hpp"
#include "model/backend.hpp"
#include "model/conv1d.hpp"
#include "model/experts.hpp"
#include "model/operations.hpp"
#include "model/stream.hpp"
#include "model/streamed_products.hpp"

namespace tilewright {
namespace model {
namespace {

constexpr Device kCdna3{DeviceKind::hip, 0};
constexpr Device kCdna4{DeviceKind::hip, 1};

template <int Architecture, size_t... Index>
auto pingpong_kernels(std::index_sequence<Index...> /*unused*/) {
  using Chip = Cdna<Architecture>;
  return std::array{
      &run_pingpong<typename gpu::amd::Kernel<typename Chip::Gpu, Chip::template Mfma, Architecture, Index>::Parts>...};
}

template <int Architecture>
struct Streams {
  template <DType Input>
  using Op = stream::MfmaOp<typename Cdna<Architecture>::template Mfma<Input>>;
  static constexpr auto kRun = run_stream<gpu::kAmdStreamKinds, Op, WeightLayout::rows>;
};

void launch_stream(int instance, const stream::Params& params, uint32_t blocks, int shared_bytes,
                   const LaunchContext& context) {
  (context.device.architecture == 942 ? Streams<942>::kRun : Streams<950>::kRun)(instance, params, blocks, shared_bytes,
                                                                                 context);
}

void multiply(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
  const gpu::amd::Indices indices;
  (context.device.architecture == 942 ? pingpong_kernels<942>(indices) : pingpong_kernels<950>(indices))[instance](
      params, blocks);
}

void quantize_on_model(const quantize::Params& params, const LaunchContext& /*context*/) {
  const auto body = visit_float_type(params.x.dtype, [](auto type) { return &quantize::body<Gpu, type.value>; });
  run({quantize::block_count(params), quantize::kThreads, 64, sizeof(quantize::Scratch)},
      [&](ThreadId id, void* shared) { body(params, id, static_cast<quantize::Scratch*>(shared)); });
}

/// AMD's `direct` kernels are the very instances that the CPU runs lane by lane.
RouteTable list_routes() {
  static const gpu::PingpongRoute pingpong({multiply, run_reduce});
  static const gpu::StreamRoute stream(launch_stream);
  RouteTable routes;
  routes.add(stream, pingpong, unsorted_moe_route());
  cpu::add_direct_routes(routes);
  static const gpu::OnePassQuantizeRoute one_pass(quantize_on_model);
  routes.add(one_pass, gpu::sliding_conv1d_route());
  return routes;
}

class Amd : public testing::TestWithParam<int> {
 protected:
  static Subject subject(const char* prefix) { return {{DeviceKind::hip, GetParam()}, prefix}; }
};

TEST_P(Amd, PingpongMatchesTheReference) { check_every_product(subject("pingpong:"), 2, /*with_fp32=*/false); }

TEST_P(Amd, PingpongLeavesItsUnboundedLoopInTime) {
  for (const DType input : {DType::bf16, DType::i8, DType::e4m3}) {
    EXPECT_GT(check_plain_product(subject("pingpong:"), input, {256, 256, (512 / size_of(input)) + 3}), 0);
  }
}

TEST_P(Amd, PingpongFinishesWholeAndRaggedTilesAlike) {
  EXPECT_GT(check_biased_product(subject("pingpong:"), DType::e4m3, DType::bf16, {150, 300, 40}), 0);
}

TEST_P(Amd, StreamMatchesTheReference) { check_every_streamed_product(subject("").device, 2); }

TEST_P(Amd, StreamGivesEveryWaveSeveralTurns) { check_deep_streamed_products(subject("").device); }

TEST_P(Amd, StreamRunsExperts) { check_streamed_experts(subject("").device); }

TEST_P(Amd, ReadsEveryFp8CodeAsOcp) { EXPECT_GT(check_every_fp8_code(subject("")), 0); }

INSTANTIATE_TEST_SUITE_P(Cdna, Amd, testing::Values(kCdna3.index, kCdna4.index));

TEST(AmdDirect, MatchesTheReference) { check_every_product({kCdna3, "direct"}, 3, /*with_fp32=*/true); }

TEST(AmdDirect, TakesBlockScalesOnBothSides) {
  for (unsigned seed = 0; seed < 3; ++seed) EXPECT_GT(check_block_scaled({kCdna3, "direct"}, seed), 0);
}

TEST(Amd, RunsExperts) {
  check_every_grouped_product({kCdna3, "direct"}, /*with_fp32=*/true);
  check_every_grouped_product({kCdna4, "pingpong:128"}, /*with_fp32=*/false);
  for (const unsigned seed : {0, 1}) EXPECT_GT(check_moe({kCdna3, ""}, DType::f16, seed), 0);
}

TEST(AmdJobs, MatchTheReference) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    EXPECT_GT(check_conv1d({kCdna3, ""}, seed), 0);
    EXPECT_GT(check_quantize_rows({kCdna3, ""}, seed), 0);
    EXPECT_GT(check_quantize_groups({kCdna3, ""}, seed), 0);
  }
}

TEST(AmdConv1d, SlidingMatchesTheReference) {
  EXPECT_GT(check_prefill({kCdna3, "sliding"}, 300)["sliding"], 300);
  EXPECT_GT(check_update({kCdna3, "sliding"}, 600)["sliding"], 600);
}

TEST(AmdConv1d, WrongOffsetsTouchNothingOutside) { run_with_wrong_offsets(kCdna3, 100); }

TEST(AmdQuantize, OnePassMatchesTheReference) {
  for (unsigned seed = 0; seed < 60; ++seed) EXPECT_EQ(check_quantize_spans({kCdna3, "one_pass:"}, seed), 3) << seed;
}

int failures_with(Faults planted) {
  faults = planted;
  const int failures =
      count_failures([] { check_plain_product({kCdna4, "pingpong:128x128"}, DType::bf16, {128, 128, 256}); });
  faults = {};
  return failures;
}

TEST(AmdFaults, NoneGivesNoFailure) { EXPECT_EQ(failures_with({}), 0); }

TEST(AmdFaults, AWaitThatIsOneCopyTooLaxFails) { EXPECT_GT(failures_with({.extra_in_flight = 1}), 0); }

TEST(AmdFaults, AMissingWaitForReadsFails) { EXPECT_GT(failures_with({.skips_read_waits = true}), 0); }

/// The even-numbered barriers order memory. The others only hand the matrix unit from one group to the other.
TEST(AmdFaults, AMissingBarrierFails) {
  for (int barrier = 0; barrier <= 8; barrier += 2)
    EXPECT_GT(failures_with({.skipped_barrier = barrier}), 0) << barrier;
}

}  // namespace
}  // namespace model

const Backend& hip::backend() {
  static const model::ModelBackend instance(
      {{DeviceKind::hip, 0, 942, 304, 64 * 1024, "gfx942"}, {DeviceKind::hip, 1, 950, 256, 160 * 1024, "gfx950"}},
      model::list_routes(), WeightLayout::rows);
  return instance;
}

}  // namespace tilewright
