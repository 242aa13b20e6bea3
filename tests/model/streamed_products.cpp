#include "model/streamed_products.hpp"

#include <gtest/gtest.h>

#include "kernels/gemm/stream/host/catalogue.hpp"
#include "model/checkpoint.hpp"

namespace tilewright::model {
namespace {

/// A block's waves take at most 2048 of k in one turn each. This leaves a ragged turn after two such rounds.
constexpr Extents kDeep{3, 24, 4096 + 352};

/// Runs the variants whose waves all lie along k.
void check_deep(Device device, const std::string& prefix, Extents size, const std::vector<double>& weight,
                const std::function<Call(const TensorView&, const TensorView&, const Options&)>& plan) {
  Random random(size.k);
  const Tensor x = Tensor(device, DType::bf16, {size.m, size.k}).fill(random, 2);
  std::vector<double> expected(size.m * size.n);
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    for (int64_t k = 0; k < size.k; ++k)
      expected[i] += x[(i / size.n * size.k) + k] * weight[(i % size.n * size.k) + k];
  }
  const std::string waves = "k_waves=" + std::to_string(gpu::most_stream_waves(device.kind));
  int count = 0;
  for (const std::string& algo :
       plan(x.view(), Tensor(device, DType::f32, {size.m, size.n}).view(), {}).explain().algos) {
    if (!algo.starts_with(prefix) || algo.find(waves) == std::string::npos) continue;
    SCOPED_TRACE(algo);
    const Tensor out(device, DType::f32, {size.m, size.n});
    execute(plan(x.view(), out.view(), {.algo = algo}));
    out.expect(expected);
    ++count;
  }
  EXPECT_GT(count, 0);
}

}  // namespace

void check_every_streamed_product(Device device, unsigned rounds, const std::string& prefix) {
  // Host tensors reach Metal as they lie.
  const bool aligned = device.kind == DeviceKind::cpu;
  // The `rows` layout needs whole chunks of codes, where `fragments` is padded.
  const Subject dense{device, prefix, 20, 700, 8, aligned};
  const Subject packed{device, prefix, 20, 700, device.kind == DeviceKind::cuda ? 8 : 32, aligned};
  unsigned seed = 0;
  for (unsigned round = 0; round < rounds; ++round) {
    for (const DType input : {DType::bf16, DType::f16}) {
      SCOPED_TRACE(seed);
      EXPECT_GT(check_linear(dense, input, seed++), 0);
      for (const WeightFormat format : kFormats) {
        if (device.kind == DeviceKind::hip && input == DType::f16 && format == WeightFormat::mxfp4) continue;
        SCOPED_TRACE(seed);
        EXPECT_GT(check_packed(packed, input, format, seed++), 0);
      }
    }
    ++seed;
  }
}

void check_deep_streamed_products(Device device, const std::string& prefix) {
  Random random(1);
  const Tensor dense = Tensor(device, DType::bf16, {kDeep.n, kDeep.k}).fill(random, 2);
  std::vector<double> values(kDeep.n * kDeep.k);
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = dense[i];
  check_deep(device, prefix, kDeep, values, [&](const auto& x, const auto& out, const auto& options) {
    return linear(x, dense.view(), out, {}, options);
  });
  for (const WeightFormat format : kFormats) {
    // These give int4 groups of 32 and of 128, and the 8-bit formats scales for blocks and for rows.
    for (const unsigned seed : {0, 1}) {
      SCOPED_TRACE(testing::Message() << "format " << static_cast<int>(format) << ", seed " << seed);
      Extents size = kDeep;
      const Checkpoint checkpoint = random_checkpoint(device, format, size, seed, random);
      PackedWeight weight = PackedWeight::describe(checkpoint.source(format));
      const Guarded storage(weight.bytes(), 128, /*at_end=*/true);
      weight.storage = storage.data();
      execute(pack_weight(checkpoint.source(format), weight));
      check_deep(device, prefix, size, checkpoint.weight, [&](const auto& x, const auto& out, const auto& options) {
        return linear(x, weight, out, {}, options);
      });
    }
  }
}

}  // namespace tilewright::model
