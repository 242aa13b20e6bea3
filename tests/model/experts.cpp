#include "model/experts.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>

#include "kernels/common/numeric.hpp"
#include "kernels/formats/info.hpp"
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
  Stack(const Subject& subject, DType input, std::optional<WeightFormat> format, Extents& size, unsigned seed,
        Random& random) {
    const Device device = subject.device;
    if (!format) {
      const Tensor& tensor =
          dense.emplace(device, input, Shape{kExperts, size.n, size.k}, subject.input_layout(random)).fill(random, 2);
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
  const Stack stack(subject, input, format, size, seed, random);
  const Tensor x = Tensor(device, input, {size.m, size.k}, subject.input_layout(random)).fill(random, 2);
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

/// The two stacks of a layer with ReLU, and their values.
struct Layer {
  WeightStack up, down;
  Values up_values, down_values;
};

Values values_of(const Tensor& tensor) {
  Values values(tensor.view().elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = tensor[i];
  return values;
}

/// Some ids name no expert. The activation is rounded to the type of x, and every sum must be exact in fp32.
int check_layer(const Subject& subject, const Tensor& x, const Layer& layer, Random& random) {
  constexpr int64_t kSlots = 3;
  const Device device = subject.device;
  const int64_t tokens = x.view().shape[0];
  const int64_t hidden = x.view().shape[1];
  const int64_t inner = std::ssize(layer.up_values) / (kExperts * hidden);
  const Tensor residual = Tensor(device, random.float_type(), {tokens, hidden}, random.layout()).fill(random, 4);
  const Tensor shares = powers_of_two(device, random.float_type(), {tokens, kSlots}, random);
  Tensor ids(device, DType::i32, {tokens, kSlots}, random.layout());
  Values expected = values_of(residual);
  for (int64_t pair = 0; pair < tokens * kSlots; ++pair) {
    const int64_t expert = random.between(-1, kExperts);
    const int64_t first = pair / kSlots * hidden;
    ids.set(pair, static_cast<double>(expert));
    for (int64_t i = 0; expert >= 0 && expert < kExperts && i < inner; ++i) {
      double sum = 0;
      for (int64_t h = 0; h < hidden; ++h) sum += x[first + h] * layer.up_values[(((expert * inner) + i) * hidden) + h];
      const auto exact = static_cast<float>(std::max(sum, 0.0));
      const float activation = x.view().dtype == DType::bf16 ? from_bf16(to_bf16(exact)) : from_f16(to_f16(exact));
      for (int64_t h = 0; h < hidden; ++h)
        expected[first + h] += shares[pair] * activation * layer.down_values[(((expert * hidden) + h) * inner) + i];
    }
  }
  return check_algos(subject, {tokens, hidden}, random.layout(), expected, 0,
                     [&](const auto& out, const auto& options) {
                       return moe(x.view(), {.gate_up = layer.up, .down = layer.down, .activation = Activation::relu},
                                  {.ids = ids.view(), .weights = shares.view()}, out, residual.view(), options);
                     });
}

int check_packed_moe(const Subject& subject, WeightFormat format, unsigned seed) {
  Random random(seed);
  Extents up_size{3, 64, 160};
  Extents down_size{3, 160, 64};
  const Stack up(subject, DType::bf16, format, up_size, seed, random);
  const Stack down(subject, DType::bf16, format, down_size, seed, random);
  const Tensor x = Tensor(subject.device, DType::bf16, {up_size.m, up_size.k}, Layout::pitched).fill(random, 1);
  return check_layer(subject, x, {up.weight, down.weight, up.values, down.values}, random);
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
  const Subject unsorted{.device = device, .prefix = "unsorted", .depth_unit = 8};
  EXPECT_GT(check_moe({.device = device, .prefix = "stream", .depth_unit = 8}, DType::bf16, 2), 0);
  EXPECT_GT(check_moe(unsorted, DType::bf16, 2), 0);
  for (const WeightFormat format : kFormats) {
    SCOPED_TRACE(static_cast<int>(format));
    EXPECT_GT(check_packed_moe(unsorted, format, 0), 0);
    // This seed gives the 8-bit formats a scale for each row, where the first gave one for each block.
    if (info_of(format).bits == 8) {
      EXPECT_GT(check_packed_moe(unsorted, format, 3), 0);
    }
  }
}

/// The products are so shallow that every intermediate is a whole number of at most 256, which any type holds.
int check_moe(const Subject& subject, DType input, unsigned seed) {
  constexpr int64_t kHidden = 40;
  constexpr int64_t kInner = 8;
  Random random(seed);
  const Device device = subject.device;
  // The `unsorted` route copies nothing.
  const auto layout = [&] { return subject.depth_unit > 0 ? Layout::pitched : random.layout(); };
  const Tensor x = Tensor(device, input, {seed % 2 == 0 ? 3 : 100, kHidden}, layout()).fill(random, 1);
  const Tensor up = Tensor(device, input, {kExperts, kInner, kHidden}, layout()).fill(random, 1);
  const Tensor down = Tensor(device, input, {kExperts, kHidden, kInner}, layout()).fill(random, 1);
  return check_layer(subject, x, {up.view(), down.view(), values_of(up), values_of(down)}, random);
}

}  // namespace tilewright::model
