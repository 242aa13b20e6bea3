#include "model/rows.hpp"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "model/machine.hpp"
#include "model/tensor.hpp"

namespace tilewright::model {
namespace {

using Values = std::vector<double>;

constexpr double kTolerance = 2e-6;
constexpr float kEps = 0.25F;

/// `verify` looks at the outputs, which `plan` makes anew.
int for_each_algo(const Subject& subject, Random& random, const std::function<Call(const std::string&)>& plan,
                  const std::function<void()>& verify) {
  int count = 0;
  for (const std::string& algo : plan("").explain().algos) {
    if (!algo.starts_with(subject.prefix)) continue;
    SCOPED_TRACE(algo);
    set_waves_reversed(random.coin());
    execute(plan(algo));
    verify();
    ++count;
  }
  return count;
}

OptionalView view_if(bool present, const Tensor& tensor) {
  return present ? OptionalView(tensor.view()) : std::nullopt;
}

Values values_of(const Tensor& tensor) {
  Values values(tensor.view().elements());
  for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = tensor[i];
  return values;
}

Values normalized(Values rows, int64_t cols, const Tensor* weight, double offset) {
  for (auto row = rows.begin(); row != rows.end(); row += cols) {
    const double rms = std::sqrt((std::inner_product(row, row + cols, row, 0.0) / static_cast<double>(cols)) + kEps);
    for (int64_t col = 0; col < cols; ++col) row[col] *= (weight != nullptr ? offset + (*weight)[col] : 1) / rms;
  }
  return rows;
}

}  // namespace

int check_rms_norm(const Subject& subject, unsigned seed) {
  constexpr std::array kCols = {8, 16, 40, 128, 136, 1001, 2048, 8208};
  Random random(seed);
  const int64_t cols = kCols[seed % kCols.size()];
  const Shape shape{random.between(1, 2), random.between(1, 1 + (600 / cols)), cols};
  const DType type = random.float_type();
  const bool is_plain = random.between(0, 3) > 0;
  const auto layout = [&] { return is_plain ? static_cast<Layout>(random.between(0, 1)) : random.layout(); };
  const Tensor x = Tensor(subject.device, type, shape, layout()).fill(random, 9, 0.25);
  const Tensor residual =
      Tensor(subject.device, is_plain ? type : random.float_type(), shape, layout()).fill(random, 9);
  const Tensor weight = Tensor(subject.device, random.coin() ? type : random.float_type(), {cols}).fill(random, 5, 0.5);
  const bool adds = random.coin();
  const bool weighs = random.between(0, 3) > 0;
  const RmsNorm norm{.weight = view_if(weighs, weight),
                     .eps = kEps,
                     .weight_offset = weighs && random.coin() ? 1.0F : 0.0F,
                     .activation = random.coin() ? Activation::relu : Activation::none};
  Values sums = values_of(x);
  for (int64_t i = 0; adds && i < std::ssize(sums); ++i) sums[i] += residual[i];
  Values expected = normalized(sums, cols, weighs ? &weight : nullptr, norm.weight_offset);
  for (double& value : expected) value = norm.activation == Activation::relu ? std::max(value, 0.0) : value;

  std::optional<Tensor> out;
  std::optional<Tensor> sum;
  const Layout written = layout();
  const auto plan = [&](const std::string& algo) {
    const TensorView y = out.emplace(subject.device, type, shape, written).view();
    const TensorView h = sum.emplace(subject.device, type, shape, written).view();
    return adds ? add_rms_norm(x.view(), residual.view(), norm, y, h, algo) : rms_norm(x.view(), norm, y, algo);
  };
  return for_each_algo(subject, random, plan, [&] {
    out->expect(expected, kTolerance);
    if (adds) sum->expect(sums);
  });
}

int check_group_norm(const Subject& subject, unsigned seed) {
  constexpr std::array kPixels = {1, 8, 37, 136, 2200};
  Random random(seed);
  const int64_t pixels = kPixels[seed % kPixels.size()];
  const int64_t groups = int64_t{1} << random.between(0, 3);
  const int64_t per_group = random.between(1, pixels > 1000 ? 2 : 12);
  const Shape shape{random.between(1, 2), groups * per_group, pixels};
  const DType type = random.float_type();
  const Layout layout = random.coin() ? Layout::transposed : random.layout();
  Tensor x = Tensor(subject.device, type, shape, layout).fill(random, 9);
  for (int64_t i = 0; i < x.view().elements(); ++i) x.set(i, x[i] + 200);
  const Tensor weight = Tensor(subject.device, random.float_type(), {shape[1]}).fill(random, 5, 0.5);
  const Tensor bias = Tensor(subject.device, random.float_type(), {shape[1]}).fill(random, 5);
  const int64_t size = per_group * pixels;
  Values expected = values_of(x);
  for (auto group = expected.begin(); group != expected.end(); group += size) {
    const double mean = std::accumulate(group, group + size, 0.0) / static_cast<double>(size);
    std::for_each(group, group + size, [&](double& value) { value -= mean; });
  }
  expected = normalized(expected, size, nullptr, 0);
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    expected[i] = (expected[i] * weight[i / pixels % shape[1]]) + bias[i / pixels % shape[1]];
  }
  const GroupNorm norm{.groups = groups, .weight = weight.view(), .bias = bias.view(), .eps = kEps};
  return check(
      subject, {type, shape, random.coin() ? layout : random.layout(), expected, kTolerance},
      [&](const TensorView& out, const Options& options) { return group_norm(x.view(), norm, out, options.algo); });
}

int check_rotary(const Subject& subject, unsigned seed) {
  constexpr std::array kCols = {16, 48, 128, 512};
  Random random(seed);
  const int64_t cols = kCols[seed % kCols.size()];
  const int64_t batch = random.between(1, 3);
  const int64_t tokens = random.between(1, 5);
  const DType type = random.float_type();
  const auto filled = [&](const Shape& shape) {
    return Tensor(subject.device, type, shape, static_cast<Layout>(random.between(0, 1))).fill(random, 4, 0.5);
  };
  const std::array shapes{Shape{batch, tokens, random.between(1, 5), cols}, Shape{batch, tokens, 2, cols}};
  const std::array inputs{filled(shapes[0]), filled(shapes[1])};
  const std::array weights{filled({cols}), filled({cols})};
  const Shape angles{random.coin() ? batch : 1, tokens, cols};
  const Tensor cos = filled(angles);
  const Tensor sin = filled(angles);
  const bool normalizes = random.coin();
  const Rotary rotary{.cos = cos.view(),
                      .sin = sin.view(),
                      .q_weight = view_if(normalizes, weights[0]),
                      .k_weight = view_if(normalizes, weights[1]),
                      .eps = kEps,
                      .weight_offset = normalizes && random.coin() ? 1.0F : 0.0F};
  const auto expected = [&](int which) {
    Values in = values_of(inputs[which]);
    if (normalizes) in = normalized(in, cols, &weights[which], rotary.weight_offset);
    Values turned(in.size());
    for (int64_t i = 0; i < std::ssize(in); ++i) {
      const int64_t angle = (i / cols / shapes[which][2] % (angles[0] * tokens) * cols) + (i % cols);
      turned[i] =
          (in[i] * cos[angle]) + ((i % cols < cols / 2 ? -in[i + (cols / 2)] : in[i - (cols / 2)]) * sin[angle]);
    }
    return turned;
  };

  std::optional<Tensor> q;
  std::optional<Tensor> k;
  const auto by_heads = [](const Tensor& tensor) { return tensor.view().permuted({0, 2, 1, 3}); };
  const auto plan = [&](const std::string& algo) {
    return rotary_embedding(by_heads(inputs[0]), by_heads(inputs[1]), rotary,
                            by_heads(q.emplace(subject.device, type, shapes[0])),
                            by_heads(k.emplace(subject.device, type, shapes[1], Layout::pitched)), algo);
  };
  return for_each_algo(subject, random, plan, [&] {
    q->expect(expected(0), kTolerance);
    k->expect(expected(1), kTolerance);
  });
}

int check_top_k(const Subject& subject, unsigned seed) {
  constexpr std::array kCols = {1, 2, 3, 8, 61, 128, 257, 1024};
  Random random(seed);
  const int64_t cols = kCols[seed % kCols.size()];
  const int64_t rows = random.between(1, 2 + (400 / cols));
  const int64_t k = random.between(1, random.coin() ? cols : std::min<int64_t>(cols, 8));
  const bool renormalize = random.coin();
  const Tensor logits = Tensor(subject.device, random.float_type(), {rows, cols}, random.layout()).fill(random, 9, 0.5);
  Values shares;
  std::vector<int64_t> chosen;
  for (int64_t first = 0; first < rows * cols; first += cols) {
    std::vector<int64_t> order(cols);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&](int64_t col) { return std::pair(-logits[first + col], col); });
    double total = 0;
    for (int64_t i = 0; i < (renormalize ? k : cols); ++i) total += std::exp(logits[first + order[i]]);
    for (int64_t i = 0; i < k; ++i) shares.push_back(std::exp(logits[first + order[i]]) / total);
    chosen.insert(chosen.end(), order.begin(), order.begin() + k);
  }

  std::optional<Tensor> weights;
  std::optional<Tensor> ids;
  const auto plan = [&](const std::string& algo) {
    return softmax_top_k(logits.view(), k, renormalize,
                         weights.emplace(subject.device, DType::f32, Shape{rows, k}, Layout::misaligned).view(),
                         ids.emplace(subject.device, DType::i64, Shape{rows, k}).view(), algo);
  };
  return for_each_algo(subject, random, plan, [&] {
    weights->expect(shares, kTolerance);
    const auto* const found = static_cast<const int64_t*>(ids->view().data);
    EXPECT_EQ(std::vector(found, found + (rows * k)), chosen);
  });
}

}  // namespace tilewright::model
