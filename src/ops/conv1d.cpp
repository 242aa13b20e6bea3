// Validation of the causal conv1d operations, and their route of last resort.
#include <cstdlib>

#include <tilewright/tilewright.hpp>

#include "core/arguments.hpp"
#include "core/planner.hpp"

namespace tilewright {
namespace {

constexpr int64_t kMaxStateLength = 1 << 30;

/// What the operation calls the arguments that errors speak of.
struct Names {
  std::string_view states, slots;
};
constexpr Names kVarlenNames{.states = "conv_states", .slots = "cache_indices"};
constexpr Names kUpdateNames{.states = "conv_state", .slots = "conv_state_indices"};

void check_offsets(std::string_view name, IndexRef offsets, int64_t sequences, int64_t tokens) {
  int64_t least = 0;
  for (int64_t i = 0; i <= sequences; ++i) {
    const int64_t offset = index_or(offsets, i, 0);
    require(offset >= least && offset <= tokens, name, "[", i, "] is ", offset, " but must be from ", least, " to ",
            tokens, ": offsets never decrease, and end within x");
    least = offset;
  }
}

void require_room_for_drafts(const Conv1dParams& params, int64_t tokens) {
  require(tokens <= conv1d::most_tokens(params), "conv_state has Z = ", int64_t{params.state_length},
          ", but with num_accepted_tokens a sequence of ", tokens, " tokens needs Z at least ",
          params.width + tokens - 2);
}

/// Indices are data, so they are checked when the call runs, and only where the host can read them.
class Conv1dWork final : public RoutedWork<Conv1dParams> {
 public:
  using RoutedWork::RoutedWork;

  void launch(const LaunchContext& context) const override {
    if (context.device.kind == DeviceKind::cpu) check_indices();
    RoutedWork::launch(context);
  }

 private:
  void check_indices() const {
    const Conv1dParams& params = problem();
    const bool packed = params.offsets.data != nullptr;
    if (packed) check_offsets("query_start_loc", params.offsets, params.sequences, params.tokens);
    const Names& names = params.resumes ? kUpdateNames : kVarlenNames;
    for (int64_t i = 0; i < params.sequences; ++i) {
      const conv1d::Sequence sequence = conv1d::sequence_at(params, i);
      const bool reading = sequence.read_slot >= params.slots;
      require(sequence.status != conv1d::Status::invalid, reading ? names.slots : "write_indices", "[", i, "] is ",
              reading ? sequence.read_slot : sequence.write_slot, " but ", names.states, " has ", params.slots,
              " slots");
      if (conv1d::rolled_back_sequence_at(params, i).status != conv1d::Status::invalid) continue;
      require_room_for_drafts(params, sequence.length);
      refuse("num_accepted_tokens[", i, "] is ", index_or(params.accepted, i, 1), " but must be from 1 to ",
             conv1d::most_tokens(params), ", which is Z - W + 2");
    }
  }
};

class SimpleConv1dRoute final : public PlainRoute<Conv1dParams> {
 public:
  [[nodiscard]] std::string_view name() const override { return "simple"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override {
    return {Feature::packed_sequences, Feature::circular_states, Feature::packed_updates, Feature::rollback};
  }

  void launch(const Conv1dParams& params, const Plan& /*plan*/, const LaunchContext& context) const override {
    const Backend& backend = backend_for(context.device.kind);
    backend.for_each(Conv1dOutputs{params}, context);
    backend.for_each(Conv1dNewStates{params}, context);
  }
};

IndexRef read_indices(Arguments& arguments, std::string_view name, const OptionalView& view, int64_t count,
                      TypeSet allowed = kIndices) {
  if (!view) return {};
  arguments.read(name, *view, allowed);
  require_shape(name, *view, {count});
  return {.data = view->data, .stride = view->strides[0], .dtype = view->dtype};
}

IndexRef read_offsets(Arguments& arguments, std::string_view name, const TensorView& view) {
  arguments.read(name, view, kIndices);
  require(view.rank == 1 && view.shape[0] > 0, name, " has shape ", view, " but must be (sequences + 1)");
  return {.data = view.data, .stride = view.strides[0], .dtype = view.dtype};
}

/// Comes after all other inputs, so that the states are checked against them.
void read_filter(Conv1dParams& params, Arguments& arguments, const Conv1d& conv, const Names& names) {
  arguments.read("weight", conv.weight, kFloats);
  arguments.read("bias", conv.bias, kFloats);
  const int64_t width = conv.weight.shape[1];
  require(conv.weight.rank == 2 && conv.weight.shape[0] == params.channels && width >= 1 && width <= kMaxConv1dWidth,
          "weight has shape ", conv.weight, " but must be (", params.channels, ", W), with a width W from 1 to ",
          kMaxConv1dWidth);
  require(conv.activation == Activation::none || conv.activation == Activation::silu,
          "activation must be silu or none for a causal conv1d");
  params.weight = matrix_of(conv.weight);
  params.width = static_cast<int32_t>(width);
  params.activation = conv.activation;
  if (const auto& bias = conv.bias) {
    require_shape("bias", *bias, {params.channels});
    params.bias = {.data = bias->data, .stride = bias->strides[0], .dtype = bias->dtype};
  }
  params.read_slots = read_indices(arguments, names.slots, conv.slots, params.sequences);
  params.pad_slot = conv.pad_slot;
  if (const auto& states = conv.states) {
    arguments.write(names.states, *states, kFloats);
    require(states->rank == 3 && states->shape[1] == params.channels && states->shape[2] >= width - 1 &&
                states->shape[2] <= kMaxStateLength,
            names.states, " has shape ", *states, " but must be (slots, ", params.channels, ", Z) with Z at least ",
            width - 1);
    require(states->shape[0] >= (conv.slots ? lesser<int64_t>(params.sequences, 1) : params.sequences), names.states,
            " has ", states->shape[0], " slots, too few for ", params.sequences, " sequences");
    if (states->elements() > 0) params.states = matrix_of(*states);
    params.slots = states->shape[0];
    params.state_length = static_cast<int32_t>(states->shape[2]);
  }
}

Call plan_conv1d(const Conv1dParams& params, const TensorView& x, std::string_view algo) {
  if (x.elements() == 0) return empty_call(x.device);
  return Call(std::make_shared<Conv1dWork>(x.device, params, algo));
}

/// The output keeps x's order of the last two axes, channels and tokens.
TensorView layout_like(const TensorView& x, DType dtype) {
  const int tokens = x.rank - 1;
  const auto transposed = [&](TensorView view) {
    std::swap(view.shape[tokens - 1], view.shape[tokens]);
    std::swap(view.strides[tokens - 1], view.strides[tokens]);
    return view;
  };
  const bool channel_last = x.shape[tokens] > 1 && std::abs(x.strides[tokens - 1]) < std::abs(x.strides[tokens]);
  return channel_last ? transposed(dense_like(transposed(x), dtype)) : dense_like(x, dtype);
}

}  // namespace

const Conv1dRoute& simple_conv1d_route() {
  static const SimpleConv1dRoute route;
  return route;
}

Call causal_conv1d_varlen(const TensorView& x, const Conv1d& conv, const PackedSequences& sequences, const Output& out,
                          std::string_view algo) {
  Arguments arguments;
  arguments.read("x", x, kFloats);
  require_rank("x", x, 2, "(D, T)");
  Conv1dParams params{.x = matrix_of(x), .channels = x.shape[0], .tokens = x.shape[1]};
  params.offsets = read_offsets(arguments, "query_start_loc", sequences.offsets);
  params.sequences = sequences.offsets.shape[0] - 1;
  params.write_slots = read_indices(arguments, "write_indices", sequences.write_slots, params.sequences);
  params.has_initial_state = read_indices(arguments, "has_initial_state", sequences.has_initial_state, params.sequences,
                                          {DType::boolean, DType::u8, DType::i32, DType::i64});
  read_filter(params, arguments, conv, kVarlenNames);
  params.out = matrix_of(arguments.result("out", out, layout_like(x, result_type(out, conv.out_dtype, x.dtype))));
  return plan_conv1d(params, x, algo);
}

Call causal_conv1d_update(const TensorView& x, const Conv1d& conv, const Output& out,
                          const OptionalView& ring_positions, std::string_view algo) {
  return causal_conv1d_update(x, conv, Conv1dSteps{.ring_positions = ring_positions}, out, algo);
}

Call causal_conv1d_update(const TensorView& x, const Conv1d& conv, const Conv1dSteps& steps, const Output& out,
                          std::string_view algo) {
  Arguments arguments;
  arguments.read("x", x, kFloats);
  const bool packed = steps.offsets.has_value();
  if (packed) require_rank("x", x, 2, "(T, D) with query_start_loc");
  if (x.rank != 2) require_rank("x", x, 3, "(B, D) or (B, D, L)");
  require(!steps.ring_positions || (!packed && !steps.accepted),
          "cache_seqlens cannot be given with num_accepted_tokens or query_start_loc");
  require(!steps.accepted || conv.states, "num_accepted_tokens needs a conv_state");
  const auto with_tokens = [&](const TensorView& view) {
    return matrix_of(packed ? view.permuted({1, 0}) : (view.rank == 2 ? unsqueezed(view, 2) : view));
  };
  Conv1dParams params{.x = with_tokens(x),
                      .sequences = x.shape[0],
                      .channels = x.shape[1],
                      .tokens = x.rank == 2 ? 1 : x.shape[2],
                      .resumes = true};
  if (steps.offsets) {
    params.offsets = read_offsets(arguments, "query_start_loc", *steps.offsets);
    params.sequences = steps.offsets->shape[0] - 1;
    params.tokens = x.shape[0];
  }
  params.ring_positions = read_indices(arguments, "cache_seqlens", steps.ring_positions, params.sequences);
  params.accepted = read_indices(arguments, "num_accepted_tokens", steps.accepted, params.sequences);
  read_filter(params, arguments, conv, kUpdateNames);
  if (steps.accepted && !packed) require_room_for_drafts(params, params.tokens);
  const DType dtype = result_type(out, conv.out_dtype, x.dtype);
  params.out = with_tokens(arguments.result("out", out, x.rank == 2 ? dense_like(x, dtype) : layout_like(x, dtype)));
  return plan_conv1d(params, x, algo);
}

Call causal_conv1d_varlen_states(const TensorView& x, const TensorView& offsets, int64_t length, const Output& out) {
  Arguments arguments;
  arguments.read("x", x, kFloats);
  require_rank("x", x, 2, "(T, D)");
  require(length >= 0, "state_len is ", length, " but must not be negative");
  Conv1dStatesParams params{.x = matrix_of(x.permuted({1, 0})),
                            .offsets = read_offsets(arguments, "cu_seqlens", offsets),
                            .sequences = offsets.shape[0] - 1,
                            .channels = x.shape[1],
                            .tokens = x.shape[0],
                            .length = length};
  const TensorView layout =
      TensorView::dense(nullptr, result_type(out, {}, x.dtype), {params.sequences, length, params.channels}, x.device);
  params.out = matrix_of(arguments.result("out", out, layout.permuted({0, 2, 1})));
  return fixed_call(x.device, 0, [params](const Backend& backend, const LaunchContext& context) {
    if (backend.kind() == DeviceKind::cpu) check_offsets("cu_seqlens", params.offsets, params.sequences, params.tokens);
    backend.for_each(Conv1dLastTokens{params}, context);
  });
}

}  // namespace tilewright
