// Tilewright's operations. Each validates its arguments, plans, and returns a Call to run:
//
//   const Call call = linear(x, weight, out, {.bias = bias, .activation = Activation::gelu});
//   call.run(stream, {scratch, call.workspace_bytes()});
#pragma once

#include <tilewright/weights.hpp>

namespace tilewright {

/// out = activation(sum * scales + bias) + residual, in fp32, rounded once.
struct Epilogue {
  OptionalView bias;
  Activation activation = Activation::none;
  OptionalView residual;  ///< It has the output's shape, and may be the output itself.
};

struct Options {
  /// The default is the output view's, or the input's (bf16 for scaled_linear).
  std::optional<DType> out_dtype;
  std::string_view algo;  ///< This forces one of the names that Call::explain lists.
  Precision precision = Precision::full;
  bool batch_invariant = false;         ///< If true, a row's bits do not depend on how many rows there are.
  std::optional<DType> quantize_input;  ///< With a packed fp8 weight, e4m3 permits rounding x to that type.
};

/// (..., M, K) @ (..., K, N), whose batch axes broadcast. Either may be a vector (K), whose other axis the result
/// lacks.
Call matmul(const TensorView& a, const TensorView& b, const Output& out, const Options& options = {});

/// x is (..., K) and the weight (N, K).
Call linear(const TensorView& x, const TensorView& weight, const Output& out, const Epilogue& epilogue = {},
            const Options& options = {});
Call linear(const TensorView& x, const PackedWeight& weight, const Output& out, const Epilogue& epilogue = {},
            const Options& options = {});

/// Both operands are i8 or both e4m3. Each scale is fp32: one value, or one for each row of its operand.
/// e4m3 also takes block scales: a_scale (..., ceil(K / 128)) with weight_scale (ceil(N / 128), ceil(K / 128)).
Call scaled_linear(const TensorView& a, const TensorView& weight, const TensorView& a_scale,
                   const TensorView& weight_scale, const Output& out, const Epilogue& epilogue = {},
                   const Options& options = {});

/// Rounds each row of x (..., K) to i8 or e4m3, symmetrically, with one fp32 scale for each. With `group_size`, each
/// run of that many k has its own, and `scale` is (..., ceil(K / group_size)).
Call quantize_rows(const TensorView& x, DType dtype, const Output& q, const Output& scale, std::string_view algo = {},
                   std::optional<int64_t> group_size = {});

/// The weights of E experts: a dense (E, N, K) view of x's type, or a packed stack.
using WeightStack = std::variant<TensorView, PackedWeight>;

struct GroupedEpilogue {
  OptionalView bias;  ///< This is (E, N).
  Activation activation = Activation::none;
};

/// Rows offsets[e] to offsets[e + 1] of x (T, K) meet expert e, and rows in no group give zeros. The E + 1 offsets are
/// i32 or i64. Each counts as the largest so far, kept within [0, T].
Call grouped_linear(const TensorView& x, const WeightStack& weight, const TensorView& offsets, const Output& out,
                    const GroupedEpilogue& epilogue = {}, const Options& options = {});

/// Each expert computes down(activation(gate_up(x) + gate_up_bias)) + down_bias.
struct Experts {
  WeightStack gate_up;  ///< This is (E, 2I, H), or (E, I, H) if the activation has no gate.
  WeightStack down;     ///< This is (E, H, I).
  Activation activation = Activation::swiglu;
  OptionalView gate_up_bias;
  OptionalView down_bias;
};

/// An id that is negative, out of range, or mapped to such a value adds nothing.
struct ExpertRouting {
  TensorView ids;           ///< These are (..., k), of i32 or i64.
  TensorView weights;       ///< These are (..., k), of any float type.
  OptionalView expert_map;  ///< It gives the local expert of each id.
};

/// For each row of x (..., H), the sum of its k experts' weighted results, in fp32 and in order, plus the residual.
Call moe(const TensorView& x, const Experts& experts, const ExpertRouting& routing, const Output& out,
         const OptionalView& residual = {}, const Options& options = {});

/// The softmax of each row of logits (..., E) in fp32, of which the k largest are kept, the largest first: fp32
/// `weights` and i64 `ids`, both (..., k). Among equals the lower id wins. With `renormalize`, a row's weights add up
/// to 1.
Call softmax_top_k(const TensorView& logits, int64_t k, bool renormalize, const Output& weights, const Output& ids,
                   std::string_view algo = {});

/// activation(h / sqrt(mean(h^2) + eps) * (weight_offset + weight)) along `axis`, in fp32, rounded once.
struct RmsNorm {
  OptionalView weight;  ///< Without it, the factor is 1, and there may be no offset.
  float eps = 1e-6F;
  float weight_offset = 0;
  Activation activation = Activation::none;  ///< It has no gate.
  int64_t axis = -1;
};

/// Here h is x. `out` has x's type and order of axes, and may be x itself.
Call rms_norm(const TensorView& x, const RmsNorm& norm, const Output& out, std::string_view algo = {});

/// Here h is the unrounded x + residual. `sum` receives h in x's type, and may be the residual itself.
Call add_rms_norm(const TensorView& x, const TensorView& residual, const RmsNorm& norm, const Output& out,
                  const Output& sum, std::string_view algo = {});

/// activation((x - mean) / sqrt(variance + eps) * weight + bias), in fp32, rounded once.
struct GroupNorm {
  int64_t groups = 1;
  OptionalView weight, bias;  ///< These are (C).
  float eps = 1e-5F;
  Activation activation = Activation::none;  ///< It has no gate.
};

/// x is (B, C, ...), and each group of each image has its own mean and variance. Channels-last strides are the fast
/// path. `out` has x's type and order of axes, and may be x itself.
Call group_norm(const TensorView& x, const GroupNorm& norm, const Output& out, std::string_view algo = {});

/// A head [a, b], in halves, becomes [a, b] * cos + [-b, a] * sin.
struct Rotary {
  TensorView cos, sin;              ///< These are (B, T, D) or (1, T, D).
  OptionalView q_weight, k_weight;  ///< With these, which are (D), each head first passes through rms_norm.
  float eps = 1e-6F;
  float weight_offset = 0;
};

/// q and k are (B, heads, T, D), each with its own number of heads. A result may be its input itself.
Call rotary_embedding(const TensorView& q, const TensorView& k, const Rotary& rotary, const Output& q_out,
                      const Output& k_out, std::string_view algo = {});

struct Conv2dGeometry {
  std::array<int64_t, 2> stride{1, 1};
  std::array<int64_t, 4> padding{};  ///< The order is top, bottom, left, right.
  std::array<int64_t, 2> dilation{1, 1};
  int64_t groups = 1;
};

/// x is (B, C, H, W) or (C, H, W), and the weight (F, C / groups, R, S). Channels-last strides are the fast path.
Call conv2d(const TensorView& x, const TensorView& weight, const Output& out, const Conv2dGeometry& geometry = {},
            const Epilogue& epilogue = {}, const Options& options = {});

/// conv2d of x with each pixel repeated twice along both axes. Taps that meet one pixel are added and rounded once.
Call upsampled_conv2d(const TensorView& x, const TensorView& weight, const Output& out,
                      const Conv2dGeometry& geometry = {}, const Epilogue& epilogue = {}, const Options& options = {});

/// group_norm of conv2d's result, which may be rounded to the output's type between them. x is (B, C, H, W).
Call conv2d_group_norm(const TensorView& x, const TensorView& weight, const OptionalView& bias, const GroupNorm& norm,
                       const Output& out, const Conv2dGeometry& geometry = {}, const Options& options = {});

struct Conv3dGeometry {
  std::array<int64_t, 3> stride{1, 1, 1};
  std::array<int64_t, 6> padding{};  ///< The order is front, back, top, bottom, left, right.
  std::array<int64_t, 3> dilation{1, 1, 1};
  int64_t groups = 1;
};

/// x is (B, C, D, H, W) or (C, D, H, W), and the weight (F, C / groups, T, R, S). Channels-last is the fast path.
Call conv3d(const TensorView& x, const TensorView& weight, const Output& out, const Conv3dGeometry& geometry = {},
            const Epilogue& epilogue = {}, const Options& options = {});

/// A depthwise causal filter, and the pool of states that carries its history between calls.
struct Conv1d {
  TensorView weight;  ///< This is (D, W), with W from 1 to 8.
  OptionalView bias;
  Activation activation = Activation::none;  ///< It is none or silu.
  OptionalView states;                       ///< These are (slots, D, Z) with Z >= W - 1, and are updated in place.
  OptionalView slots;                        ///< There is one for each sequence. Without them, sequence b uses slot b.
  int64_t pad_slot = -1;                     ///< This slot, or a negative one, gives zeros and touches no state.
  std::optional<DType> out_dtype;            ///< The default is the output view's, or else x's.
};

struct PackedSequences {
  TensorView offsets;              ///< There are B + 1. Sequence b is tokens [offsets[b], offsets[b + 1]).
  OptionalView has_initial_state;  ///< Without these flags, every history is zeros.
  OptionalView write_slots;        ///< Without these, states go back to the slots that were read.
};

/// x is (D, T). Tokens that belong to no sequence give zeros.
Call causal_conv1d_varlen(const TensorView& x, const Conv1d& conv, const PackedSequences& sequences, const Output& out,
                          std::string_view algo = {});

/// x is (B, D) or (B, D, L). With `ring_positions` (B), each sequence's count of earlier tokens, states are circular.
Call causal_conv1d_update(const TensorView& x, const Conv1d& conv, const Output& out,
                          const OptionalView& ring_positions = {}, std::string_view algo = {});

/// Where an update's sequences stand. `ring_positions` goes with neither of the others.
struct Conv1dSteps {
  OptionalView ring_positions;
  /// For speculative decoding, the number a of its last call's tokens that each sequence keeps. Its history is entries
  /// a - 1 to a + W - 3. That history without its first entry, and then x, become the state's first entries.
  OptionalView accepted;
  OptionalView offsets;  ///< With these B + 1, x is (T, D), and sequence b is tokens [offsets[b], offsets[b + 1]).
};

Call causal_conv1d_update(const TensorView& x, const Conv1d& conv, const Conv1dSteps& steps, const Output& out,
                          std::string_view algo = {});

/// From x (T, D), the last `length` tokens of each sequence as (B, D, length), right-aligned over zeros.
Call causal_conv1d_varlen_states(const TensorView& x, const TensorView& offsets, int64_t length, const Output& out);

}  // namespace tilewright
