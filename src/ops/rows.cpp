// Validation of rms_norm, rotary_embedding and softmax_top_k, and their routes of last resort.
#include <algorithm>
#include <cmath>

#include <tilewright/tilewright.hpp>

#include "core/arguments.hpp"
#include "core/planner.hpp"

namespace tilewright {
namespace {

static_assert(kMaxRowAxes == kMaxRank - 1);

template <class Problem, class RowJob>
class SimpleRoute final : public PlainRoute<Problem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "simple"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override { return {}; }

  void launch(const Problem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    backend_for(context.device.kind).for_each(RowJob{problem}, context);
  }
};

struct RowsOperand {
  const TensorView* view;  ///< It is null if the operand is absent.
  RowsRef* rows;
};

/// Describes the operands as rows along `col_axis`, in the first one's order, with as few other axes as can be.
RowAxes describe_rows(std::initializer_list<RowsOperand> operands, int col_axis) {
  const TensorView& first = *operands.begin()->view;
  for (const auto& [view, rows] : operands) {
    if (view == nullptr) continue;
    *rows = {.data = view->data, .col_stride = view->strides[col_axis], .dtype = view->dtype};
  }
  RowAxes axes;
  const AxisOrder order = memory_order(first);
  for (int place = first.rank - 1; place >= 0; --place) {
    const int axis = order[place];
    if (axis == col_axis || first.shape[axis] == 1) continue;
    const int last = axes.count - 1;
    const auto continues = [&](const RowsOperand& operand) {
      return operand.view == nullptr || operand.view->strides[axis] == operand.rows->strides[last] * axes.extents[last];
    };
    if (last < 0 || !std::ranges::all_of(operands, continues)) {
      for (const auto& [view, rows] : operands) rows->strides[axes.count] = view != nullptr ? view->strides[axis] : 0;
      ++axes.count;
    }
    axes.extents[axes.count - 1] *= first.shape[axis];
  }
  return axes;
}

/// Returns what kernels add to a weight, which they take for zeros if it is absent.
float checked_offset(bool has_weight, float eps, float weight_offset) {
  require_eps(eps);
  require(std::isfinite(weight_offset), "weight_offset must be finite");
  require(has_weight || weight_offset == 0, "weight_offset needs a weight");
  return has_weight ? weight_offset : 1.0F;
}

Call plan_rms_norm(const TensorView& x, const TensorView* residual, const RmsNorm& norm, const Output& out,
                   const Output* sum, std::string_view algo) {
  Arguments arguments;
  arguments.read("x", x, kFloats);
  require(x.rank > 0, "x has shape () but must have an axis to normalise");
  require(norm.axis >= -x.rank && norm.axis < x.rank, "axis is ", norm.axis, " but x has shape ", x);
  const auto axis = static_cast<int>(norm.axis < 0 ? norm.axis + x.rank : norm.axis);
  require_ungated(norm.activation);
  RmsNormProblem problem{.weight = arguments.read_vector("weight", norm.weight, x.shape[axis]),
                         .cols = x.shape[axis],
                         .eps = norm.eps,
                         .weight_offset = checked_offset(norm.weight.has_value(), norm.eps, norm.weight_offset),
                         .activation = norm.activation};
  if (residual != nullptr) {
    arguments.read("residual", *residual, kFloats);
    require(same_shape(*residual, x), "residual has shape ", *residual, " but must be ", x);
  }
  const TensorView layout = layout_like(x);
  const TensorView y = arguments.result("out", out, layout, &x);
  const TensorView h = sum != nullptr ? arguments.result("sum", *sum, layout, residual) : TensorView{};
  if (x.elements() == 0) return empty_call(x.device);
  problem.rows = x.elements() / problem.cols;
  problem.axes = describe_rows({{&x, &problem.x},
                                {residual, &problem.residual},
                                {&y, &problem.out},
                                {sum != nullptr ? &h : nullptr, &problem.sum}},
                               axis);
  return Call(std::make_shared<RoutedWork<RmsNormProblem>>(x.device, problem, algo));
}

Heads heads_of(const TensorView& in, const TensorView& out, const VectorRef& weight) {
  const auto first_head = [](const TensorView& view) {
    return MatrixRef{.data = view.data,
                     .batch_stride = view.strides[0],
                     .row_stride = view.strides[2],
                     .col_stride = view.strides[3],
                     .dtype = view.dtype};
  };
  return {.in = first_head(in),
          .out = first_head(out),
          .in_head_stride = in.strides[1],
          .out_head_stride = out.strides[1],
          .weight = weight,
          .count = in.shape[1]};
}

MatrixRef read_angles(Arguments& arguments, std::string_view name, const TensorView& view, const TensorView& q) {
  arguments.read(name, view, kFloats);
  const bool is_shared = view.rank == 3 && view.shape[0] == 1;
  require_shape(name, view, {is_shared ? 1 : q.shape[0], q.shape[2], q.shape[3]});
  return {.data = view.data,
          .batch_stride = is_shared ? 0 : view.strides[0],
          .row_stride = view.strides[1],
          .col_stride = view.strides[2],
          .dtype = view.dtype};
}

}  // namespace

const Route<RmsNormProblem>& simple_rms_norm_route() {
  static const SimpleRoute<RmsNormProblem, NormalizeRows> route;
  return route;
}

const Route<RotaryProblem>& simple_rotary_route() {
  static const SimpleRoute<RotaryProblem, RotateHeads> route;
  return route;
}

const Route<TopKProblem>& simple_top_k_route() {
  static const SimpleRoute<TopKProblem, SelectTopK> route;
  return route;
}

Call rms_norm(const TensorView& x, const RmsNorm& norm, const Output& out, std::string_view algo) {
  return plan_rms_norm(x, nullptr, norm, out, nullptr, algo);
}

Call add_rms_norm(const TensorView& x, const TensorView& residual, const RmsNorm& norm, const Output& out,
                  const Output& sum, std::string_view algo) {
  return plan_rms_norm(x, &residual, norm, out, &sum, algo);
}

Call rotary_embedding(const TensorView& q, const TensorView& k, const Rotary& rotary, const Output& q_out,
                      const Output& k_out, std::string_view algo) {
  Arguments arguments;
  arguments.read("q", q, kFloats);
  arguments.read("k", k, {q.dtype});
  require(q.rank == 4 && q.shape[3] % 2 == 0, "q has shape ", q, " but must be (B, heads, T, D), with an even D");
  require_rank("k", k, 4, "(B, heads, T, D)");
  require_shape("k", k, {q.shape[0], k.shape[1], q.shape[2], q.shape[3]});
  require(rotary.q_weight.has_value() == rotary.k_weight.has_value(), "q_weight and k_weight must be given together");
  RotaryProblem problem{.cos = read_angles(arguments, "cos", rotary.cos, q),
                        .sin = read_angles(arguments, "sin", rotary.sin, q),
                        .batch = q.shape[0],
                        .tokens = q.shape[2],
                        .cols = q.shape[3],
                        .eps = rotary.eps,
                        .weight_offset = checked_offset(rotary.q_weight.has_value(), rotary.eps, rotary.weight_offset)};
  const VectorRef q_weight = arguments.read_vector("q_weight", rotary.q_weight, problem.cols);
  const VectorRef k_weight = arguments.read_vector("k_weight", rotary.k_weight, problem.cols);
  problem.q = heads_of(q, arguments.result("q_out", q_out, layout_like(q), &q), q_weight);
  problem.k = heads_of(k, arguments.result("k_out", k_out, layout_like(k), &k), k_weight);
  if (q.elements() + k.elements() == 0) return empty_call(q.device);
  return Call(std::make_shared<RoutedWork<RotaryProblem>>(q.device, problem, algo));
}

Call softmax_top_k(const TensorView& logits, int64_t k, bool renormalize, const Output& weights, const Output& ids,
                   std::string_view algo) {
  Arguments arguments;
  arguments.read("logits", logits, kFloats);
  require(logits.rank > 0, "logits has shape () but must be (..., E)");
  const int last = logits.rank - 1;
  const int64_t cols = logits.shape[last];
  require(cols <= kMaxExperts, "logits has shape ", logits, " but a row may have at most ", kMaxExperts);
  require(k >= 0 && k <= cols, "k is ", k, " but must be from 0 to ", cols, ", the length of a row of logits");
  TensorView layout = logits;
  layout.shape[last] = k;
  const TensorView shares = arguments.result("weights", weights, dense_like(layout, DType::f32));
  const TensorView chosen = arguments.result("ids", ids, dense_like(layout, DType::i64));
  if (layout.elements() == 0) return empty_call(logits.device);
  TopKProblem problem{.rows = layout.elements() / k,
                      .cols = static_cast<int32_t>(cols),
                      .k = static_cast<int32_t>(k),
                      .renormalize = renormalize};
  problem.axes =
      describe_rows({{&logits, &problem.logits}, {&shares, &problem.weights}, {&chosen, &problem.ids}}, last);
  return Call(std::make_shared<RoutedWork<TopKProblem>>(logits.device, problem, algo));
}

}  // namespace tilewright
