#include "model/experts.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "model/checkpoint.hpp"
#include "ops/weights.hpp"

namespace tilewright::model {
namespace {

using Values = std::vector<double>;

constexpr int64_t kExperts = 4;

int check_algos(const Subject& subject, const Shape& shape, Layout layout, const Values& expected, double tolerance,
                const std::function<Call(const TensorView&, const Options&)>& plan) {
  int count = 0;
  for (const std::string& algo : plan(Tensor(subject.device, DType::f32, shape, layout).view(), {}).explain().algos) {
    if (!algo.starts_with(subject.prefix) || (subject.depth_unit > 0 && count == 2)) continue;
    SCOPED_TRACE(algo);
    const Tensor out(subject.device, DType::f32, shape, layout);
    execute(plan(out.view(), {.algo = algo}));
    out.expect(expected, tolerance);
    ++count;
  }
  return count;
}

/// A stack, and its values. Each packed expert is written as an ordinary weight, at its place in the stack.
struct Stack {
  Stack(Device device, DType input, std::optional<WeightFormat> format, Extents& size, unsigned seed, Random& random) {
    if (!format) {
      const Tensor& tensor =
          dense.emplace(device, input, Shape{kExperts, size.n, size.k}, random.layout()).fill(random, 2);
      for (int64_t i = 0; i < tensor.view().elements(); ++i) values.push_back(tensor[i]);
      weight = tensor.view();
      return;
    }
    PackedWeight packed;
    for (int64_t expert = 0; expert < kExperts;) {
      const Checkpoint checkpoint = random_checkpoint(device, *format, size, seed, random);
      const PackedWeight own = PackedWeight::describe(checkpoint.source(*format), /*gated=*/seed % 3 == 1);
      if (expert == 0) {
        packed = own;
        packed.experts = kExperts;
        packed.storage = storage.emplace(packed.bytes(), 128, /*at_end=*/true).data();
      }
      if (own.scale_type != packed.scale_type) continue;
      execute(pack_weight(checkpoint.source(*format), expert_of(packed, expert++)));
      values.insert(values.end(), checkpoint.weight.begin(), checkpoint.weight.end());
    }
    weight = packed;
  }

  std::optional<Tensor> dense;
  std::optional<Guarded> storage;
  WeightStack weight;
  Values values;
};

/// One group is empty, one has more than a tile's rows, and there are rows in no group at both ends.
int check_grouped(const Subject& subject, DType input, std::optional<WeightFormat> format, unsigned seed) {
  Random random(seed);
  const Device device = subject.device;
  const bool gated = seed % 3 == 1;
  const std::array<int64_t, kExperts + 1> bounds = {2, 5, 5, random.between(70, 150), 153};
  Extents size{155, 2 * random.between(1, 70), random.between(1, 150)};
  if (subject.depth_unit > 0) size = {size.m, round_up(size.n, 16), round_up(size.k, subject.depth_unit)};
  const Stack stack(device, input, format, size, seed, random);
  const Tensor x = Tensor(device, input, {size.m, size.k}, random.layout()).fill(random, 2);
  const Tensor bias = Tensor(device, random.float_type(), {kExperts, size.n}, random.layout()).fill(random, 4);
  Tensor offsets(device, DType::i32, {kExperts + 1});
  for (int i = 0; i <= kExperts; ++i) offsets.set(i, static_cast<double>(bounds[i]));
  const auto biased = [&](int64_t row, int64_t weight_row) {
    double sum = bias[weight_row];
    for (int64_t k = 0; k < size.k; ++k) sum += x[(row * size.k) + k] * stack.values[(weight_row * size.k) + k];
    return sum;
  };
  const int64_t cols = gated ? size.n / 2 : size.n;
  Values expected(size.m * cols);
  for (int64_t expert = 0; expert < kExperts; ++expert) {
    for (int64_t i = bounds[expert] * cols; i < bounds[expert + 1] * cols; ++i) {
      const int64_t weight_row = (expert * size.n) + (i % cols);
      const double sum = biased(i / cols, weight_row);
      expected[i] = gated ? sum / (1 + std::exp(-sum)) * biased(i / cols, weight_row + cols) : sum;
    }
  }
  const GroupedEpilogue epilogue{.bias = bias.view(), .activation = gated ? Activation::swiglu : Activation::none};
  return check_algos(subject, {size.m, cols}, random.layout(), expected, gated ? 1e-4 : 0,
                     [&](const auto& out, const auto& options) {
                       return grouped_linear(x.view(), stack.weight, offsets.view(), out, epilogue, options);
                     });
}

}  // namespace

void check_every_grouped_product(const Subject& subject, bool with_fp32) {
  unsigned seed = 0;
  for (const DType input : std::span(kFloats).subspan(with_fp32 ? 0 : 1)) {
    SCOPED_TRACE(seed);
    EXPECT_GT(check_grouped(subject, input, {}, seed++), 0);
  }
  for (const WeightFormat format : kFormats) {
    // Odd seeds give int4 a group_index, and even ones give the 8-bit formats block scales.
    for (int round = 0; round < 2; ++round) {
      SCOPED_TRACE(seed);
      EXPECT_GT(check_grouped(subject, DType::bf16, format, seed++), 0);
    }
  }
}

void check_streamed_experts(Device device) {
  check_every_grouped_product({.device = device, .prefix = "stream", .depth_unit = 32}, /*with_fp32=*/false);
  for (const char* algo : {"stream", "unsorted"}) {
    EXPECT_GT(check_moe({.device = device, .prefix = algo, .depth_unit = 8}, DType::bf16, 2), 0) << algo;
  }
}

/// The products are so shallow that every intermediate is a whole number of at most 256, which any type holds.
int check_moe(const Subject& subject, DType input, unsigned seed) {
  constexpr int64_t kHidden = 40;
  constexpr int64_t kInner = 8;
  constexpr int64_t kSlots = 3;
  Random random(seed);
  const Device device = subject.device;
  const int64_t tokens = seed % 2 == 0 ? 3 : 100;
  // The `unsorted` route copies nothing.
  const auto layout = [&] { return subject.depth_unit > 0 ? Layout::pitched : random.layout(); };
  const Tensor x = Tensor(device, input, {tokens, kHidden}, layout()).fill(random, 1);
  const Tensor up = Tensor(device, input, {kExperts, kInner, kHidden}, layout()).fill(random, 1);
  const Tensor down = Tensor(device, input, {kExperts, kHidden, kInner}, layout()).fill(random, 1);
  const Tensor residual = Tensor(device, random.float_type(), {tokens, kHidden}, random.layout()).fill(random, 4);
  const Tensor shares = powers_of_two(device, random.float_type(), {tokens, kSlots}, random);
  Tensor ids(device, DType::i32, {tokens, kSlots}, random.layout());
  Values expected;
  for (int64_t i = 0; i < tokens * kHidden; ++i) expected.push_back(residual[i]);
  for (int64_t pair = 0; pair < tokens * kSlots; ++pair) {
    const int64_t expert = random.between(-1, kExperts);
    const int64_t first = pair / kSlots * kHidden;
    ids.set(pair, static_cast<double>(expert));
    for (int64_t i = 0; expert >= 0 && expert < kExperts && i < kInner; ++i) {
      double sum = 0;
      for (int64_t h = 0; h < kHidden; ++h) sum += x[first + h] * up[(((expert * kInner) + i) * kHidden) + h];
      for (int64_t h = 0; h < kHidden; ++h) {
        expected[first + h] += shares[pair] * std::max(sum, 0.0) * down[(((expert * kHidden) + h) * kInner) + i];
      }
    }
  }
  return check_algos(subject, {tokens, kHidden}, random.layout(), expected, 0,
                     [&](const auto& out, const auto& options) {
                       return moe(x.view(), {.gate_up = up.view(), .down = down.view(), .activation = Activation::relu},
                                  {.ids = ids.view(), .weights = shares.view()}, out, residual.view(), options);
                     });
}

}  // namespace tilewright::model
