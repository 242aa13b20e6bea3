// The `unsorted` route of moe, for a few tokens, in two launches. Hardly any of them share an expert, so each pair is a
// product of one row, whose kernel looks its expert up itself. The second product fetches its first weights while the
// first one ends, and sums the slots.
#include "core/planner.hpp"
#include "ops/grouped.hpp"

namespace tilewright {
namespace {

struct Steps {
  Steps(const MoeProblem& moe, std::byte* workspace) : gate_up(moe.gate_up.problem), down(moe.down.problem) {
    WorkspaceParts parts(workspace);
    gate_up.pairs = {.routing = moe.routing, .per_input = moe.routing.slots};
    down.pairs = {.routing = moe.routing, .weights = moe.weights, .known_early = true};
    gate_up.epilogue.out = down.a = parts.take_rows(down.m, down.k, moe.x().dtype);
    down.epilogue.out = moe.out;
    down.epilogue.residual = moe.residual;
    bytes = parts.bytes();
  }

  GemmProblem gate_up, down;
  size_t bytes;
};

struct UnsortedPlan {
  Selection<GemmProblem> gate_up, down;
};

class UnsortedMoeRoute final : public MoeRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "unsorted"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override { return Features::all(); }

  [[nodiscard]] std::string_view why_unsupported(const MoeProblem& problem, const DeviceFacts& device) const override {
    if (problem.routing.pairs() == 0 || problem.gate_up.problem.n == 0) return "there is nothing to multiply";
    if (problem.gate_up.column_order != nullptr || problem.down.column_order != nullptr)
      return "it takes no group_index";
    const Steps steps(problem, nullptr);
    const auto runs = [&](const GemmProblem& product) { return !planner_for(product, device).algos(false).empty(); };
    return runs(steps.gate_up) && runs(steps.down) ? "" : "`stream` must take both products as they lie";
  }

  /// With four experts for each pair, an eighth of the pairs at most read weights that another has read.
  [[nodiscard]] bool is_preferred(const MoeProblem& problem, const DeviceFacts& /*device*/) const override {
    const Routing& routing = problem.routing;
    return !problem.down.problem.batch_invariant && (routing.tokens == 1 || routing.pairs() <= routing.experts / 4);
  }

  /// A variant is "gate_up+down".
  [[nodiscard]] Plan plan(const MoeProblem& problem, const DeviceFacts& device,
                          std::string_view variant) const override {
    const Steps steps(problem, nullptr);
    const size_t plus = variant.find('+');
    return {steps.bytes, UnsortedPlan{planner_for(steps.gate_up, device).choose(variant.substr(0, plus)),
                                      planner_for(steps.down, device).choose(variant.substr(plus + 1))}};
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const override {
    const auto& chosen = plan.settings<UnsortedPlan>();
    return chosen.gate_up.algo() + "+" + chosen.down.algo();
  }

  void launch(const MoeProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    const auto& chosen = plan.settings<UnsortedPlan>();
    const Steps steps(problem, context.workspace);
    const LaunchContext rest = context.after(steps.bytes);
    chosen.gate_up.route->launch(steps.gate_up, chosen.gate_up.plan, rest);
    chosen.down.route->launch(steps.down, chosen.down.plan, rest);
  }
};

}  // namespace

const MoeRoute& unsorted_moe_route() {
  static const UnsortedMoeRoute route;
  return route;
}

}  // namespace tilewright
