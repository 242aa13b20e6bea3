#include "model/operations.hpp"

#include <gtest/gtest-spi.h>
#include <gtest/gtest.h>

#include <cmath>
#include <functional>
#include <numbers>

#include "kernels/epilogue/activations.hpp"
#include "model/checkpoint.hpp"
#include "model/convolutions.hpp"
#include "model/machine.hpp"
#include "model/tensor.hpp"

namespace tilewright::model {
namespace {

using Values = std::vector<double>;

bool reversed = false;  ///< the order of waves in the last run

/// `attempt` makes fresh outputs. Given no algo it only plans.
int for_each_algo(const Subject& subject, const std::function<Call(const std::string&)>& attempt) {
  static unsigned turn = 0;
  int count = 0;
  for (const std::string& algo : attempt("").explain().algos) {
    if (!algo.starts_with(subject.prefix) || (subject.depth_unit > 0 && ++turn % 5 != 0)) continue;
    SCOPED_TRACE(algo);
    set_waves_reversed(reversed = !reversed);
    std::ignore = attempt(algo);
    ++count;
  }
  return count;
}

double activated(Activation activation, double x) {
  switch (activation) {
    case Activation::none: return x;
    case Activation::relu: return std::max(x, 0.0);
    case Activation::gelu: return x * std::erfc(-x / std::numbers::sqrt2) / 2;
    case Activation::gelu_tanh:
    case Activation::geglu:
      return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x)))) / 2;
    case Activation::silu:
    case Activation::swiglu: return x / (1 + std::exp(-x));
    case Activation::relu2: return x > 0 ? x * x : 0;
    case Activation::swiglu_clamped: return std::min(x, 7.0) / (1 + std::exp(-1.702 * std::min(x, 7.0)));
  }
  throw std::logic_error("there is no such activation");
}

/// What a gated activation multiplies by.
double up_factor(Activation activation, double up) {
  return activation == Activation::swiglu_clamped ? std::clamp(up, -7.0, 7.0) + 1 : up;
}

template <class A, class W>
Values multiply(const A& a, const W& w, Extents size) {
  Values sums(size.m * size.n);
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    for (int64_t k = 0; k < size.k; ++k) sums[i] += a[(i / size.n * size.k) + k] * w[(i % size.n * size.k) + k];
  }
  return sums;
}

/// A random epilogue over (m, n) sums, and the result that it should give.
struct Finish {
  Finish(Device device, Random& random, Activation activation, Extents size, const Values& sums)
      : cols(is_gated(activation) ? size.n / 2 : size.n),
        bias(device, random.float_type(), {size.n}),
        residual(device, random.float_type(), {size.m, cols}, random.layout()),
        epilogue{.activation = activation},
        result{random.float_type(), {size.m, cols}, random.layout(), {}, activation > Activation::relu ? 1e-4 : 0} {
    if (random.coin()) epilogue.bias = bias.fill(random, 4).view();
    if (random.coin()) epilogue.residual = residual.fill(random, 4).view();
    for (int64_t i = 0; i < size.m * cols; ++i) {
      const auto biased = [&](int64_t col) { return sums[(i / cols * size.n) + col] + bias[col]; };
      const double up = is_gated(activation) ? up_factor(activation, biased((i % cols) + cols)) : 1;
      result.expected.push_back((activated(activation, biased(i % cols)) * up) + residual[i]);
    }
  }

  int64_t cols;
  Tensor bias, residual;
  Epilogue epilogue;
  Result result;
};

Activation activation_for(unsigned seed) {
  std::vector<Activation> activations;
#define TW_ADD(name) \
  if (is_gated(Activation::name) == (seed % 3 == 1)) activations.push_back(Activation::name);
  TW_FOR_EACH_ACTIVATION(TW_ADD)
#undef TW_ADD
  return activations[seed / 3 % activations.size()];
}

Extents ragged_extents(const Subject& subject, Random& random, unsigned seed) {
  const int64_t n = random.between(1, 150);
  if (const int64_t unit = subject.depth_unit; unit > 0) {
    return {random.between(1, subject.most_rows), is_gated(activation_for(seed)) ? round_up(n, 16) : n,
            round_up(random.between(1, subject.most_depth), unit)};
  }
  return {random.between(1, subject.most_rows), is_gated(activation_for(seed)) ? 2 * n : n,
          seed % 11 == 10 ? 0 : random.between(1, subject.most_depth)};
}

int check_unscaled(const Subject& subject, const Tensor& a, const Tensor& w, Extents size,
                   Precision precision = Precision::full) {
  Tensor one(subject.device, DType::f32, {1});
  one.set(0, 1);
  return check(subject, {DType::f32, {size.m, size.n}, Layout::dense, multiply(a, w, size)},
               [&](const auto& out, Options options) {
                 options.precision = precision;
                 if (size_of(a.view().dtype) > 1) return linear(a.view(), w.view(), out, {}, options);
                 return scaled_linear(a.view(), w.view(), one.view(), one.view(), out, {}, options);
               });
}

}  // namespace

void execute(const Call& call) {
  const Guarded workspace(call.workspace_bytes(), kWorkspaceAlignment, /*at_end=*/true);
  call.run(nullptr, std::as_writable_bytes(workspace.bytes()));
}

int check(const Subject& subject, const Result& result,
          const std::function<Call(const TensorView&, const Options&)>& plan) {
  return for_each_algo(subject, [&](const std::string& algo) {
    const Tensor out(subject.device, result.dtype, result.shape, result.layout);
    Call call = plan(out.view(), {.algo = algo});
    if (!algo.empty()) {
      execute(call);
      out.expect(result.expected, result.tolerance);
    }
    return call;
  });
}

int check_plain_product(const Subject& subject, DType input, Extents extents, Precision precision) {
  Random random(extents.k);
  const int limit = input == DType::i8 ? 127 : 4;
  return check_unscaled(
      subject, Tensor(subject.device, input, {extents.m, extents.k}, Layout::pitched).fill(random, limit),
      Tensor(subject.device, input, {extents.n, extents.k}, Layout::pitched).fill(random, limit), extents, precision);
}

int check_biased_product(const Subject& subject, DType input, DType output, Extents size) {
  Random random(size.k);
  const Tensor a = Tensor(subject.device, input, {size.m, size.k}, Layout::pitched).fill(random, 2);
  const Tensor w = Tensor(subject.device, input, {size.n, size.k}, Layout::pitched).fill(random, 2);
  const Tensor bias = Tensor(subject.device, output, {size.n}).fill(random, 4);
  const Tensor a_scale = powers_of_two(subject.device, DType::f32, {size.m}, random);
  const Tensor w_scale = powers_of_two(subject.device, DType::f32, {size.n}, random);
  const bool scaled = size_of(input) == 1;
  Values sums = multiply(a, w, size);
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    sums[i] = (sums[i] * (scaled ? a_scale[i / size.n] * w_scale[i % size.n] : 1)) + bias[i % size.n];
  }
  return check(subject, {output, {size.m, size.n}, Layout::pitched, sums}, [&](const auto& out, const auto& options) {
    if (!scaled) return linear(a.view(), w.view(), out, {.bias = bias.view()}, options);
    return scaled_linear(a.view(), w.view(), a_scale.view(), w_scale.view(), out, {.bias = bias.view()}, options);
  });
}

int check_every_fp8_code(const Subject& subject) {
  Tensor codes(subject.device, DType::e4m3, {256, 1}, Layout::pitched);
  for (int code = 0; code < 256; ++code) {
    const int exponent = code / 8 % 16;
    const double magnitude =
        code % 128 == 127 ? NAN : std::ldexp((code % 8) + (exponent > 0 ? 8 : 0), std::max(exponent, 1) - 10);
    codes.set(code, code < 128 ? magnitude : -magnitude);
  }
  Tensor one(subject.device, DType::e4m3, {1, 1});
  one.set(0, 1);
  return check_unscaled(subject, codes, one, {256, 1, 1}) + check_unscaled(subject, one, codes, {1, 256, 1});
}

int check_linear(const Subject& subject, DType input, unsigned seed) {
  Random random(seed);
  const Device device = subject.device;
  const Extents size = ragged_extents(subject, random, seed);
  const Tensor a = Tensor(device, input, {size.m, size.k}, subject.input_layout(random)).fill(random, 2);
  const Tensor w = Tensor(device, input, {size.n, size.k}, subject.input_layout(random)).fill(random, 2);
  const Tensor a_scale = powers_of_two(device, DType::f32, {size.m}, random);
  const Tensor w_scale = powers_of_two(device, DType::f32, {size.n}, random);
  const bool scaled = size_of(input) == 1;
  Values sums = multiply(a, w, size);
  for (int64_t i = 0; scaled && i < std::ssize(sums); ++i) sums[i] *= a_scale[i / size.n] * w_scale[i % size.n];
  const Finish finish(device, random, activation_for(seed), size, sums);
  return check(subject, finish.result, [&](const auto& out, const auto& options) {
    if (!scaled) return linear(a.view(), w.view(), out, finish.epilogue, options);
    return scaled_linear(a.view(), w.view(), a_scale.view(), w_scale.view(), out, finish.epilogue, options);
  });
}

int check_block_scaled(const Subject& subject, unsigned seed) {
  Random random(seed);
  const Device device = subject.device;
  Extents size = ragged_extents(subject, random, seed);
  size.k += 129;  // With fewer, these would be row scales.
  const int64_t across = ceil_div(size.k, 128);
  const Tensor a = Tensor(device, DType::e4m3, {size.m, size.k}, random.layout()).fill(random, 2);
  const Tensor a_scale = Tensor(device, DType::f32, {size.m, across}, random.layout()).fill(random, 3, 0.125);
  const Checkpoint w = byte_checkpoint(device, WeightFormat::fp8, size, /*blocks=*/true, random);
  Values scaled(size.m * size.k);
  for (int64_t i = 0; i < std::ssize(scaled); ++i)
    scaled[i] = a[i] * a_scale[(i / size.k * across) + (i % size.k / 128)];
  const Finish finish(device, random, activation_for(seed), size, multiply(scaled, w.weight, size));
  return check(subject, finish.result, [&](const auto& out, const auto& options) {
    return scaled_linear(a.view(), w.data.view(), a_scale.view(), w.scale.view(), out, finish.epilogue, options);
  });
}

int check_batched_matmul(const Subject& subject, DType input, unsigned seed) {
  Random random(seed);
  const int64_t batch = random.between(1, 3);
  const Extents size{random.between(64, 100), random.between(64, 140), random.between(1, 200)};
  const Tensor a = Tensor(subject.device, input, {batch, size.m, size.k}, random.layout()).fill(random, 4);
  const Tensor b = Tensor(subject.device, input, {batch, size.k, size.n}, random.layout()).fill(random, 4);
  Values sums(batch * size.m * size.n);
  for (int64_t i = 0; i < std::ssize(sums); ++i) {
    const int64_t row = i / size.n;
    for (int64_t k = 0; k < size.k; ++k)
      sums[i] += a[(row * size.k) + k] * b[(((row / size.m * size.k) + k) * size.n) + (i % size.n)];
  }
  return check(subject, {DType::f32, {batch, size.m, size.n}, random.layout(), sums},
               [&](const auto& out, const auto& options) { return matmul(a.view(), b.view(), out, options); });
}

int check_packed(const Subject& subject, DType input, WeightFormat format, unsigned seed) {
  Random random(seed);
  Extents size = ragged_extents(subject, random, seed);
  const Checkpoint checkpoint = random_checkpoint(subject.device, format, size, seed, random);
  const QuantizedWeight source = checkpoint.source(format);
  PackedWeight weight = PackedWeight::describe(
      source, subject.depth_unit > 0 ? is_gated(activation_for(seed)) : size.n % 2 == 0 && random.coin());
  const Guarded storage(weight.bytes(), 128, /*at_end=*/true);
  weight.storage = storage.data();
  execute(pack_weight(source, weight));
  const Tensor a = Tensor(subject.device, input, {size.m, size.k}, subject.input_layout(random)).fill(random, 2);
  const Finish finish(subject.device, random, activation_for(seed), size, multiply(a, checkpoint.weight, size));
  return check(subject, finish.result, [&](const auto& out, const auto& options) {
    return linear(a.view(), weight, out, finish.epilogue, options);
  });
}

int check_conv1d(const Subject& subject, unsigned seed) {
  Random random(seed);
  const Device device = subject.device;
  const int64_t channels = random.between(1, 40);
  const int64_t history = random.between(1, 4);
  const int64_t cut = random.between(1, 5);
  const int64_t tokens = cut + random.between(1, 30);
  const Tensor x = Tensor(device, random.float_type(), {channels, tokens}, random.layout()).fill(random, 3);
  const Tensor weight = Tensor(device, random.float_type(), {channels, history + 1}).fill(random, 3);
  Tensor offsets(device, DType::i32, {3});
  Tensor resumes(device, DType::i32, {2});
  for (int i = 0; i < 3; ++i) offsets.set(i, static_cast<double>(std::array<int64_t, 3>{0, cut, tokens}[i]));
  for (int i = 0; i < 2; ++i) resumes.set(i, 1);

  return for_each_algo(subject, [&](const std::string& algo) {
    const Tensor states = Tensor(device, DType::bf16, {2, channels, history}, Layout::pitched).fill(random, 3);
    const Tensor out(device, DType::f32, {channels, tokens}, random.layout());
    Call call = causal_conv1d_varlen(
        x.view(), {.weight = weight.view(), .activation = Activation::silu, .states = states.view()},
        {.offsets = offsets.view(), .has_initial_state = resumes.view()}, out.view(), algo);
    if (algo.empty()) return call;
    execute(call);
    Values outputs(channels * tokens);
    Values new_states;
    for (int64_t line = 0; line < 2 * channels; ++line) {
      const int64_t channel = line % channels;
      Values window;
      for (int64_t i = 0; i < history; ++i) window.push_back(states[(line * history) + i]);
      for (int64_t t = line < channels ? 0 : cut; t < (line < channels ? cut : tokens); ++t) {
        window.push_back(x[(channel * tokens) + t]);
        double sum = 0;
        for (int64_t tap = 0; tap <= history; ++tap) sum += window[tap] * weight[(channel * (history + 1)) + tap];
        outputs[(channel * tokens) + t] = activated(Activation::silu, sum);
        window.erase(window.begin());
      }
      new_states.insert(new_states.end(), window.begin(), window.end());
    }
    out.expect(outputs, 1e-5);
    states.expect(new_states);
    return call;
  });
}

int check_quantize_rows(const Subject& subject, unsigned seed) {
  Random random(seed);
  const int64_t rows = random.between(1, 20);
  const int64_t cols = random.between(1, 90);
  Tensor x = Tensor(subject.device, DType::f32, {rows, cols}, random.layout()).fill(random, 500, 0.5);
  for (int64_t row = 0; row < rows; ++row) x.set((row * cols) + random.between(0, cols - 1), 254);
  Values codes;
  for (int64_t i = 0; i < rows * cols; ++i) codes.push_back(std::nearbyint(x[i] / 2));
  return for_each_algo(subject, [&](const std::string& algo) {
    const Tensor q(subject.device, DType::i8, {rows, cols}, Layout::pitched);
    const Tensor scale(subject.device, DType::f32, {rows});
    Call call = quantize_rows(x.view(), DType::i8, q.view(), scale.view(), algo);
    if (algo.empty()) return call;
    execute(call);
    q.expect(codes);
    scale.expect(Values(rows, 2));
    return call;
  });
}

int check_quantize_groups(const Subject& subject, unsigned seed) {
  Random random(seed);
  const int64_t rows = random.between(1, 20);
  const int64_t cols = random.between(129, 400);
  const int64_t groups = ceil_div(cols, 128);
  Tensor x(subject.device, DType::f32, {rows, cols}, random.layout());
  Values codes;
  Values scales;
  for (int64_t i = 0; i < rows * cols; ++i) {
    const bool starts = i % cols % 128 == 0;
    if (starts) scales.push_back(std::ldexp(1, static_cast<int>(random.between(-4, 4))));
    const double steps = starts ? -127 : static_cast<double>(random.between(-500, 500)) / 4;
    x.set(i, steps * scales.back());
    codes.push_back(std::nearbyint(steps));
  }
  return for_each_algo(subject, [&](const std::string& algo) {
    const Tensor q(subject.device, DType::i8, {rows, cols}, Layout::pitched);
    const Tensor scale(subject.device, DType::f32, {rows, groups},
                       seed % 2 == 0 ? Layout::transposed : Layout::pitched);
    Call call = quantize_rows(x.view(), DType::i8, q.view(), scale.view(), algo, 128);
    if (algo.empty()) return call;
    execute(call);
    q.expect(codes);
    scale.expect(scales);
    return call;
  });
}

int check_quantize_spans(const Subject& subject, unsigned seed) {
  Random random(seed);
  const int64_t cols = random.between(1, seed % 4 == 0 ? 9000 : 700);
  const int64_t rows = random.between(1, 1 + (4000 / cols));
  const std::optional<int64_t> size =
      std::array<std::optional<int64_t>, 3>{{{}, 128, random.between(1, 300)}}[seed % 3];
  const int64_t length = size.value_or(cols);
  const DType code = random.coin() ? DType::i8 : DType::e4m3;
  const auto layout = static_cast<Layout>(random.between(0, 2));
  Tensor x(subject.device, random.float_type(), {rows, cols}, static_cast<Layout>(random.between(0, 2)));
  Values codes(rows * cols);
  Values scales;
  for (int64_t first = 0, count = 0; first < rows * cols; first += count) {
    count = std::min(length, cols - (first % cols));
    const double scale = std::ldexp(1, static_cast<int>(random.between(-4, 4)));
    const int64_t kind = random.between(0, 11);
    const int64_t peak = first + random.between(0, count - 1);
    for (int64_t i = first; i < first + count; ++i) {
      // E4M3 has each whole number from 8 to 16, so in both formats these halves are ties that go to the even code.
      double steps = static_cast<double>(random.between(16, 32)) * (random.coin() ? 0.5 : -0.5);
      if (i == peak) steps = code == DType::i8 ? -127 : -448;
      x.set(i, kind == 0 ? 0 : steps * scale);
      codes[i] = kind > 2 ? std::nearbyint(steps) : 0;
    }
    if (kind == 1 || kind == 2) x.set(peak, kind == 1 ? NAN : INFINITY);
    scales.push_back(kind > 2 ? scale : kind == 0 ? 0 : NAN);
  }
  return for_each_algo(subject, [&](const std::string& algo) {
    const Tensor q(subject.device, code, {rows, cols}, layout);
    const Tensor scale(subject.device, DType::f32, size ? Shape{rows, ceil_div(cols, length)} : Shape{rows}, layout);
    Call call = quantize_rows(x.view(), code, q.view(), scale.view(), algo, size);
    if (algo.empty()) return call;
    execute(call);
    q.expect(codes);
    scale.expect(scales);
    return call;
  });
}

int count_failures(const std::function<void()>& checks) {
  testing::TestPartResultArray failures;
  const testing::ScopedFakeTestPartResultReporter reporter(&failures);
  for (const bool first : {false, true}) {
    reversed = first;
    try {
      checks();
    } catch (const std::runtime_error& hang) {
      ADD_FAILURE() << hang.what();
    }
  }
  return failures.size();
}

void check_every_product(const Subject& subject, unsigned rounds, bool with_fp32) {
  unsigned seed = 0;
  const auto repeat = [&](const char* kind, const std::function<int()>& one_case) {
    for (unsigned round = 0; round < rounds; ++round, ++seed) {
      SCOPED_TRACE(std::string(kind) + ", seed " + std::to_string(seed));
      EXPECT_GT(one_case(), 0);
    }
  };
  for (const DType input : {DType::i8, DType::e4m3})
    repeat("scaled_linear", [&] { return check_linear(subject, input, seed); });
  for (const DType input : std::span(kFloats).subspan(with_fp32 ? 0 : 1)) {
    repeat("linear", [&] { return check_linear(subject, input, seed); });
    repeat("matmul", [&] { return check_batched_matmul(subject, input, seed); });
    repeat("conv2d", [&] { return check_convolution(subject, Convolution::flat, input, seed); });
    const Convolution other = input == DType::f16 ? Convolution::upsampled : Convolution::volume;
    repeat("conv3d or upsampling", [&] { return check_convolution(subject, other, input, seed); });
    for (const WeightFormat format : kFormats) {
      if (input == DType::f32 || (!with_fp32 && input == DType::f16 && format == WeightFormat::mxfp4)) continue;
      repeat("packed", [&] { return check_packed(subject, input, format, seed); });
    }
  }
}

}  // namespace tilewright::model
