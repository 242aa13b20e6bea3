// tilewright._native. The documented signatures are in the Python package; these are positional, in the order of
// the operators' schemas.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/errors.hpp"
#include "frame.hpp"
#include "kernels/formats/list.hpp"
#include "mapped_weights.hpp"
#include "pytorch.hpp"
#include "shutdown.hpp"

namespace tilewright::python {
namespace {

using Arg = nb::handle;

std::optional<int64_t> to_group_size(Arg value) {
  return value.is_none() ? std::nullopt : std::optional(to_integer("group_size", value));
}

Epilogue epilogue_of(Frame& frame, Arg bias, Arg activation, Arg residual) {
  return {.bias = frame.read_optional("bias", bias),
          .activation = to_activation(activation),
          .residual = frame.read_optional("residual", residual)};
}

/// `description` is (n, k, format, gated, block_scaled), and then (groups, scale_type, has_group_index) if the format's
/// groups are the weight's own. A stack has all eight, and then its number of experts.
nb::tuple description_of(const PackedWeight& weight) {
  nb::tuple all = nb::make_tuple(weight.n, weight.k, text(weight.format), weight.gated, weight.block_scaled);
  if (info_of(weight.format).scaling != Scaling::affine_groups && weight.experts == 0) return all;
  all = nb::tuple(all + nb::make_tuple(weight.groups, text(weight.scale_type), weight.has_group_index));
  return weight.experts == 0 ? all : nb::tuple(all + nb::make_tuple(weight.experts));
}

PackedWeight packed_of(const Frame& frame, const TensorView& storage, const nb::tuple& description,
                       std::string_view name = "weight") {
  PackedWeight weight{.storage = storage.data,
                      .device = storage.device,
                      .n = to_integer("n", description[0]),
                      .k = to_integer("k", description[1]),
                      .format = to_format(description[2]),
                      .gated = nb::cast<bool>(description[3]),
                      .block_scaled = nb::cast<bool>(description[4])};
  // PyTorch's dispatcher drops trailing arguments that have their default values.
  if (description.size() > 5) weight.groups = to_integer("groups", description[5]);
  if (description.size() > 6) weight.scale_type = to_dtype("scale_type", description[6]);
  if (description.size() > 7) weight.has_group_index = nb::cast<bool>(description[7]);
  if (description.size() > 8) weight.experts = to_integer("experts", description[8]);
  const auto bytes = static_cast<int64_t>(weight.bytes());
  if (!frame.has_memory()) return weight;  // Metadata does not say which device's layout the storage has.
  require(storage.dtype == DType::u8 && storage.rank == 1 && storage.shape[0] == bytes &&
              (bytes <= 1 || storage.strides[0] == 1),
          name, "'s storage was not packed for device ", storage.device, ": move it with PackedWeight.to");
  return weight;
}

nb::object matmul_op(Arg a, Arg b, Arg out, const nb::tuple& options) {
  Frame frame("a", a);
  nb::object result;
  frame.run(matmul(frame.first(), frame.read("b", b), frame.output(result, out), to_options(options)));
  return result;
}

nb::object linear_op(Arg x, Arg weight, Arg description, Arg bias, Arg activation, Arg residual, Arg out,
                     const nb::tuple& options) {
  Frame frame("x", x);
  nb::object result;
  const TensorView view = frame.read("weight", weight);
  const Epilogue epilogue = epilogue_of(frame, bias, activation, residual);
  const Output output = frame.output(result, out);
  if (!description.is_none() && frame.has_memory()) keep_mapped_for_metal(weight, view, to_string("algo", options[1]));
  frame.run(description.is_none() ? linear(frame.first(), view, output, epilogue, to_options(options))
                                  : linear(frame.first(), packed_of(frame, view, nb::cast<nb::tuple>(description)),
                                           output, epilogue, to_options(options)));
  return result;
}

nb::object scaled_linear_op(Arg a, Arg weight, Arg a_scale, Arg weight_scale, Arg bias, Arg activation, Arg residual,
                            Arg out, const nb::tuple& options) {
  Frame frame("a", a);
  nb::object result;
  frame.run(scaled_linear(frame.typed(frame.first(), DType::e4m3),
                          frame.typed(frame.read("weight", weight), DType::e4m3), frame.read("a_scale", a_scale),
                          frame.read("weight_scale", weight_scale), frame.output(result, out),
                          epilogue_of(frame, bias, activation, residual), to_options(options)));
  return result;
}

/// A dense stack has no description.
WeightStack stack_of(Frame& frame, std::string_view name, Arg tensor, Arg description, const nb::tuple& options) {
  const TensorView view = frame.read(name, tensor);
  if (description.is_none()) return view;
  if (frame.has_memory()) keep_mapped_for_metal(tensor, view, to_string("algo", options[1]));
  return packed_of(frame, view, nb::cast<nb::tuple>(description), name);
}

nb::object grouped_linear_op(Arg x, Arg weight, Arg description, Arg offsets, Arg bias, Arg activation, Arg out,
                             const nb::tuple& options) {
  Frame frame("x", x);
  nb::object result;
  const WeightStack stack = stack_of(frame, "weight", weight, description, options);
  const GroupedEpilogue epilogue{.bias = frame.read_optional("bias", bias), .activation = to_activation(activation)};
  frame.run(grouped_linear(frame.first(), stack, frame.read("offsets", offsets), frame.output(result, out), epilogue,
                           to_options(options)));
  return result;
}

nb::object moe_op(Arg x, Arg gate_up, Arg down, Arg gate_up_description, Arg down_description, Arg ids, Arg weights,
                  Arg activation, Arg gate_up_bias, Arg down_bias, Arg expert_map, Arg residual, Arg out,
                  const nb::tuple& options) {
  Frame frame("x", x);
  nb::object result;
  const Experts experts{.gate_up = stack_of(frame, "gate_up", gate_up, gate_up_description, options),
                        .down = stack_of(frame, "down", down, down_description, options),
                        .activation = to_activation(activation),
                        .gate_up_bias = frame.read_optional("gate_up_bias", gate_up_bias),
                        .down_bias = frame.read_optional("down_bias", down_bias)};
  const ExpertRouting routing{.ids = frame.read("expert_ids", ids),
                              .weights = frame.read("expert_weights", weights),
                              .expert_map = frame.read_optional("expert_map", expert_map)};
  frame.run(moe(frame.first(), experts, routing, frame.output(result, out), frame.read_optional("residual", residual),
                to_options(options)));
  return result;
}

nb::tuple quantize_rows_op(Arg x, Arg dtype, Arg algo, Arg group_size) {
  Frame frame("x", x);
  nb::object q;
  nb::object scale;
  frame.run(quantize_rows(frame.first(), to_dtype("dtype", dtype), frame.output(q), frame.output(scale),
                          to_string("algo", algo), to_group_size(group_size)));
  return nb::make_tuple(q, scale);
}

/// With a residual, it returns the sum too.
nb::object rms_norm_op(Arg x, Arg residual, Arg weight, Arg eps, Arg weight_offset, Arg activation, Arg axis, Arg out,
                       const nb::tuple& options) {
  Frame frame("x", x);
  nb::object result;
  nb::object sum;
  const RmsNorm norm{.weight = frame.read_optional("weight", weight),
                     .eps = to_float("eps", eps),
                     .weight_offset = to_float("weight_offset", weight_offset),
                     .activation = to_activation(activation),
                     .axis = to_integer("axis", axis)};
  const std::string_view algo = to_string("algo", options[1]);
  if (residual.is_none()) {
    frame.run(rms_norm(frame.first(), norm, frame.output(result, out), algo));
    return result;
  }
  frame.run(add_rms_norm(frame.first(), frame.read("residual", residual), norm, frame.output(result, out),
                         frame.output(sum), algo));
  return nb::make_tuple(result, sum);
}

/// `names` are those of the first three arguments.
GroupNorm group_norm_of(Frame& frame, const std::array<const char*, 3>& names, Arg groups, Arg weight, Arg bias,
                        Arg eps, Arg activation) {
  return {.groups = to_integer(names[0], groups),
          .weight = frame.read_optional(names[1], weight),
          .bias = frame.read_optional(names[2], bias),
          .eps = to_float("eps", eps),
          .activation = to_activation(activation)};
}

nb::object group_norm_op(Arg x, Arg groups, Arg weight, Arg bias, Arg eps, Arg activation, Arg out,
                         const nb::tuple& options) {
  Frame frame("x", x);
  nb::object result;
  const GroupNorm norm = group_norm_of(frame, {"groups", "weight", "bias"}, groups, weight, bias, eps, activation);
  frame.run(group_norm(frame.first(), norm, frame.output(result, out), to_string("algo", options[1])));
  return result;
}

nb::tuple rotary_op(Arg q, Arg k, Arg cos, Arg sin, Arg q_weight, Arg k_weight, Arg eps, Arg weight_offset, Arg algo) {
  Frame frame("q", q);
  nb::object q_out;
  nb::object k_out;
  const Rotary rotary{.cos = frame.read("cos", cos),
                      .sin = frame.read("sin", sin),
                      .q_weight = frame.read_optional("q_weight", q_weight),
                      .k_weight = frame.read_optional("k_weight", k_weight),
                      .eps = to_float("eps", eps),
                      .weight_offset = to_float("weight_offset", weight_offset)};
  frame.run(rotary_embedding(frame.first(), frame.read("k", k), rotary, frame.output(q_out), frame.output(k_out),
                             to_string("algo", algo)));
  return nb::make_tuple(q_out, k_out);
}

nb::tuple top_k_op(Arg logits, Arg k, Arg renormalize, Arg algo) {
  Frame frame("logits", logits);
  nb::object weights;
  nb::object ids;
  frame.run(softmax_top_k(frame.first(), to_integer("k", k), static_cast<bool>(nb::bool_(renormalize)),
                          frame.output(weights), frame.output(ids), to_string("algo", algo)));
  return nb::make_tuple(weights, ids);
}

template <auto Convolve, auto ToGeometry>
nb::object conv_op(Arg x, Arg weight, Arg geometry, Arg bias, Arg activation, Arg residual, Arg out,
                   const nb::tuple& options) {
  Frame frame("x", x);
  nb::object result;
  frame.run(Convolve(frame.first(), frame.read("weight", weight), frame.output(result, out),
                     ToGeometry(nb::tuple(geometry)), epilogue_of(frame, bias, activation, residual),
                     to_options(options)));
  return result;
}

nb::object conv2d_group_norm_op(Arg x, Arg weight, Arg geometry, Arg bias, Arg groups, Arg norm_weight, Arg norm_bias,
                                Arg eps, Arg activation, Arg out, const nb::tuple& options) {
  Frame frame("x", x);
  nb::object result;
  const GroupNorm norm = group_norm_of(frame, {"norm_groups", "norm_weight", "norm_bias"}, groups, norm_weight,
                                       norm_bias, eps, activation);
  frame.run(conv2d_group_norm(frame.first(), frame.read("weight", weight), frame.read_optional("bias", bias), norm,
                              frame.output(result, out), to_geometry(nb::tuple(geometry)), to_options(options)));
  return result;
}

Conv1d conv1d_of(Frame& frame, Arg weight, Arg bias, Arg activation, Arg pad_slot, Arg out_dtype) {
  std::string_view name;
  if (!activation.is_none() && !(nb::try_cast(activation, name) && (name == "silu" || name == "swish"))) {
    refuse("activation is ", nb::repr(activation).c_str(),
           " but must be silu or none for a causal conv1d: 'silu', 'swish' or None");
  }
  Conv1d conv{.weight = frame.read("weight", weight),
              .bias = frame.read_optional("bias", bias),
              .activation = to_activation(activation),
              .pad_slot = to_integer("pad_slot_id", pad_slot)};
  if (!out_dtype.is_none()) conv.out_dtype = to_dtype("out_dtype", out_dtype);
  return conv;
}

nb::object varlen_op(Arg x, Arg weight, Arg bias, Arg states, Arg offsets, Arg slots, Arg has_initial_state,
                     Arg write_slots, Arg activation, Arg pad_slot, Arg out, const nb::tuple& options) {
  Frame frame("x", x);
  nb::object result;
  Conv1d conv = conv1d_of(frame, weight, bias, activation, pad_slot, options[0]);
  if (!states.is_none()) conv.states = frame.write("conv_states", states);
  conv.slots = frame.read_optional("cache_indices", slots);
  const PackedSequences sequences{.offsets = frame.read("query_start_loc", offsets),
                                  .has_initial_state = frame.read_optional("has_initial_state", has_initial_state),
                                  .write_slots = frame.read_optional("write_indices", write_slots)};
  frame.run(
      causal_conv1d_varlen(frame.first(), conv, sequences, frame.output(result, out), to_string("algo", options[1])));
  return result;
}

nb::object update_op(Arg x, Arg weight, Arg bias, Arg states, Arg ring_positions, Arg slots, Arg accepted, Arg offsets,
                     Arg activation, Arg pad_slot, Arg out, const nb::tuple& options) {
  Frame frame("x", x);
  nb::object result;
  Conv1d conv = conv1d_of(frame, weight, bias, activation, pad_slot, options[0]);
  if (!states.is_none()) conv.states = frame.write("conv_state", states);
  conv.slots = frame.read_optional("conv_state_indices", slots);
  const Conv1dSteps steps{.ring_positions = frame.read_optional("cache_seqlens", ring_positions),
                          .accepted = frame.read_optional("num_accepted_tokens", accepted),
                          .offsets = frame.read_optional("query_start_loc", offsets)};
  frame.run(causal_conv1d_update(frame.first(), conv, steps, frame.output(result, out), to_string("algo", options[1])));
  return result;
}

nb::object varlen_states_op(Arg x, Arg offsets, Arg length) {
  Frame frame("x", x);
  nb::object result;
  frame.run(causal_conv1d_varlen_states(frame.first(), frame.read("cu_seqlens", offsets),
                                        to_integer("state_len", length), frame.output(result)));
  return result;
}

/// Returns the storage and its description, which are new unless given.
nb::tuple pack_op(Arg data, Arg scale, Arg format, Arg global_scale, Arg zero_point, Arg group_index, bool gated,
                  nb::object storage, Arg description) {
  Frame frame("data", data);
  const WeightFormat codes = to_format(format);
  const QuantizedWeight source{.format = codes,
                               .data = frame.typed(frame.first(), info_of(codes).code_type),
                               .scale = frame.typed(frame.read("scale", scale), info_of(codes).scale_type),
                               .global_scale = frame.read_optional("global_scale", global_scale),
                               .zero_point = frame.read_optional("zero_point", zero_point),
                               .group_index = frame.read_optional("group_index", group_index)};
  PackedWeight target;
  if (storage.is_none()) {
    target = PackedWeight::describe(source, gated);
    const TensorView layout = TensorView::dense(nullptr, DType::u8, {static_cast<int64_t>(target.bytes())});
    target.storage = frame.allocate(storage, layout).data;
  } else {
    target = packed_of(frame, frame.write("out", storage), nb::cast<nb::tuple>(description));
  }
  frame.run(pack_weight(source, target));
  return nb::make_tuple(storage, description_of(target));
}

/// Runs an operation with several results, of which those that do not apply stay None.
template <size_t Count, class Operation>
nb::tuple with_results(Frame& frame, const Operation& operation) {
  std::array<nb::object, Count> results;
  return std::apply(
      [&](auto&... result) {
        frame.run(operation(frame.output(result)...));
        return nb::make_tuple(result...);
      },
      results);
}

nb::tuple unpack_op(Arg storage, const nb::tuple& description) {
  Frame frame("weight", storage);
  return with_results<5>(frame, [&](const auto&... outputs) {
    return unpack_weight(packed_of(frame, frame.first(), description), outputs...);
  });
}

nb::tuple quantize_weight_op(Arg weight, Arg format, Arg group_size) {
  Frame frame("weight", weight);
  return with_results<4>(frame, [&](const auto&... outputs) {
    return quantize_weight(frame.first(), to_format(format), outputs..., to_group_size(group_size));
  });
}

nb::object dequantize_op(Arg storage, const nb::tuple& description, Arg dtype) {
  Frame frame("weight", storage);
  nb::object result;
  frame.run(dequantize(packed_of(frame, frame.first(), description), to_dtype("dtype", dtype), frame.output(result)));
  return result;
}

nb::list backends_op() {
  nb::list backends;
  for (const BackendInfo& backend : list_backends()) {
    nb::list devices;
    for (const DeviceInfo& info : backend.devices) {
      devices.append(nb::make_tuple(text(info.device), info.name, info.architecture, info.processors));
    }
    backends.append(nb::make_tuple(backend.name, backend.routes, devices));
  }
  return backends;
}

std::string why_no_devices_op(Arg name) {
  for (const BackendInfo& backend : list_backends()) {
    if (backend.name == to_string("backend", name)) return backend.why_no_devices;
  }
  return {};
}

/// Defines a function whose arguments may all be None.
template <class Result, class... Args>
void define(nb::module_& module, const char* name, Result (*function)(Args...)) {
  module.def(name, function, nb::call_guard<ActiveCall>(), (static_cast<void>(sizeof(Args)), nb::arg().none())...);
}

void translate(const std::exception_ptr& exception, void* /*payload*/) {
  try {
    std::rethrow_exception(exception);
  } catch (const TypeError& error) {
    PyErr_SetString(PyExc_TypeError, error.what());
  }
}

}  // namespace

NB_MODULE(_native, module) {  // NOLINT
  nb::register_exception_translator(translate);
  wait_for_calls_at_exit();
  module.attr("version") = version();
  define(module, "matmul", matmul_op);
  define(module, "linear", linear_op);
  define(module, "scaled_linear", scaled_linear_op);
  define(module, "grouped_linear", grouped_linear_op);
  define(module, "moe", moe_op);
  define(module, "quantize_rows", quantize_rows_op);
  define(module, "rms_norm", rms_norm_op);
  define(module, "group_norm", group_norm_op);
  define(module, "rotary_embedding", rotary_op);
  define(module, "softmax_top_k", top_k_op);
  define(module, "conv2d", conv_op<conv2d, to_geometry>);
  define(module, "upsampled_conv2d", conv_op<upsampled_conv2d, to_geometry>);
  define(module, "conv2d_group_norm", conv2d_group_norm_op);
  define(module, "conv3d", conv_op<conv3d, to_geometry_3d>);
  define(module, "causal_conv1d_varlen", varlen_op);
  define(module, "causal_conv1d_update", update_op);
  define(module, "causal_conv1d_varlen_states", varlen_states_op);
  define(module, "pack", pack_op);
  define(module, "unpack", unpack_op);
  define(module, "quantize_weight", quantize_weight_op);
  define(module, "dequantize", dequantize_op);
  define(module, "torch_is_recording", torch_is_recording);
  define(module, "torch_must_see", torch_must_see);
  define(module, "backends", backends_op);
  define(module, "why_no_devices", why_no_devices_op);
}

}  // namespace tilewright::python
