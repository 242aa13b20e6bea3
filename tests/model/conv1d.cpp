#include "model/conv1d.hpp"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "model/machine.hpp"
#include "model/tensor.hpp"

namespace tilewright::model {
namespace {

using Values = std::vector<double>;

/// The CPU's validation would refuse a slot outside the pool, so there it is padding too.
int64_t bad_slot(Device device, int64_t slots) { return device.kind == DeviceKind::cpu ? -1 : slots; }

/// Few sequences or more than a block lists at once. Some end near the edges of tiles, and they may be far from even.
std::vector<int64_t> random_offsets(Random& random) {
  std::vector<int64_t> offsets{random.between(0, 3) > 0 ? 0 : random.between(1, 300)};
  const bool many = random.between(0, 2) == 0;
  const int64_t longest = random.between(1, many || random.coin() ? 4 : 40);
  for (int64_t left = many ? random.between(28, 800) : random.between(0, 20); left > 0; --left) {
    const bool is_long = random.between(0, many ? 150 : 4) == 0;
    offsets.push_back(offsets.back() + (is_long ? random.between(248, 264) : random.between(0, longest)));
  }
  return offsets;
}

struct Prefill {
  Prefill(Device where, unsigned seed) : device(where), random(seed) {
    const bool all_live = random.coin();
    std::vector<int64_t> order(sequences);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    for (int64_t i = 0; i <= sequences; ++i) offsets.set(i, static_cast<double>(starts[i]));
    for (int64_t i = 0; i < sequences; ++i) {
      const int64_t kind = random.between(all_live ? 2 : 0, 15);  // 0 is padding, and 1 is outside the pool
      slots.set(i, static_cast<double>(kind == 0 ? -1 : kind == 1 ? bad_slot(device, sequences) : order[i]));
      resumes.set(i, kind % 4 == 3 ? 0 : 1);
    }
    x.set(random.between(0, (channels * tokens) - 1), NAN);
  }

  /// Fills `outputs`, and changes `states` in place.
  void follow(int64_t sequence, int64_t channel, Values& outputs, Values& states) const {
    const auto slot = static_cast<int64_t>(slots[sequence]);
    const int64_t first = (channel * tokens) + starts[sequence];
    const int64_t last = (channel * tokens) + starts[sequence + 1];
    if (slot == sequences) std::fill(outputs.begin() + first, outputs.begin() + last, NAN);
    if (slot < 0 || slot == sequences || first == last) return;
    const auto state = states.begin() + (((slot * channels) + channel) * entries);
    Values inputs = resumes[sequence] != 0 ? Values(state, state + entries) : Values(entries, 0);
    for (int64_t at = first; at < last; ++at) {
      inputs.push_back(x[at]);
      outputs[at] = bias[channel];
      for (int64_t tap = 0; tap < width; ++tap)
        outputs[at] += inputs.end()[tap - width] * weight[(channel * width) + tap];
      if (activation == Activation::silu) outputs[at] /= 1 + std::exp(-outputs[at]);
    }
    std::copy(inputs.end() - entries, inputs.end(), state);
  }

  Tensor new_states() { return Tensor(device, type, {sequences, channels, entries}, state_layout).fill(random, 3); }
  [[nodiscard]] Tensor new_out() const { return {device, type, {channels, tokens}, out_layout}; }

  Device device;
  Random random;
  std::vector<int64_t> starts = random_offsets(random);
  int64_t sequences = std::ssize(starts) - 1;
  int64_t tokens = starts.back() + (random.coin() ? 1 : random.between(1, 300));
  int64_t channels = random.coin() ? 8 * random.between(1, 5) : random.between(2, 40);
  int64_t width = random.coin() ? 4 : random.between(1, 6);
  int64_t entries = greater<int64_t>(width - random.between(0, 1), 1);
  Activation activation = random.coin() ? Activation::silu : Activation::none;
  DType type = random.float_type();
  Layout layout = random.layout();
  /// Half of the outputs are aligned differently from x.
  Layout out_layout =
      layout == Layout::transposed || random.coin() ? layout : static_cast<Layout>(random.between(0, 2));
  Layout state_layout = random.coin() ? Layout::transposed : Layout::dense;
  Tensor x = Tensor(device, type, {channels, tokens}, layout).fill(random, 3);
  Tensor weight = Tensor(device, type, {channels, width}).fill(random, 3);
  Tensor bias = Tensor(device, type, {channels}).fill(random, 3);
  Tensor offsets{device, DType::i32, {sequences + 1}};
  Tensor slots{device, DType::i32, {sequences}};
  Tensor resumes{device, DType::u8, {sequences}};
};

Call call_of(const Prefill& c, const Tensor& states, const Tensor& out, const std::string& algo) {
  return causal_conv1d_varlen(c.x.view(),
                              {.weight = c.weight.view(),
                               .bias = c.bias.view(),
                               .activation = c.activation,
                               .states = states.view(),
                               .slots = c.slots.view()},
                              {.offsets = c.offsets.view(), .has_initial_state = c.resumes.view()}, out.view(), algo);
}

/// Returns the algo's plan. With no algo it runs nothing.
Explanation check(Prefill& c, const std::string& algo) {
  const Tensor states = c.new_states();
  const Tensor out = c.new_out();
  const Call call = call_of(c, states, out, algo);
  if (algo.empty()) return call.explain();
  execute(call);
  Values outputs(c.channels * c.tokens);
  Values new_states(states.view().elements());
  for (int64_t i = 0; i < std::ssize(new_states); ++i) new_states[i] = states[i];
  for (int64_t i = 0; i < c.sequences * c.channels; ++i) c.follow(i / c.channels, i % c.channels, outputs, new_states);
  out.expect(outputs, c.activation == Activation::silu ? 2e-6 : 0);
  states.expect(new_states);
  return call.explain();
}

/// A batch of equal sequences, whose states may be long, circular, and of another type.
struct Update {
  Update(Device where, unsigned seed) : device(where), random(seed) {
    for (int64_t i = 0; i < batch; ++i) {
      const int64_t kind = random.between(0, 9);
      slots.set(i, static_cast<double>(kind == 0 ? -1 : kind == 1 ? bad_slot(device, batch) : batch - 1 - i));
      positions.set(i, static_cast<double>(random.between(0, 20)));
    }
  }

  /// Fills `outputs`, and changes `states` in place.
  void follow(int64_t sequence, int64_t channel, Values& outputs, Values& states) const {
    const auto slot = static_cast<int64_t>(slots[sequence]);
    const int64_t first = ((sequence * channels) + channel) * tokens;
    if (slot == batch) std::fill_n(outputs.begin() + first, tokens, NAN);
    if (slot < 0 || slot == batch) return;
    const auto state = states.begin() + (((slot * channels) + channel) * entries);
    const int64_t oldest = circular ? static_cast<int64_t>(positions[sequence]) : 0;
    Values inputs;
    for (int64_t i = 0; i < entries; ++i) inputs.push_back(state[(oldest + i) % entries]);
    for (int64_t at = first; at < first + tokens; ++at) {
      inputs.push_back(x[at]);
      for (int64_t tap = 0; tap < width; ++tap)
        outputs[at] += inputs.end()[tap - width] * weight[(channel * width) + tap];
    }
    for (int64_t i = 0; i < entries; ++i) state[circular ? (oldest + tokens + i) % entries : i] = inputs[tokens + i];
  }

  Device device;
  Random random;
  int64_t batch = random.between(1, 5);
  int64_t tokens = random.between(1, random.coin() ? 3 : 45);
  int64_t channels = random.coin() ? 8 * random.between(1, 3) : random.between(1, 20);
  int64_t width = random.coin() ? 4 : random.between(1, 4);
  int64_t entries = greater<int64_t>(width - 1, 1) + (random.coin() ? 0 : random.between(1, 7));
  bool circular = random.coin();
  DType type = random.float_type();
  DType state_type = random.between(0, 3) > 0 ? type : random.float_type();
  Layout layout = random.coin() ? Layout::transposed : random.layout();
  Tensor x = Tensor(device, type, {batch, channels, tokens}, layout).fill(random, 3);
  Tensor weight = Tensor(device, random.coin() ? type : DType::f32, {channels, width}).fill(random, 3);
  Tensor slots{device, DType::i32, {batch}};
  Tensor positions{device, DType::i32, {batch}};
};

Explanation check(Update& c, const std::string& algo) {
  const Tensor states = Tensor(c.device, c.state_type, {c.batch, c.channels, c.entries}, c.layout).fill(c.random, 3);
  const Tensor out(c.device, c.type, {c.batch, c.channels, c.tokens}, c.layout);
  const Call call =
      causal_conv1d_update(c.x.view(), {.weight = c.weight.view(), .states = states.view(), .slots = c.slots.view()},
                           out.view(), c.circular ? OptionalView(c.positions.view()) : std::nullopt, algo);
  if (algo.empty()) return call.explain();
  execute(call);
  Values outputs(out.view().elements());
  Values new_states(states.view().elements());
  for (int64_t i = 0; i < std::ssize(new_states); ++i) new_states[i] = states[i];
  for (int64_t i = 0; i < c.batch * c.channels; ++i) c.follow(i / c.channels, i % c.channels, outputs, new_states);
  out.expect(outputs);
  states.expect(new_states);
  return call.explain();
}

/// Speculative decoding: equal sequences or packed ones, of which some have counts or lengths that are out of range.
struct Rollback {
  Rollback(Device where, unsigned seed) : device(where), random(seed) {
    int64_t end = packed ? random.between(0, 1) : 0;
    for (int64_t i = 0; i < batch; ++i) {
      int64_t kind = random.between(0, 11);
      // With host tensors, a wrong count or length is refused before the launch, so no kernel meets one.
      if (device.kind == DeviceKind::cpu && kind <= 3) kind = 0;
      slots.set(i, static_cast<double>(kind == 0 ? -1 : batch - 1 - i));
      accepted.set(i, static_cast<double>(kind == 1 ? 0 : kind == 2 ? room + 1 : random.between(1, room)));
      offsets.set(i, static_cast<double>(end));
      end += packed ? random.between(0, kind == 3 ? room + 1 : room) : tokens;
    }
    offsets.set(batch, static_cast<double>(end));
    shape = packed ? Shape{end + 1, channels} : Shape{batch, channels, tokens};
  }

  /// Fills `outputs`, and changes `states` in place.
  void follow(int64_t sequence, int64_t channel, const Tensor& x, Values& outputs, Values& states) const {
    const auto start = static_cast<int64_t>(offsets[sequence]);
    const int64_t length = static_cast<int64_t>(offsets[sequence + 1]) - start;
    const auto kept = static_cast<int64_t>(accepted[sequence]);
    const auto at = [&](int64_t t) {
      return packed ? ((start + t) * channels) + channel : (((sequence * channels) + channel) * tokens) + t;
    };
    if (slots[sequence] < 0 || length == 0) return;
    if (kept < 1 || kept > room || length > room) {
      for (int64_t t = 0; t < length; ++t) outputs[at(t)] = NAN;
      return;
    }
    const auto state = states.begin() + (((static_cast<int64_t>(slots[sequence]) * channels) + channel) * entries);
    Values inputs(state + kept - 1, state + kept + width - 2);
    for (int64_t t = 0; t < length; ++t) {
      inputs.push_back(x[at(t)]);
      for (int64_t tap = 0; tap < width; ++tap) outputs[at(t)] += inputs[t + tap] * weight[(channel * width) + tap];
    }
    std::copy(inputs.begin() + 1, inputs.end(), state);
  }

  Device device;
  Random random;
  bool packed = random.coin();
  int64_t batch = random.between(1, 5);
  int64_t room = random.between(1, 7);
  int64_t tokens = random.between(1, room);
  int64_t channels = random.coin() ? 8 * random.between(1, 3) : random.between(1, 20);
  int64_t width = random.between(1, 4);
  int64_t entries = width + room - 2;
  DType type = random.float_type();
  Layout layout = random.coin() ? Layout::transposed : random.layout();
  Tensor weight = Tensor(device, type, {channels, width}).fill(random, 3);
  Tensor slots{device, DType::i32, {batch}};
  Tensor accepted{device, DType::i32, {batch}};
  Tensor offsets{device, DType::i32, {batch + 1}};
  Shape shape;
};

Explanation check(Rollback& c, const std::string& algo) {
  const Layout layout = c.packed && c.random.coin() ? Layout::dense : c.layout;
  const Tensor x = Tensor(c.device, c.type, c.shape, layout).fill(c.random, 3);
  const Tensor states = Tensor(c.device, c.type, {c.batch, c.channels, c.entries}, c.layout).fill(c.random, 3);
  const Tensor out(c.device, c.type, c.shape, layout);
  const Conv1dSteps steps{.accepted = c.accepted.view(),
                          .offsets = c.packed ? OptionalView(c.offsets.view()) : std::nullopt};
  const Call call = causal_conv1d_update(
      x.view(), {.weight = c.weight.view(), .states = states.view(), .slots = c.slots.view()}, steps, out.view(), algo);
  if (algo.empty()) return call.explain();
  execute(call);
  Values outputs(out.view().elements());
  Values new_states(states.view().elements());
  for (int64_t i = 0; i < std::ssize(new_states); ++i) new_states[i] = states[i];
  for (int64_t i = 0; i < c.batch * c.channels; ++i) c.follow(i / c.channels, i % c.channels, x, outputs, new_states);
  out.expect(outputs);
  states.expect(new_states);
  return call.explain();
}

template <class Case>
RouteCounts check_cases(const Subject& subject, unsigned seeds, const std::function<void(bool)>& before_each) {
  RouteCounts runs;
  for (unsigned seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) {
    Case one(subject.device, seed);
    for (const std::string& algo : check(one, "").algos) {
      if (!algo.starts_with(subject.prefix)) continue;
      const std::string route = algo.substr(0, algo.find(':', subject.prefix.size()));
      if (route != algo && one.random.between(0, 3) > 0) continue;
      SCOPED_TRACE("seed " + std::to_string(seed) + ", " + algo);
      set_waves_reversed(one.random.coin());
      if (before_each) before_each(one.random.coin());
      check(one, algo);
      ++runs[route];
    }
  }
  return runs;
}

}  // namespace

RouteCounts check_prefill(const Subject& subject, unsigned seeds, const std::function<void(bool)>& before_each) {
  return check_cases<Prefill>(subject, seeds, before_each);
}

RouteCounts check_update(const Subject& subject, unsigned seeds) { return check_cases<Update>(subject, seeds, {}); }

RouteCounts check_rollback(const Subject& subject, unsigned seeds) { return check_cases<Rollback>(subject, seeds, {}); }

void run_with_wrong_offsets(Device device, unsigned seeds) {
  for (unsigned seed = 0; seed < seeds; ++seed) {
    Prefill prefill(device, seed);
    Random& random = prefill.random;
    for (int64_t left = random.between(1, 1 + (prefill.sequences / 3)); left > 0; --left) {
      const int64_t reach = random.between(0, 7) == 0 ? INT32_MAX : prefill.tokens + 5;
      prefill.offsets.set(random.between(0, prefill.sequences), static_cast<double>(random.between(-reach / 8, reach)));
    }
    for (const std::string& algo : check(prefill, "").algos) {
      if (algo.find(':') != std::string::npos && random.between(0, 3) > 0) continue;
      const Tensor states = prefill.new_states();
      const Tensor out = prefill.new_out();
      EXPECT_NO_THROW(execute(call_of(prefill, states, out, algo))) << "seed " << seed << ", " << algo;
    }
  }
}

}  // namespace tilewright::model
