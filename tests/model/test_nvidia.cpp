// The `direct` and `pingpong` bodies as NVIDIA cards run them.
#include <gtest/gtest.h>

#include "kernels/gemm/direct/host/catalogue.hpp"
#include "kernels/gemm/direct/host/routes.hpp"
#include "model/backend.hpp"
#include "model/checkpoint.hpp"
#include "model/experts.hpp"
#include "model/nvidia.hpp"
#include "model/operations.hpp"
#include "model/stream.hpp"
#include "model/streamed_products.hpp"
#include "ops/weights.hpp"

namespace tilewright {
namespace model {
namespace {

constexpr Device kAda{DeviceKind::cuda, 0};
constexpr Device kAmpere{DeviceKind::cuda, 1};

template <size_t... Index>
void run_direct(int instance, const GemmParams& params, uint32_t blocks, std::index_sequence<Index...> /*unused*/) {
  const auto body = std::array{&direct::body<gpu::MmaSyncParts<MmaSync, gpu::kDirectKinds[Index]>>...}[instance];
  run({blocks, direct::kThreads}, [&](ThreadId id, void* /*shared*/) { body(params, id); });
}

template <size_t... Index>
auto pingpong_kernels(std::index_sequence<Index...> /*unused*/) {
  return std::array{&run_pingpong<gpu::nvidia::Parts<NvidiaGpu, MmaSync, gpu::nvidia::kKinds[Index]>>...};
}

template <DType Input>
using StreamOp = stream::MmaSyncOp<MmaSync<Input>>;

RouteTable list_routes() {
  static const gpu::StreamRoute stream(run_stream<gpu::kNvidiaStreamKinds, StreamOp, WeightLayout::fragments>);
  static const gpu::PingpongRoute pingpong(
      {[](int instance, const GemmParams& params, uint32_t blocks, const LaunchContext&) {
         pingpong_kernels(std::make_index_sequence<gpu::nvidia::kKinds.size()>())[instance](params, blocks);
       },
       run_reduce});
  static const gpu::DirectRoutes direct(
      {[](int instance, const GemmParams& params, uint32_t blocks, const LaunchContext&) {
         run_direct(instance, params, blocks, gpu::DirectIndices());
       },
       run_reduce});
  RouteTable routes;
  routes.add(stream, pingpong, unsorted_moe_route());
  direct.add_to(routes);
  return routes;
}

std::string choice(Device device, DType input, Extents size, const Options& options = {}) {
  const auto matrix = [&](uintptr_t place, DType dtype, int64_t rows, int64_t cols) {
    return TensorView::dense(std::bit_cast<void*>(place << 40), dtype, {rows, cols}, device);
  };
  const TensorView a = matrix(1, input, size.m, size.k);
  const TensorView w = matrix(2, input, size.n, size.k);
  const TensorView out = matrix(3, DType::bf16, size.m, size.n);
  const TensorView scale = matrix(4, DType::f32, 1, 1);
  return (size_of(input) > 1 ? linear(a, w, out, {}, options) : scaled_linear(a, w, scale, scale, out, {}, options))
      .explain()
      .algo;
}

TEST(NvidiaDirect, MatchesTheReference) { check_every_product({kAda, "direct"}, 4, /*with_fp32=*/true); }

TEST(NvidiaDirect, TakesBlockScalesOnBothSides) {
  for (unsigned seed = 0; seed < 4; ++seed) EXPECT_GT(check_block_scaled({kAda, "direct"}, seed), 0);
}

/// The Hopper kernels read these tables directly, so their order and their padding are pinned here.
TEST(NvidiaPacking, TablesFollowTheStoredRows) {
  Random random(1);
  for (const WeightFormat format : {WeightFormat::int4, WeightFormat::mxfp4}) {
    Extents size{0, 74, 96};
    const Checkpoint checkpoint = random_checkpoint(kAda, format, size, 0, random);
    PackedWeight weight = PackedWeight::describe(checkpoint.source(format), /*gated=*/true);
    const Guarded storage(weight.bytes(), 128, /*at_end=*/true);
    weight.storage = storage.data();
    execute(pack_weight(checkpoint.source(format), weight));
    const PackedRef packed = parts_of(weight).ref;
    for (int stored = 0; stored < 128; ++stored) {
      const int column = (stored / 16 * 8) + (stored % 8);
      const int row = column + (stored % 16 / 8 * 37);
      const int r = stored % 64;
      double largest = 0;
      for (int entry = 0; entry < 4; ++entry) {
        const bool present = column < 37 && entry < 3;
        const double scale = present ? checkpoint.scale[(row * 3) + entry] : 0;
        largest = std::max(largest, scale);
        if (!checkpoint.zero_point) continue;
        const auto zero = static_cast<uint32_t>(present ? (*checkpoint.zero_point)[(row * 3) + entry] : 0);
        EXPECT_EQ(packed.group_words[(((stored / 64 * 4) + entry) * 64) + (r / 16 * 16) + (r % 8 * 2) + (r % 16 / 8)],
                  bit_cast<uint32_t>(static_cast<float>(scale)) | zero);
      }
      if (format == WeightFormat::mxfp4) {
        EXPECT_EQ(packed.row_max_scales[stored], largest);
      }
    }
    Tensor dense(kAda, DType::f32, {size.n, size.k});
    execute(dequantize(weight, DType::f32, dense.view()));
    dense.expect(checkpoint.weight);
  }
}

TEST(NvidiaStream, MatchesTheReference) { check_every_streamed_product(kAda, 5); }

TEST(NvidiaStream, GivesEveryWaveSeveralTurns) { check_deep_streamed_products(kAda); }

TEST(NvidiaStream, RunsExperts) { check_streamed_experts(kAda); }

TEST(Nvidia, RunsExperts) {
  for (const std::string route : {"direct", "pingpong:"}) {
    check_every_grouped_product({kAda, route}, /*with_fp32=*/route == "direct");
    for (const unsigned seed : {0, 1}) EXPECT_GT(check_moe({kAda, route}, DType::bf16, seed), 0);
  }
}

TEST(NvidiaDirect, TakesTf32WhenAllowed) {
  EXPECT_GT(check_plain_product({kAda, "direct"}, DType::f32, {70, 100, 50}, Precision::fast), 0);
}

TEST(NvidiaPingpong, MatchesTheReference) { check_every_product({kAda, "pingpong"}, 3, /*with_fp32=*/false); }

TEST(NvidiaPingpong, LeavesItsUnboundedLoopAtAnyDepth) {
  for (const int k : {128, 192, 250, 321})
    EXPECT_GT(check_plain_product({kAda, "pingpong:"}, DType::bf16, {130, 260, k}), 0);
  for (const DType input : {DType::i8, DType::e4m3})
    EXPECT_GT(check_plain_product({kAda, "pingpong:"}, input, {128, 256, 515}), 0);
}

TEST(NvidiaPingpong, ReadsNoPackedWeightIfKIsZero) {
  constexpr unsigned kSeedWithNoK = 21;
  for (const WeightFormat format : kFormats)
    EXPECT_GT(check_packed({kAda, "pingpong"}, DType::bf16, format, kSeedWithNoK), 0);
}

TEST(NvidiaPingpong, FinishesWholeAndRaggedTilesAlike) {
  EXPECT_GT(check_biased_product({kAda, "pingpong:"}, DType::bf16, DType::bf16, {150, 300, 40}), 0);
  EXPECT_GT(check_biased_product({kAda, "pingpong:"}, DType::i8, DType::f16, {150, 300, 40}), 0);
}

TEST(Nvidia, ReadsEveryFp8Code) { EXPECT_GT(check_every_fp8_code({kAda, ""}), 0); }

TEST(NvidiaPingpong, FailsIfAWaitIsOneHalfTooLax) {
  faults = {.extra_in_flight = 1};
  EXPECT_GT(count_failures([] { check_plain_product({kAda, "pingpong:128x256"}, DType::bf16, {128, 256, 128}); }), 0);
  faults = {};
}

/// At the even-numbered barriers, the trailing group passes the turn.
TEST(NvidiaPingpong, FailsWithoutAnyOneBarrierOfAStage) {
  for (int barrier = 2; barrier <= 8; barrier += 2) {
    faults = {.skipped_barrier = barrier};
    EXPECT_GT(count_failures([] { check_plain_product({kAda, "pingpong:128x256"}, DType::bf16, {128, 256, 256}); }), 0)
        << barrier;
  }
  faults = {};
}

TEST(NvidiaPlanner, FitsTheTileToTheShape) {
  EXPECT_EQ(choice(kAmpere, DType::bf16, {8192, 8192, 8192}), "pingpong:128x256");
  EXPECT_TRUE(choice(kAmpere, DType::bf16, {4, 1024, 8192}).starts_with("stream:8x"));
  EXPECT_TRUE(choice(kAmpere, DType::bf16, {40, 1024, 8192}).starts_with("pingpong:64x128_split"));
  EXPECT_EQ(choice(kAmpere, DType::bf16, {4, 1024, 8192}, {.batch_invariant = true}), "pingpong:64x128");
  EXPECT_EQ(choice(kAmpere, DType::f32, {4096, 4096, 4096}), "direct");
}

TEST(NvidiaPlanner, CopiesMisalignedRowsOnlyIfTheyAreReused) {
  EXPECT_TRUE(choice(kAmpere, DType::bf16, {4096, 4096, 4097}).starts_with("pingpong"));
  EXPECT_TRUE(choice(kAmpere, DType::bf16, {1, 4096, 4097}).starts_with("direct"));
}

TEST(NvidiaPlanner, WidensFp8OnlyWhereTheInstructionIsMissing) {
  EXPECT_EQ(choice(kAmpere, DType::e4m3, {4096, 4096, 4096}), "pingpong:128x128_widened");
  EXPECT_EQ(choice(kAda, DType::e4m3, {4096, 4096, 4096}), "pingpong:128x128");
}

}  // namespace
}  // namespace model

const Backend& cuda::backend() {
  static const model::ModelBackend instance(
      {{DeviceKind::cuda, 0, 89, 128, 99 * 1024, "Ada"}, {DeviceKind::cuda, 1, 80, 108, 163 * 1024, "Ampere"}},
      model::list_routes(), WeightLayout::fragments);
  return instance;
}

}  // namespace tilewright
