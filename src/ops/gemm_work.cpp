#include "ops/gemm_work.hpp"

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

GatherRows gather_rows_job(const GemmCall& call, const TensorView& x, const TensorView& target) {
  return {.x = matrix_of(x),
          .groups = call.problem.groups,
          .order = call.column_order,
          .order_stride = call.problem.packed.expert_bytes / size_of(DType::i32),
          .target = static_cast<uint8_t*>(target.data),
          .rows = target.shape[0],
          .k = x.shape[1],
          .row_chunks = target.shape[1] * size_of(target.dtype) / kChunkBytes};
}

}  // namespace

GemmWork::GemmWork(const GemmCall& call, Target target, std::string_view algo) : Work(target) {
  const std::vector<Staging> stagings = useful_stagings(call);
  forms_.reserve(stagings.size());
  for (const Staging staging : stagings) forms_.push_back(lower(call, staging));
  selection_ = planner().choose(algo);
  staging_ = stagings[selection_.form];
  if (staging_.roles == 0) return;
  call_ = std::make_unique<const GemmCall>(call);
  scratch_bytes_ = lay_out_scratch(call, staging_, nullptr).bytes;
}

Explanation GemmWork::explain() const {
  Explanation explanation{.algo = algo(), .algos = planner().algos(), .workspace_bytes = workspace_bytes()};
  for (int role = 0; role < kRoles; ++role) {
    if (staging_.has(role)) explanation.staged.emplace_back(kRoleNames[role]);
  }
  return explanation;
}

void GemmWork::launch(const LaunchContext& context) const {
  if (staging_.roles != 0) return launch(*call_, context);
  selection_.route->launch(forms_[selection_.form], selection_.plan, context);
}

void GemmWork::launch(const GemmCall& call, const LaunchContext& context) const {
  const Backend& backend = *target().backend;
  const Scratch scratch = lay_out_scratch(call, staging_, context.workspace);
  for (int role = 0; role < kRoles; ++role) {
    const auto& operand = call.operands[role];
    if (!operand || role == kOut || !staging_.has(role)) continue;
    if (role == kA && staging_.gathers_rows) {
      backend.for_each(gather_rows_job(call, operand->view, scratch.views[role]), context);
    } else if (role == kA && call.column_order != nullptr) {
      backend.for_each(gather_job(operand->view, call.column_order, scratch.views[role]), context);
    } else {
      backend.copy(copy_between(operand->view, scratch.views[role]), context);
    }
  }
  selection_.route->launch(lower(call, staging_, context.workspace), selection_.plan, context.after(scratch.bytes));
  if (const auto& out = call.operands[kOut]; out && staging_.has(kOut)) {
    TensorView unpadded = scratch.views[kOut];
    unpadded.shape = out->view.shape;
    backend.copy(copy_between(unpadded, out->view), context);
  }
}

Planner<GemmProblem> GemmWork::planner() const {
  return {.routes = target().backend->routes().of<GemmProblem>(), .forms = forms_, .device = *target().facts};
}

}  // namespace tilewright
