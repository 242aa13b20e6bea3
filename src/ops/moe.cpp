// Validation of moe.
#include "core/planner.hpp"
#include "ops/grouped.hpp"

namespace tilewright {
namespace {

/// The tensors that have a row for each token.
enum TokenOperand : unsigned char { kX, kIds, kWeights, kSkip, kResult, kTokenOperands };

constexpr std::array<std::string_view, kTokenOperands> kNames = {"x", "expert_ids", "expert_weights", "residual",
                                                                 "out"};

using TokenViews = std::array<OptionalView, kTokenOperands>;

bool has_even_rows(const TensorView& view) { return collapse(view, 0, view.rank - 1).has_value(); }

/// The view must have even rows.
MatrixRef rows_of(const OptionalView& view) {
  if (!view) return {};
  const int last = view->rank - 1;
  return {.data = view->data,
          .row_stride = collapse(*view, 0, last).value_or(0),
          .col_stride = view->shape[last] == 1 ? 1 : view->strides[last],
          .dtype = view->dtype};
}

/// Routes see matrices, so a tensor whose leading axes have no single stride passes through a dense copy.
class MoeWork final : public Work {
 public:
  MoeWork(Device device, const MoeProblem& problem, const TokenViews& views, std::string_view algo)
      : Work(Target::of(device)), problem_(problem), given_(views) {
    WorkspaceParts parts(nullptr);
    bind(problem_, with_copies(parts));
    copy_bytes_ = parts.bytes();
    const std::string_view name = algo.substr(0, algo.find(':'));
    const auto is_named = [&](const MoeRoute* route) {
      return route->name() == name ||
             (algo == kPortableAlgo && route->is_portable() && planner().first_form(*route, true));
    };
    if (algo.empty() || std::ranges::any_of(planner().routes, is_named)) {
      selection_ = planner().choose(algo);
    } else {
      selection_ = {.route = &sorted_moe_route(), .plan = sorted_moe_route().plan(problem_, *target().facts, algo)};
    }
  }

  [[nodiscard]] size_t workspace_bytes() const override { return copy_bytes_ + selection_.plan.workspace_bytes(); }

  [[nodiscard]] Explanation explain() const override {
    Explanation explanation{
        .algo = selection_.algo(), .algos = planner().algos(), .workspace_bytes = workspace_bytes()};
    // An algo that both products take is listed as it is, since it is passed on to them.
    const std::string prefix = std::string(sorted_moe_route().name()) + ":";
    for (std::string& name : explanation.algos) {
      if (name.starts_with(prefix) && name.find('+') == std::string::npos) name.erase(0, prefix.size());
    }
    for (int operand = 0; operand < kTokenOperands; ++operand) {
      if (const auto& view = given_[operand]; view && !has_even_rows(*view))
        explanation.staged.emplace_back(kNames[operand]);
    }
    if (selection_.route == &sorted_moe_route()) add_staged_by_sorted(selection_.plan, explanation.staged);
    return explanation;
  }

  void launch(const LaunchContext& context) const override {
    if (copy_bytes_ == 0) return selection_.route->launch(problem_, selection_.plan, context);
    WorkspaceParts parts(context.workspace);
    const TokenViews views = with_copies(parts);
    const auto copy = [&](const OptionalView& from, const OptionalView& to) {
      if (from && to && from->data != to->data) target().backend->copy(copy_between(*from, *to), context);
    };
    for (int operand = 0; operand < kResult; ++operand) copy(given_[operand], views[operand]);
    MoeProblem problem = problem_;
    bind(problem, views);
    selection_.route->launch(problem, selection_.plan, context.after(copy_bytes_));
    copy(views[kResult], given_[kResult]);
  }

 private:
  [[nodiscard]] TokenViews with_copies(WorkspaceParts& parts) const {
    TokenViews views = given_;
    for (OptionalView& view : views) {
      if (!view || has_even_rows(*view)) continue;
      view = dense_like(*view, view->dtype);
      view->data = parts.take(view->elements(), view->dtype);
    }
    return views;
  }

  static void bind(MoeProblem& problem, const TokenViews& views) {
    problem.gate_up.problem.a = rows_of(views[kX]);
    problem.routing.ids = rows_of(views[kIds]);
    problem.weights = rows_of(views[kWeights]);
    problem.residual = rows_of(views[kSkip]);
    problem.out = rows_of(views[kResult]);
  }

  [[nodiscard]] Planner<MoeProblem> planner() const {
    return {.routes = target().backend->routes().of<MoeProblem>(), .forms = {&problem_, 1}, .device = *target().facts};
  }

  MoeProblem problem_;
  TokenViews given_;
  size_t copy_bytes_ = 0;
  Selection<MoeProblem> selection_;
};

Routing read_routing(Arguments& arguments, const TensorView& x, const ExpertRouting& given, int32_t experts) {
  arguments.read("expert_ids", given.ids, kIndices);
  arguments.read("expert_weights", given.weights, kFloats);
  arguments.read("expert_map", given.expert_map, kIndices);
  const int last = x.rank - 1;
  require(given.ids.rank == x.rank && same_shape(leading(given.ids, last), leading(x, last)), "expert_ids has shape ",
          given.ids, " but must be (..., k), with the leading axes of x, which has shape ", x);
  require(same_shape(given.weights, given.ids), "expert_weights has shape ", given.weights,
          " but must be that of expert_ids, ", given.ids);
  const int64_t tokens = extent_of(x, 0, last);
  const int64_t slots = given.ids.shape[last];
  require(greater<int64_t>(tokens, 1) * greater<int64_t>(slots, 1) <= kMaxGroupedRows, "expert_ids has shape ",
          given.ids, ", past the limit of 2^30 for tokens times k");
  Routing routing{.tokens = static_cast<int32_t>(tokens), .slots = static_cast<int32_t>(slots), .experts = experts};
  if (const auto& map = given.expert_map) {
    require_rank("expert_map", *map, 1, "(global experts,)");
    routing.expert_map = {.data = map->data, .stride = map->strides[0], .dtype = map->dtype};
    routing.global_experts = map->shape[0];
  }
  // No pair can name an expert, and an empty map may have no address by which to tell that it is there.
  if (experts == 0 || (given.expert_map && routing.global_experts == 0)) routing.slots = 0;
  return routing;
}

}  // namespace

Call moe(const TensorView& x, const Experts& experts, const ExpertRouting& routing, const Output& out,
         const OptionalView& residual, const Options& options) {
  Arguments arguments;
  arguments.read("x", x, kFloats);
  StackArgument gate_up(arguments, x, "gate_up", experts.gate_up);
  StackArgument down(arguments, x, "down", experts.down);
  gate_up.set_activation(experts.activation);
  const GemmProblem& first = gate_up.product().problem;
  require(x.rank > 0 && x.shape[x.rank - 1] == first.k, "x has shape ", x, " but must be (..., ", first.k,
          ") to match gate_up ", gate_up.shape());
  const TensorView down_shape{.rank = 3, .shape = {first.groups.count, first.k, first.out_cols()}};
  require(same_shape(down.shape(), down_shape), "down has shape ", down.shape(), " but must be ", down_shape,
          " to match gate_up ", gate_up.shape(), " with activation ", experts.activation);
  gate_up.read_bias(arguments, "gate_up_bias", experts.gate_up_bias);
  down.read_bias(arguments, "down_bias", experts.down_bias);
  gate_up.set_options(options);
  down.set_options(options);

  MoeProblem problem{.gate_up = gate_up.product(),
                     .down = down.product(),
                     .routing = read_routing(arguments, x, routing, first.groups.count)};
  problem.gate_up.problem.m = problem.down.problem.m = problem.routing.pairs();
  problem.gate_up.problem.groups.source_rows = problem.routing.tokens;
  require_size("the rows between the products",
               {.rank = 2, .shape = {problem.routing.pairs(), greater(first.k, first.n)}});

  arguments.read("residual", residual, kFloats);
  if (residual) require(same_shape(*residual, x), "residual has shape ", *residual, " but must be the output's, ", x);
  const TensorView layout = dense_like(x, result_type(out, options.out_dtype, x.dtype));
  const TensorView result = arguments.result("out", out, layout, residual ? &*residual : nullptr);
  if (result.elements() == 0) return empty_call(x.device);
  const TokenViews views = {x, routing.ids, routing.weights, residual, result};
  return Call(std::make_shared<MoeWork>(x.device, problem, views, options.algo));
}

}  // namespace tilewright
