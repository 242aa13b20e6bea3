// The `sorted` route of moe, and the routes of last resort for its sort and its sum over slots.
#include "ops/gemm_work.hpp"
#include "ops/grouped.hpp"

namespace tilewright {
namespace {

class SimpleSortRoute final : public PlainRoute<SortByExpertProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "simple"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override { return {}; }

  [[nodiscard]] size_t workspace_bytes(const SortByExpertProblem& problem) const override {
    if (problem.routing.pairs() <= SortFewPairs::kMostPairs) return 0;
    return sizeof(int32_t) * (ChunkedSort{problem}.chunks() + 1) * problem.routing.experts;
  }

  void launch(const SortByExpertProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const Backend& backend = backend_for(context.device.kind);
    if (problem.routing.pairs() <= SortFewPairs::kMostPairs) return backend.for_each(SortFewPairs{problem}, context);
    const ChunkedSort state{problem, reinterpret_cast<int32_t*>(context.workspace)};
    backend.for_each(CountPairs{state}, context);
    backend.for_each(ScanChunks{state}, context);
    backend.for_each(ScanExperts{state}, context);
    backend.for_each(PlacePairs{state}, context);
  }
};

class SimpleCombineRoute final : public PlainRoute<CombineSlotsProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "simple"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override { return {}; }

  void launch(const CombineSlotsProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    backend_for(context.device.kind).for_each(CombineSlots{problem}, context);
  }
};

/// The problem of each step. What passes between them lies at the start of the workspace, and the steps share the rest.
struct Steps {
  Steps(const MoeProblem& moe, std::byte* workspace) : gate_up(moe.gate_up), down(moe.down) {
    WorkspaceParts parts(workspace);
    const int64_t pairs = moe.routing.pairs();
    sort = {.routing = moe.routing,
            .offsets = parts.take_indices(moe.routing.experts + 1),
            .sources = parts.take_indices(pairs),
            .positions = parts.take_indices(pairs)};
    gate_up.problem.groups.offsets = down.problem.groups.offsets = sort.offsets;
    gate_up.problem.groups.sources = sort.sources;
    gate_up.problem.epilogue.out = down.problem.a = parts.take_rows(pairs, down.problem.k, moe.x().dtype);
    down.problem.epilogue.out = parts.take_rows(pairs, down.problem.n, moe.x().dtype);
    combine = {.rows = down.problem.epilogue.out,
               .weights = moe.weights,
               .residual = moe.residual,
               .out = moe.out,
               .positions = sort.positions,
               .tokens = moe.routing.tokens,
               .cols = down.problem.n,
               .slots = moe.routing.slots};
    bytes = parts.bytes();
  }

  SortByExpertProblem sort;
  GroupedProduct gate_up, down;
  CombineSlotsProblem combine;
  size_t bytes;
};

/// The algos of the steps. One name serves both products. Otherwise the variant is "gate_up+down", which "+sort" and
/// then "+combine" may follow, and an empty name leaves that step to the planner.
struct StepAlgos {
  explicit StepAlgos(std::string_view variant) : gate_up(variant), down(variant) {
    if (variant == kPortableAlgo) sort = combine = variant;
    if (variant.find('+') == std::string_view::npos) return;
    for (std::string_view* algo : {&gate_up, &down, &sort}) {
      *algo = variant.substr(0, variant.find('+'));
      variant.remove_prefix(lesser(algo->size() + 1, variant.size()));
    }
    combine = variant;
  }

  std::string_view gate_up, down, sort, combine;
};

/// A step that has nothing to write is absent.
struct SortedPlan {
  std::optional<Selection<SortByExpertProblem>> sort;
  std::shared_ptr<const GemmWork> gate_up, down;
  Selection<CombineSlotsProblem> combine;
};

class SortedMoeRoute final : public MoeRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "sorted"; }

  /// The products' own planning refuses what no route of theirs takes.
  [[nodiscard]] Features features() const override { return Features::all(); }

  [[nodiscard]] Plan plan(const MoeProblem& problem, const DeviceFacts& device,
                          std::string_view variant) const override {
    const Steps steps(problem, nullptr);
    const StepAlgos algos(variant);
    SortedPlan plan{.combine = planner_for(steps.combine, device).choose(algos.combine)};
    size_t shared = plan.combine.plan.workspace_bytes();
    const auto plan_product = [&](const GroupedProduct& product, std::string_view algo) {
      const Target target{.backend = &backend_for(device.kind), .facts = &device};
      auto work = std::make_shared<const GemmWork>(grouped_call(product), target, algo);
      shared = greater(shared, work->workspace_bytes());
      return work;
    };
    if (problem.routing.pairs() > 0) {
      plan.sort = planner_for(steps.sort, device).choose(algos.sort);
      shared = greater(shared, plan.sort->plan.workspace_bytes());
      if (steps.gate_up.problem.n > 0) plan.gate_up = plan_product(steps.gate_up, algos.gate_up);
      plan.down = plan_product(steps.down, algos.down);
    }
    return {steps.bytes + shared, std::move(plan)};
  }

  /// These are each algo that both products take, and then each other algo of one step.
  [[nodiscard]] std::vector<std::string> variants(const MoeProblem& problem, const DeviceFacts& device) const override {
    const Plan planned = plan(problem, device, {});
    const auto& chosen = planned.settings<SortedPlan>();
    if (!chosen.gate_up) return {};
    const std::vector<std::string> first = chosen.gate_up->explain().algos;
    const std::vector<std::string> second = chosen.down->explain().algos;
    std::vector<std::string> names;
    names.reserve(first.size() + second.size());
    for (const std::string& algo : first) names.push_back(std::ranges::count(second, algo) > 0 ? algo : algo + "+");
    for (const std::string& algo : second) {
      if (std::ranges::count(first, algo) == 0) names.push_back("+" + algo);
    }
    const Steps steps(problem, nullptr);
    for (const std::string& algo : planner_for(steps.sort, device).algos()) names.push_back("++" + algo);
    for (const std::string& algo : planner_for(steps.combine, device).algos()) names.push_back("+++" + algo);
    return names;
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const override {
    const auto& chosen = plan.settings<SortedPlan>();
    return (chosen.gate_up ? chosen.gate_up->algo() : "") + "+" + (chosen.down ? chosen.down->algo() : "") + "+" +
           (chosen.sort ? chosen.sort->algo() : "") + "+" + chosen.combine.algo();
  }

  void launch(const MoeProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    const auto& chosen = plan.settings<SortedPlan>();
    const Steps steps(problem, context.workspace);
    const LaunchContext rest = context.after(steps.bytes);
    if (chosen.sort) chosen.sort->route->launch(steps.sort, chosen.sort->plan, rest);
    if (chosen.gate_up) chosen.gate_up->launch(grouped_call(steps.gate_up), rest);
    if (chosen.down) chosen.down->launch(grouped_call(steps.down), rest);
    chosen.combine.route->launch(steps.combine, chosen.combine.plan, rest);
  }
};

}  // namespace

const Route<SortByExpertProblem>& simple_sort_by_expert_route() {
  static const SimpleSortRoute route;
  return route;
}

const Route<CombineSlotsProblem>& simple_combine_slots_route() {
  static const SimpleCombineRoute route;
  return route;
}

const MoeRoute& sorted_moe_route() {
  static const SortedMoeRoute route;
  return route;
}

void add_staged_by_sorted(const Plan& plan, std::vector<std::string>& staged) {
  const auto& chosen = plan.settings<SortedPlan>();
  for (const auto& [name, work] : {std::pair("gate_up ", chosen.gate_up), std::pair("down ", chosen.down)}) {
    if (!work) continue;
    for (const std::string& role : work->explain().staged) staged.push_back(name + role);
  }
}

}  // namespace tilewright
