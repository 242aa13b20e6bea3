// Validation of group_norm. Routes see one axis of pixels, so tensors that lack one pass through a dense copy.
#include "ops/group_norm.hpp"

#include "core/planner.hpp"

namespace tilewright {
namespace {

constexpr int kFirstPixelAxis = 2;

/// The pixels' axes in the order that they have in `model`'s memory.
TensorView with_pixels_as_in(const TensorView& model, const TensorView& view) {
  TensorView result = leading(view, kFirstPixelAxis);
  for (const int axis : memory_order(model)) {
    if (axis < kFirstPixelAxis || axis >= view.rank) continue;
    result.shape[result.rank] = view.shape[axis];
    result.strides[result.rank++] = view.strides[axis];
  }
  return result;
}

std::optional<MatrixRef> as_pixel_rows(const TensorView& view) {
  const auto stride = collapse(view, kFirstPixelAxis, view.rank);
  if (!stride) return std::nullopt;
  return MatrixRef{view.data, view.strides[0], *stride, view.strides[1], view.dtype};
}

class GroupNormWork final : public Work {
 public:
  GroupNormWork(const GroupNormProblem& problem, const TensorView& x, const TensorView& out, std::string_view algo)
      : Work(Target::of(x.device)),
        x_(x),
        out_(out),
        problem_(problem),
        stages_x_(!as_pixel_rows(x)),
        stages_out_(!as_pixel_rows(out)),
        planned_(lowered(nullptr)),
        selection_(planner_for(planned_, *target().facts).choose(algo)) {}

  [[nodiscard]] size_t workspace_bytes() const override { return copy_bytes() + selection_.plan.workspace_bytes(); }

  [[nodiscard]] Explanation explain() const override {
    Explanation explanation{.algo = selection_.algo(),
                            .algos = planner_for(planned_, *target().facts).algos(),
                            .workspace_bytes = workspace_bytes()};
    if (stages_x_) explanation.staged.emplace_back("input");
    if (stages_out_) explanation.staged.emplace_back("out");
    return explanation;
  }

  void launch(const LaunchContext& context) const override {
    if (stages_x_) target().backend->copy(copy_between(x_, copy_at(context.workspace)), context);
    selection_.route->launch(lowered(context.workspace), selection_.plan, context.after(copy_bytes()));
    if (stages_out_) target().backend->copy(copy_between(copy_at(context.workspace), out_), context);
  }

 private:
  [[nodiscard]] size_t copy_bytes() const {
    const size_t bytes = stages_x_ || stages_out_ ? x_.elements() * size_of(x_.dtype) : 0;
    return round_up(bytes, kWorkspaceAlignment);
  }

  /// The copy has its channels last if x has.
  [[nodiscard]] TensorView copy_at(std::byte* workspace) const {
    TensorView copy = dense_like(x_, x_.dtype);
    copy.data = workspace;
    if (x_.strides[1] == 1) {
      copy.strides[1] = 1;
      for (int axis = kFirstPixelAxis; axis < copy.rank; ++axis) copy.strides[axis] *= copy.shape[1];
    }
    return copy;
  }

  [[nodiscard]] GroupNormProblem lowered(std::byte* workspace) const {
    const MatrixRef copy = as_pixel_rows(copy_at(workspace)).value_or(MatrixRef{});
    GroupNormProblem problem = problem_;
    problem.x = as_pixel_rows(x_).value_or(copy);
    problem.out = as_pixel_rows(out_).value_or(copy);
    return problem;
  }

  TensorView x_, out_;
  GroupNormProblem problem_;
  bool stages_x_, stages_out_;
  GroupNormProblem planned_;
  Selection<GroupNormProblem> selection_;
};

}  // namespace

GroupNormProblem read_group_norm(Arguments& arguments, const GroupNorm& norm, int64_t channels, GroupNormNames names) {
  require(norm.groups > 0, names.groups, " is ", norm.groups, " but must be at least 1");
  require(channels % norm.groups == 0, names.groups, " is ", norm.groups, ", which does not divide ", names.channels_of,
          "'s ", channels, " channels");
  require_eps(norm.eps);
  require_ungated(norm.activation);
  return {.weight = arguments.read_vector(names.weight, norm.weight, channels),
          .bias = arguments.read_vector(names.bias, norm.bias, channels),
          .channels = channels,
          .group_channels = channels / norm.groups,
          .eps = norm.eps,
          .activation = norm.activation};
}

std::shared_ptr<const Work> group_norm_work(GroupNormProblem problem, const TensorView& x, const TensorView& out,
                                            std::string_view algo) {
  problem.batch = x.shape[0];
  problem.pixels = extent_of(x, kFirstPixelAxis, x.rank);
  return std::make_shared<GroupNormWork>(problem, with_pixels_as_in(x, x), with_pixels_as_in(x, out), algo);
}

Call group_norm(const TensorView& x, const GroupNorm& norm, const Output& out, std::string_view algo) {
  Arguments arguments;
  arguments.read("x", x, kFloats);
  require(x.rank >= kFirstPixelAxis, "x has shape ", x, " but must be (B, C, ...)");
  const GroupNormProblem problem = read_group_norm(arguments, norm, x.shape[1]);
  const TensorView y = arguments.result("out", out, layout_like(x), &x);
  return x.elements() == 0 ? empty_call(x.device) : Call(group_norm_work(problem, x, y, algo));
}

}  // namespace tilewright
