// Validated calls. Routes may trust everything here, and are never given an empty output.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "core/features.hpp"
#include "kernels/conv1d/params.hpp"
#include "kernels/epilogue/params.hpp"
#include "kernels/experts/params.hpp"
#include "kernels/formats/layout.hpp"
#include "kernels/group_norm/params.hpp"

namespace tilewright {

/// A batch of whole problems without a bias or a residual, as broadcasting makes them.
struct OuterBatch {
  int64_t count = 1;
  int64_t a_stride = 0, w_stride = 0, out_stride = 0;
};

/// out[b, i, j] = epilogue(sum over l of a[b, i, l] * w[b, j, l]). Every matrix product and convolution is made of
/// these.
struct GemmProblem {
  int64_t batch = 1, m = 0, n = 0, k = 0;  ///< Here n counts weight rows, and k may be 0.
  MatrixRef a;       ///< This is (m, k). A convolution sets only its data, dtype and batch_stride.
  MatrixRef w;       ///< This is (n, k), of a's type. A convolution's has a col_stride of 1.
  PackedRef packed;  ///< This replaces `w` when `is_packed`, and batch is then 1.
  /// Both or neither are present, and only for E4M3. They are fp32, with any strides, 0 among them. Batch is then 1,
  /// and the epilogue has no scales.
  MatrixRef a_block_scales;  ///< This is (m, ceil(k / 128)).
  MatrixRef w_block_scales;  ///< This is (ceil(n / 128), ceil(k / 128)).
  ConvGeometry conv;
  EpilogueParams epilogue;
  Precision precision = Precision::full;
  bool is_packed = false;
  bool is_conv = false;
  bool batches_lines = false;    ///< A convolution has one group, and each line of its output is a batch entry instead.
  bool batch_invariant = false;  ///< If true, nothing that affects a row's bits may depend on m.
  bool may_quantize_input = false;  ///< A route may round `a` to E4M3 if the weight is packed FP8.
  int64_t staged_bytes = 0;         ///< Staging copies this much for the route, which the planner counts as a cost.
  /// A row's group selects w, the bias and col_scale by their batch strides, and the packed weight by `expert_of`.
  /// Batch is then 1, the inputs are floats, and there are no row scales, block scales on `a`, or residual.
  RowGroups groups;
  PairRows pairs;  ///< These select a weight as groups do, and `groups` then has only its count.
  /// If it is present, it receives the moments of each part of the output, as (part of the columns, part of the rows).
  /// Batch is then 1, the parts divide n, and there is no activation or residual.
  moments::Moments* output_moments = nullptr;
  OuterBatch outer;

  [[nodiscard]] bool is_grouped() const { return groups.offsets != nullptr; }
  [[nodiscard]] bool has_pair_rows() const { return pairs.routing.slots > 0; }
  [[nodiscard]] int64_t a_rows() const { return groups.sources != nullptr ? groups.source_rows : m / pairs.per_input; }
  [[nodiscard]] int64_t weight_batch() const { return is_grouped() || has_pair_rows() ? groups.count : batch; }
  [[nodiscard]] int64_t conv_groups() const { return batches_lines ? 1 : batch; }
  [[nodiscard]] bool gated() const { return is_gated(epilogue.activation); }
  [[nodiscard]] int64_t out_cols() const { return gated() ? n / 2 : n; }
  [[nodiscard]] bool has_input_block_scales() const { return a_block_scales.data != nullptr; }
  [[nodiscard]] bool weight_exceeds_input_type() const {
    return is_packed && a.dtype == DType::f16 && !info_of(packed.format).fits_f16;
  }
};

inline Features features_of(const GemmProblem& problem) {
  const EpilogueParams& epilogue = problem.epilogue;
  const int bytes = size_of(problem.a.dtype);
  Features features{bytes == 4 ? Feature::f32_inputs : (bytes == 2 ? Feature::half_inputs : Feature::byte_inputs),
                    problem.is_conv ? Feature::convolution : Feature::matrices,
                    problem.is_packed ? Feature::packed_weight : Feature::dense_weight};
  features.add_if(problem.conv.is_3d(), Feature::convolution_3d);
  features.add_if(problem.batches_lines, Feature::batched_lines);
  features.add_if(problem.batch > 1, Feature::batch);
  features.add_if(problem.outer.count > 1, Feature::outer_batch);
  features.add_if(problem.packed.block_scales != nullptr, Feature::block_scales);
  features.add_if(problem.is_packed && info_of(problem.packed.format).scaling == Scaling::affine_groups,
                  Feature::zero_points);
  features.add_if(problem.has_input_block_scales(), Feature::input_block_scales);
  features.add_if(problem.weight_exceeds_input_type(), Feature::weight_beyond_f16);
  features.add_if(epilogue.row_scale.data != nullptr || epilogue.col_scale.data != nullptr, Feature::scales);
  features.add_if(epilogue.bias.data != nullptr, Feature::bias);
  features.add_if(epilogue.activation != Activation::none, problem.gated() ? Feature::gating : Feature::activation);
  features.add_if(epilogue.residual.data != nullptr, Feature::residual);
  features.add_if(problem.output_moments != nullptr, Feature::output_moments);
  features.add_if(problem.is_grouped(), Feature::grouped_rows);
  features.add_if(problem.groups.sources != nullptr, Feature::gathered_rows);
  features.add_if(problem.has_pair_rows(), Feature::pair_rows);
  return features;
}

/// This many groups have rows, on average, if each row picks its group at random.
inline int64_t likely_groups(int64_t rows, int64_t groups) {
  const auto count = static_cast<double>(groups);
  return greater<int64_t>(std::llround(count * (1 - std::pow(1 - (1 / count), static_cast<double>(rows)))), 1);
}

/// A product with a stack of weights, before staging.
struct GroupedProduct {
  GemmProblem problem;
  /// If it is present, the first expert's stored k = j meets column column_order[j] of `a`. Those of the others follow
  /// at the stack's stride.
  const int32_t* column_order = nullptr;
};

/// A whole layer of experts. Each product has its weight, epilogue, options and `groups.count`, and an m of tokens *
/// slots. The groups' addresses, the outputs and `down`'s input are left to the route. There may be no slots, and
/// `gate_up` may have no rows.
struct MoeProblem {
  GroupedProduct gate_up, down;
  Routing routing;
  MatrixRef weights;   ///< This is (tokens, slots), of any float type.
  MatrixRef residual;  ///< It is absent when its data is null, and may be `out` itself.
  MatrixRef out;

  [[nodiscard]] const MatrixRef& x() const { return gate_up.problem.a; }
};

inline Features features_of(const MoeProblem& problem) {
  Features features = features_of(problem.gate_up.problem) | features_of(problem.down.problem);
  features.add_if(problem.residual.data != nullptr, Feature::residual);
  return features;
}

inline Features features_of(const SortByExpertProblem& /*problem*/) { return {}; }
inline Features features_of(const CombineSlotsProblem& /*problem*/) { return {}; }

inline Features features_of(const Conv1dParams& params) {
  Features features;
  features.add_if(params.offsets.data != nullptr, Feature::packed_sequences);
  features.add_if(params.ring_positions.data != nullptr, Feature::circular_states);
  features.add_if(params.offsets.data != nullptr && params.resumes, Feature::packed_updates);
  features.add_if(params.accepted.data != nullptr, Feature::rollback);
  return features;
}

/// q[i, :] = round(x[i, :] * (limit / amax)) and scale[i] = amax / limit, where the limit is 127 or 448.
struct QuantizeRowsProblem {
  int64_t rows = 0, cols = 0;
  MatrixRef x, q;
  float* scale = nullptr;
  int64_t scale_stride = 1;
  int64_t group_size = 0;  ///< If it is not 0, each run of this many columns has its own scale. The last may be short.
  int64_t scale_group_stride = 0;
};

inline Features features_of(const QuantizeRowsProblem& problem) {
  Features features;
  features.add_if(problem.group_size > 0, Feature::row_groups);
  return features;
}

/// Copies elements between strided tensors of one type. Where `shape` exceeds `source_shape` it writes zeros.
struct CopyProblem {
  static constexpr int kMaxRank = 8;
  using Extents = std::array<int64_t, kMaxRank>;
  const void* source = nullptr;
  void* target = nullptr;
  int element_bytes = 0;
  int rank = 0;
  Extents shape{}, source_shape{}, source_strides{}, target_strides{};
};

}  // namespace tilewright
