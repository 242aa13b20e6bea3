#include "ops/gemm.hpp"

#include "core/planner.hpp"

namespace tilewright {
namespace {

GatherColumns gather_job(const TensorView& x, const int32_t* order, const TensorView& target) {
  const int last = x.rank - 1;
  GatherColumns job{.x = static_cast<const uint16_t*>(x.data),
                    .order = order,
                    .target = static_cast<uint16_t*>(target.data),
                    .rows = extent_of(x, 0, last),
                    .k = x.shape[last],
                    .col_stride = x.strides[last],
                    .pitch = target.shape[last]};
  for (int axis = last - 1; axis >= 0; --axis) {
    if (x.shape[axis] == 1) continue;
    job.extents[job.axes] = x.shape[axis];
    job.strides[job.axes++] = x.strides[axis];
  }
  return job;
}

/// Copies operands in, runs a route, and copies the output back. The route's own workspace follows the copies.
class GemmWork final : public Work {
 public:
  GemmWork(const GemmCall& call, Device device, std::string_view algo) : Work(Target::of(device)) {
    const std::vector<Staging> stagings = useful_stagings(call);
    forms_.reserve(stagings.size());
    for (const Staging staging : stagings) forms_.push_back(lower(call, staging));
    selection_ = planner().choose(algo);
    staging_ = stagings[selection_.form];
    if (staging_.roles == 0) return;
    call_ = std::make_unique<const GemmCall>(call);
    scratch_bytes_ = lay_out_scratch(call, staging_, nullptr).bytes;
  }

  [[nodiscard]] size_t workspace_bytes() const override { return scratch_bytes_ + selection_.plan.workspace_bytes(); }

  [[nodiscard]] Explanation explain() const override {
    Explanation explanation{
        .algo = selection_.algo(), .algos = planner().algos(), .workspace_bytes = workspace_bytes()};
    for (int role = 0; role < kRoles; ++role) {
      if (staging_.has(role)) explanation.staged.emplace_back(kRoleNames[role]);
    }
    return explanation;
  }

  void launch(const LaunchContext& context) const override {
    if (staging_.roles == 0) {
      selection_.route->launch(forms_[selection_.form], selection_.plan, context);
      return;
    }
    const Backend& backend = *target().backend;
    const Scratch scratch = lay_out_scratch(*call_, staging_, context.workspace);
    for (int role = 0; role < kRoles; ++role) {
      const auto& operand = call_->operands[role];
      if (!operand || role == kOut || !staging_.has(role)) continue;
      if (role == kA && call_->column_order != nullptr) {
        backend.for_each(gather_job(operand->view, call_->column_order, scratch.views[role]), context);
      } else {
        backend.copy(copy_between(operand->view, scratch.views[role]), context);
      }
    }
    const LaunchContext rest{
        .device = context.device, .stream = context.stream, .workspace = context.workspace + scratch.bytes};
    selection_.route->launch(lower(*call_, staging_, context.workspace), selection_.plan, rest);
    if (const auto& out = call_->operands[kOut]; out && staging_.has(kOut)) {
      TensorView unpadded = scratch.views[kOut];
      unpadded.shape = out->view.shape;
      backend.copy(copy_between(unpadded, out->view), context);
    }
  }

 private:
  [[nodiscard]] Planner<GemmProblem> planner() const {
    return {.routes = target().backend->routes().of<GemmProblem>(), .forms = forms_, .device = *target().facts};
  }

  std::unique_ptr<const GemmCall> call_;  ///< This exists only if an operand is staged.
  std::vector<GemmProblem> forms_;
  Selection<GemmProblem> selection_;
  Staging staging_;
  size_t scratch_bytes_ = 0;
};

}  // namespace

TensorView bind_epilogue(GemmProblem& problem, Arguments& arguments, const Epilogue& epilogue, int64_t weight_rows,
                         const Output& out, const TensorView& layout) {
  arguments.read("bias", epilogue.bias, kFloats);
  arguments.read("residual", epilogue.residual, kFloats);
  if (const auto& bias = epilogue.bias) {
    require_shape("bias", *bias, {weight_rows});
    const int64_t stride = weight_rows > 1 ? bias->strides[0] : 1;
    problem.epilogue.bias = {.data = bias->data,
                             .batch_stride = problem.batch > 1 ? problem.n * stride : 0,
                             .stride = stride,
                             .dtype = bias->dtype};
  }
  const TensorView* residual = epilogue.residual ? &*epilogue.residual : nullptr;
  if (residual != nullptr) {
    require(same_shape(*residual, layout), "residual has shape ", *residual, " but must be the output's, ", layout);
  }
  std::ignore = text(epilogue.activation);  // This refuses a value that is no enumerator.
  problem.epilogue.activation = epilogue.activation;
  if (problem.gated()) problem.epilogue.up_offset = problem.n / 2;
  return arguments.result("out", out, layout, residual);
}

Call plan_gemm(GemmCall& call, Device device, const Options& options) {
  GemmProblem& problem = call.problem;
  if (const auto dtype = options.quantize_input) {
    require(*dtype == DType::e4m3, "quantize_input is ", *dtype, " but must be ", DType::e4m3);
    require(problem.is_packed && info_of(problem.packed.format).code_type == *dtype,
            "quantize_input needs a packed fp8 weight, but weight is ",
            problem.is_packed ? text(problem.packed.format) : "not packed");
    problem.may_quantize_input = true;
  }
  if (problem.batch == 0 || problem.m == 0 || problem.n == 0) return empty_call(device);
  problem.precision = options.precision;
  problem.batch_invariant = options.batch_invariant;
  return Call(std::make_shared<GemmWork>(call, device, options.algo));
}

}  // namespace tilewright
