// The Metal back end's own runtime and shaders, over a model of Metal. It runs once as an M5 and once as an M1 to M4.
#include <gtest/gtest.h>

#include <Metal/Metal.hpp>
#include <cstring>
#include <fstream>
#include <regex>

#include <tilewright/metal.hpp>

#include "metal/kernels.hpp"
#include "model/checkpoint.hpp"
#include "model/conv1d.hpp"
#include "model/experts.hpp"
#include "model/operations.hpp"
#include "model/rows.hpp"
#include "model/streamed_products.hpp"
#include "model/tensor.hpp"

namespace tilewright::model {
namespace {

Subject through_host() { return {{}, "metal:"}; }

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

#define EXPECT_ERROR(statement, text) EXPECT_PRED_FORMAT2(testing::IsSubstring, text, error_of([&] { statement; }))

/// The caches last as long as the process, so these take a fresh one.
TEST(MetalFirstUseDeathTest, ReportsAForeignLayoutAndWritesNothing) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto first_use = [] {
    set_foreign_layout(true);
    const Tensor a({}, DType::bf16, {3, 3});
    Tensor out({}, DType::f32, {3, 3});
    for (int i = 0; i < 9; ++i) out.set(i, 0);
    std::cerr << error_of([&] { matmul(a.view(), a.view(), out.view(), {.algo = "metal"}).run(); });
    out.expect(std::vector<double>(9));
    std::_Exit(testing::Test::HasFailure() ? 1 : 0);
  };
  EXPECT_EXIT(first_use(), testing::ExitedWithCode(0), "failed its check of the layout of fragment");
}

TEST(MetalFirstUseDeathTest, PassesOnTheCompilersMessage) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto first_use = [] {
    MTL::controls.compiler_fails = true;
    std::cerr << error_of([] { check_conv1d(through_host(), 0); });
    std::_Exit(0);
  };
  EXPECT_EXIT(first_use(), testing::ExitedWithCode(0), "compiling ForEach<.*>: the model's compiler error");
}

TEST(MetalFirstUseDeathTest, FallsBackFromTensorOpsWithOneWarning) {
  if (metal::devices().front().architecture != metal::kTensorArchitecture) GTEST_SKIP() << "no tensor operations";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto first_use = [](bool from_the_start) {
    if (!from_the_start) check_plain_product(through_host(), DType::bf16, {9, 9, 9});
    MTL::controls.tensor_ops_fail = true;
    check_packed({{}, "metal:direct_staged:"}, DType::bf16, WeightFormat::int4, 3);
    for (const DType input : {DType::f16, DType::i8}) check_plain_product(through_host(), input, {9, 9, 9});
    check_conv1d(through_host(), 0);
    std::_Exit(testing::Test::HasFailure() ? 1 : 0);
  };
  for (const bool from_the_start : {true, false}) {
    EXPECT_EXIT(first_use(from_the_start), testing::ExitedWithCode(0),
                "^tilewright: warning: [^\n]*TensorOp[^\n]*the model's compiler error\n$");
  }
}

TEST(Metal, ChoosesItsMmaOpByTheChip) {
  const bool tensors = std::getenv("TILEWRIGHT_METAL_TENSOR_OPS") == nullptr;  // NOLINT(concurrency-mt-unsafe)
  const DeviceFacts& device = metal::devices().front();
  EXPECT_EQ(metal::op_name({DType::bf16}, device), tensors ? "TensorOp<DType::bf16>" : "SimdgroupOp<float>");
  EXPECT_EQ(metal::op_name({DType::f32}, device), "SimdgroupOp<float>");
  for (const gpu::DirectKind& kind : gpu::kDirectKinds)
    EXPECT_NE(find_shader(metal::kernel_name(kind, metal::op_name(kind, device))).run, nullptr);
}

TEST(Metal, ProductsMatchTheReference) { check_every_product(through_host(), 4, /*with_fp32=*/true); }

TEST(Metal, TakesBlockScalesOnBothSides) {
  for (unsigned seed = 0; seed < 3; ++seed) EXPECT_GT(check_block_scaled(through_host(), seed), 0);
}

TEST(Metal, AlignedProductsMatchTheReference) {
  for (const DType input : {DType::bf16, DType::f16, DType::f32, DType::i8, DType::e4m3}) {
    for (const Precision precision : {Precision::full, Precision::fast}) {
      EXPECT_GT(check_plain_product(through_host(), input, {70, 100, 200}, precision), 0);
    }
  }
  EXPECT_GT(check_every_fp8_code(through_host()), 0);
}

TEST(Metal, FewRowsMatchTheReference) {
  const Subject subject{.prefix = "metal:gemv", .most_rows = 8, .most_depth = 1200};
  for (unsigned seed = 0; seed < 24; ++seed) {
    SCOPED_TRACE(seed);
    const DType input = seed % 5 < 3 ? DType::bf16 : DType::f16;
    EXPECT_EQ(check_linear(subject, input, seed), 1);
    EXPECT_EQ(check_packed(subject, input, kFormats[(seed + (seed / 5)) % kFormats.size()], seed), 1);
  }
}

TEST(Metal, DecodesOnceForATileOrForAll) {
  for (const unsigned seed : {1, 3, 21}) {  // gated, plain, and with no k
    for (const WeightFormat format : {WeightFormat::nvfp4, WeightFormat::fp8, WeightFormat::int4}) {
      EXPECT_EQ(check_packed({{}, "metal:direct_staged:", 300, 600}, DType::bf16, format, seed), 3);
      EXPECT_EQ(check_packed({{}, "metal:direct_expanded"}, DType::f16, format, seed), 1);
    }
  }
}

TEST(Metal, RunsExperts) {
  check_every_grouped_product(through_host(), /*with_fp32=*/true);
  for (const unsigned seed : {0, 1}) EXPECT_GT(check_moe(through_host(), DType::bf16, seed), 0);
}

TEST(Metal, StreamMatchesTheReference) { check_every_streamed_product({}, 2, "metal:stream:"); }

TEST(Metal, StreamGivesEveryWaveSeveralTurns) { check_deep_streamed_products({}, "metal:stream:"); }

TEST(Metal, StreamRunsExperts) {
  check_every_grouped_product({.prefix = "metal:stream", .depth_unit = 32, .aligns_inputs = true}, /*with_fp32=*/false);
}

TEST(Metal, JobsMatchTheReference) {
  for (unsigned seed = 0; seed < 10; ++seed) {
    EXPECT_GT(check_conv1d(through_host(), seed), 0);
    EXPECT_GT(check_quantize_rows(through_host(), seed), 0);
    EXPECT_GT(check_quantize_groups(through_host(), seed), 0);
  }
}

TEST(Metal, SlidingMatchesTheReference) {
  EXPECT_GT(check_prefill({{}, "metal:sliding"}, 30)["metal:sliding"], 30);
  EXPECT_GT(check_update({{}, "metal:sliding"}, 100)["metal:sliding"], 100);
}

TEST(Metal, RollbackMatchesTheReference) {
  RouteCounts runs = check_rollback(through_host(), 60);
  EXPECT_EQ(runs["metal:simple"], 60);
  EXPECT_GT(runs["metal:sliding"], 60);
}

TEST(Metal, RowOperationsMatchTheReference) {
  for (unsigned seed = 0; seed < 8; ++seed) {
    EXPECT_EQ(check_rms_norm({{}, "metal:"}, seed), 5) << seed;
    EXPECT_EQ(check_group_norm({{}, "metal:two_pass:8"}, seed), 1) << seed;
    EXPECT_EQ(check_rotary({{}, "metal:"}, seed), 2) << seed;
    EXPECT_EQ(check_top_k({{}, "metal:"}, seed), 2) << seed;
  }
}

TEST(Metal, OnePassMatchesTheReference) {
  for (unsigned seed = 0; seed < 20; ++seed) EXPECT_EQ(check_quantize_spans({{}, "metal:one_pass:"}, seed), 3) << seed;
}

TEST(Metal, CopiesHostMemoryThatItCannotWrap) {
  MTL::controls.refuses_host_pages = true;
  for (unsigned seed = 0; seed < 4; ++seed) {
    EXPECT_GT(check_linear(through_host(), DType::bf16, seed), 0);
    EXPECT_GT(check_packed({{}, "metal:gemv", 8}, DType::bf16, kFormats[seed], seed), 0);
    EXPECT_GT(check_conv1d(through_host(), seed), 0);
    EXPECT_GT(check_quantize_groups(through_host(), seed), 0);
  }
  MTL::controls.refuses_host_pages = false;
}

TEST(Metal, KeepsItsQueueAndPipelinesAndLeaksNothing) {
  check_linear(through_host(), DType::bf16, 1);
  const std::tuple before(MTL::controls.compilations, MTL::controls.queues, NS::Object::live);
  check_linear(through_host(), DType::bf16, 1);
  EXPECT_EQ(std::tuple(MTL::controls.compilations, MTL::controls.queues, NS::Object::live), before);
}

TEST(Metal, ReportsAFaultOfTheGpu) {
  MTL::controls.gpu_fails = true;
  EXPECT_ERROR(check_conv1d(through_host(), 0), "running a kernel: the model's GPU fault");
  MTL::controls.gpu_fails = false;
}

std::string choice(DType input, DType output, Extents size, bool weight_by_rows) {
  const auto matrix = [](uintptr_t place, DType dtype, int64_t rows, int64_t cols) {
    return TensorView::dense(std::bit_cast<void*>(place << 40), dtype, {rows, cols}, kMetalDevice);
  };
  const TensorView b =
      weight_by_rows ? matrix(2, input, size.n, size.k).permuted({1, 0}) : matrix(2, input, size.k, size.n);
  return matmul(matrix(1, input, size.m, size.k), b, matrix(3, output, size.m, size.n)).explain().algo;
}

TEST(MetalPlanner, SplitsFewDeepTilesAndChainsRaggedOnes) {
  constexpr DType kHalf = DType::bf16;
  EXPECT_EQ(choice(kHalf, kHalf, {64, 64, 1024}, true), "direct_split_k");
  EXPECT_EQ(choice(kHalf, kHalf, {64, 64, 992}, true), "direct");
  EXPECT_EQ(choice(kHalf, kHalf, {64, 64, 512}, false), "direct_split_k");
  EXPECT_EQ(choice(kHalf, kHalf, {256, 256, 4096}, true), "direct_split_k");
  EXPECT_EQ(choice(kHalf, kHalf, {256, 256, 4064}, true), "direct");
  EXPECT_EQ(choice(kHalf, kHalf, {257, 256, 65536}, true), "direct");
  EXPECT_EQ(choice(kHalf, DType::f32, {1000, 1024, 512}, false), "direct_clamp_chain");
  EXPECT_EQ(choice(kHalf, DType::f32, {1024, 1024, 512}, false), "direct");
  EXPECT_EQ(choice(kHalf, DType::f32, {1000, 1024, 512}, true), "direct");
  EXPECT_EQ(choice(kHalf, kHalf, {1000, 1024, 512}, false), "direct");
}

TEST(MetalPlanner, GivesFewRowsOfAWeightToGemv) {
  EXPECT_EQ(choice(DType::f16, DType::f16, {8, 4096, 4096}, true), "gemv");
  EXPECT_EQ(choice(DType::f16, DType::f16, {9, 4096, 4096}, true).substr(0, 7), "stream:");
  EXPECT_EQ(choice(DType::f16, DType::f16, {33, 4096, 4096}, true), "direct");
  EXPECT_EQ(choice(DType::f16, DType::f16, {8, 4096, 4096}, false), "direct");
}

std::string choice(WeightFormat format, Extents size, const Options& options = {}) {
  const auto place = [](uintptr_t index) { return std::bit_cast<void*>(index << 40); };
  const PackedWeight weight{.storage = place(1), .device = kMetalDevice, .n = size.n, .k = size.k, .format = format};
  return linear(TensorView::dense(place(2), DType::bf16, {size.m, size.k}, kMetalDevice), weight,
                TensorView::dense(place(3), DType::bf16, {size.m, size.n}, kMetalDevice), {}, options)
      .explain()
      .algo;
}

TEST(MetalPlanner, DecodesWeightsAsSeldomAsPays) {
  const bool m5 = metal::devices().front().architecture == metal::kTensorArchitecture;
  const auto on_m5 = [&](const char* algo) { return m5 ? algo : "direct_expanded"; };
  EXPECT_EQ(choice(WeightFormat::fp8, {1, 4096, 4096}), "gemv");
  EXPECT_EQ(choice(WeightFormat::fp8, {1, 8192, 4096}).substr(0, 7), "stream:");
  EXPECT_EQ(choice(WeightFormat::fp8, {4096, 4096, 4096}), on_m5("direct"));
  EXPECT_EQ(choice(WeightFormat::nvfp4, {1, 8192, 4096}), "gemv");
  EXPECT_EQ(choice(WeightFormat::nvfp4, {64, 4096, 4096}), "direct_staged:64x32");
  EXPECT_EQ(choice(WeightFormat::nvfp4, {256, 4096, 4096}), on_m5("direct_staged:128x64"));
  EXPECT_EQ(choice(WeightFormat::nvfp4, {1536, 4096, 4096}), "direct_expanded");
  EXPECT_EQ(choice(WeightFormat::nvfp4, {1536, 4096, 18432}), on_m5("direct_staged:128x256"));
  for (const int m : {1, 4096}) {
    EXPECT_TRUE(choice(WeightFormat::nvfp4, {m, 4096, 4096}, {.batch_invariant = true}).starts_with("direct_staged"));
  }
}

/// Runs calls in one buffer, on the GPU or in place on the CPU. The buffer's first bytes are small fp32 numbers.
class Arena {
 public:
  explicit Arena(Device device) : device_(device) {
    for (int i = 0; i < kFloats; ++i)
      static_cast<float*>(buffer_->contents())[i] = static_cast<float>((i * i % 17) - 8);
    base_ = device == kMetalDevice ? stream_.use(buffer_.get()) : static_cast<std::byte*>(buffer_->contents());
  }

  TensorView input(DType dtype, std::initializer_list<int64_t> shape) {
    return TensorView::dense(base_, dtype, shape, device_);
  }

  TensorView offsets(const std::array<int32_t, 3>& values) {
    std::memcpy(memory_.data() + used_, values.data(), sizeof(values));
    return TensorView::dense(take(sizeof(values)), DType::i32, {3}, device_);
  }

  std::byte* take(size_t bytes) { return base_ + std::exchange(used_, used_ + round_up(bytes, kWorkspaceAlignment)); }

  Allocator into(TensorView& view) {
    return [&](const TensorView& layout) {
      view = layout;
      view.data = take(layout.elements() * size_of(layout.dtype));
      return view;
    };
  }

  void run(const Call& call) {
    call.run(device_ == kMetalDevice ? stream_.handle() : nullptr, {base_ + kResultBytes, kResultBytes});
  }

  std::vector<uint8_t> results() {
    synchronize(kMetalDevice, stream_.handle());
    return {memory_.data(), memory_.data() + used_};
  }

 private:
  static constexpr int kFloats = 1 << 14;
  static constexpr size_t kResultBytes = 1 << 19;

  Device device_;
  MetalStream stream_;
  Guarded memory_{2 * kResultBytes, kWorkspaceAlignment, false};
  NS::SharedPtr<MTL::Buffer> buffer_ = NS::TransferPtr(new MTL::Buffer(memory_.data(), 2 * kResultBytes));
  std::byte* base_;
  size_t used_ = kFloats * sizeof(float);
};

/// Packing, copies and the last jobs exist only for tensors of the Metal device. The CPU's results are their reference.
std::vector<uint8_t> pack_and_convolve(Device device, WeightFormat format) {
  Arena arena(device);
  QuantizedWeight source{format};
  TensorView global_scale;
  TensorView zero_point;
  TensorView unused;
  arena.run(quantize_weight(arena.input(DType::f32, {50, 128}), format, arena.into(source.data),
                            arena.into(source.scale), arena.into(global_scale), arena.into(zero_point)));
  if (format == WeightFormat::int4) source.zero_point = zero_point;
  if (format == WeightFormat::nvfp4) source.global_scale = global_scale;
  for (const TensorView& data :
       {source.data,
        TensorView::dense(source.data.data, source.data.dtype, {source.data.shape[1], 50}, device).permuted({1, 0})}) {
    source.data = data;
    PackedWeight weight = PackedWeight::describe(source);
    weight.storage = arena.take(weight.bytes());
    arena.run(pack_weight(source, weight));
    arena.run(unpack_weight(weight, arena.into(unused), arena.into(unused), arena.into(unused), arena.into(unused)));
    arena.run(dequantize(weight, DType::f16, arena.into(unused)));
  }
  for (const DType dtype : {DType::f32, DType::bf16}) {
    arena.run(conv2d(arena.input(dtype, {1, 24, 6, 6}), arena.input(dtype, {5, 24, 3, 3}), arena.into(unused)));
  }
  arena.run(
      causal_conv1d_varlen_states(arena.input(DType::f32, {9, 5}), arena.offsets({0, 2, 9}), 4, arena.into(unused)));
  return arena.results();
}

TEST(MetalBuffers, GiveWhatTheCpuGives) {
  for (const WeightFormat format : kFormats) {
    EXPECT_TRUE(pack_and_convolve(kMetalDevice, format) == pack_and_convolve({}, format)) << static_cast<int>(format);
  }
}

TEST(MetalBuffers, LastUntilTheirWorkHasRunThoughForgotten) {
  MetalStream stream;
  const auto out = NS::TransferPtr(new MTL::Buffer(nullptr, sizeof(float)));
  const auto view = [&](MTL::Buffer* buffer) {
    return TensorView::dense(stream.use(buffer), DType::f32, {1, 1}, kMetalDevice);
  };
  {
    const auto x = NS::TransferPtr(new MTL::Buffer(nullptr, sizeof(float)));
    *static_cast<float*>(x->contents()) = 3;
    matmul(view(x.get()), view(x.get()), view(out.get())).run(stream.handle());
    stream.forget(x.get());
  }
  synchronize(kMetalDevice, stream.handle());
  EXPECT_EQ(*static_cast<float*>(out->contents()), 9);
}

TEST(MetalBuffers, RefuseNanAndAMissingStream) {
  Arena arena(kMetalDevice);
  TensorView out;
  const TensorView poisoned = TensorView::dense(arena.take(64), DType::f32, {1, 16}, kMetalDevice);
  EXPECT_ERROR(
      arena.run(quantize_weight(poisoned, WeightFormat::int8, arena.into(out), arena.into(out), arena.into(out))),
      "NaN");
  const TensorView x = arena.input(DType::f32, {4, 4});
  EXPECT_ERROR(matmul(x, x, arena.into(out)).run(), "need a MetalStream");
}

/// Metal wants an address space on every pointer and reference, and C++ cannot miss `thread`. So this reads the text.
TEST(MetalSource, QualifiesEveryPointerAndKeepsToTheLanguage) {
  const std::regex declarator(R"([\w>][*&](?![&\w]))");
  const std::regex qualifier(R"(\b(device|thread|threadgroup|constant)\b)");
  const std::regex absent(
      R"(\b(std::|double\b|virtual\b|long long|goto\b|new\b)|\W\[[&=]?\]\s*\(|\b(fragment|vertex|kernel|\w+ half)\b(?!\])|static constexpr|inline\b(?! __attribute__|\))|\bstruct \w+ :)");
  const auto matches = [](const std::string& text, const std::regex& pattern) {
    return std::distance(std::sregex_iterator(text.begin(), text.end(), pattern), {});
  };
  std::ifstream file(PREPROCESSED_SHADERS);
  int64_t pointers = 0;
  for (std::string statement; std::getline(file, statement, ';');) {
    EXPECT_LE(matches(statement, declarator), matches(statement, qualifier)) << statement;
    EXPECT_EQ(matches(statement, absent), 0) << statement;
    pointers += matches(statement, declarator);
  }
  EXPECT_GT(pointers, 100);
}

}  // namespace
}  // namespace tilewright::model
