// Choosing a route: a pure function of the problem, the route list and the device's facts.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "core/errors.hpp"
#include "core/work.hpp"

namespace tilewright {

template <class Problem>
struct Selection {
  const Route<Problem>* route = nullptr;
  size_t form = 0;
  Plan plan;

  [[nodiscard]] std::string algo() const {
    const std::string variant = route->variant_of(plan);
    return std::string(route->name()) + (variant.empty() ? "" : ":" + variant);
  }
};

inline constexpr std::string_view kPortableAlgo = "portable";

/// `forms` are equivalent problems, the cheapest first: the call as it came, then with operands staged.
template <class Problem>
struct Planner {
  std::span<const Route<Problem>* const> routes;
  std::span<const Problem> forms;
  const DeviceFacts& device;

  [[nodiscard]] Selection<Problem> choose(std::string_view algo) const {
    const size_t colon = algo.find(':');
    const std::string_view name = algo.substr(0, colon);
    const std::string_view variant = colon == std::string_view::npos ? "" : algo.substr(colon + 1);
    std::string reason;
    for (const bool must_be_preferred : {true, false}) {
      for (const Route<Problem>* route : routes) {
        if (algo == kPortableAlgo ? !route->is_portable() : !algo.empty() && route->name() != name) continue;
        const std::optional<size_t> form = first_form(*route, must_be_preferred);
        if (!form) {
          if (!must_be_preferred && reason.empty()) reason = why_unsupported(*route, forms.back());
          continue;
        }
        try {
          return {.route = route, .form = *form, .plan = route->plan(forms[*form], device, variant)};
        } catch (const std::invalid_argument& error) {
          reason = error.what();  // Another route of this name may know the variant.
        }
      }
    }
    require(!algo.empty(), "no route can run this call on ", device.name, ": ", reason);
    std::string names;
    for (const std::string& other : algos(false)) names += (names.empty() ? "" : ", ") + other;
    refuse("algo '", algo, "' cannot run this call on ", device.name, ": ",
           reason.empty() ? "there is no such route" : reason, ". These can: ", names);
  }

  [[nodiscard]] std::vector<std::string> algos(bool with_variants = true) const {
    std::vector<std::string> names;
    const auto add = [&](const std::string& name) {
      if (std::ranges::count(names, name) == 0) names.push_back(name);
    };
    for (const Route<Problem>* route : routes) {
      std::optional<size_t> form = first_form(*route, true);
      if (!form) form = first_form(*route, false);
      if (!form) continue;
      add(std::string(route->name()));
      if (!with_variants) continue;
      for (const std::string& variant : route->variants(forms[*form], device)) {
        add(std::string(route->name()) + ":" + variant);
      }
    }
    return names;
  }

  [[nodiscard]] std::string_view why_unsupported(const Route<Problem>& route, const Problem& problem) const {
    const std::string_view reason = features_of(problem).why_not_within(route.features());
    return reason.empty() ? route.why_unsupported(problem, device) : reason;
  }

  [[nodiscard]] std::optional<size_t> first_form(const Route<Problem>& route, bool must_be_preferred) const {
    for (size_t form = 0; form < forms.size(); ++form) {
      if (!why_unsupported(route, forms[form]).empty()) continue;
      if (!must_be_preferred || route.is_preferred(forms[form], device)) return form;
      if (!route.gains_from_staging()) break;
    }
    return std::nullopt;
  }
};

/// This plans a step of a larger operation, as it lies. The problem must outlive the planner.
template <class Problem>
Planner<Problem> planner_for(const Problem& problem, const DeviceFacts& device) {
  return {.routes = backend_for(device.kind).routes().of<Problem>(), .forms = {&problem, 1}, .device = device};
}

/// A problem that runs as it came, on one route of a list.
template <class Problem>
class RoutedWork : public Work {
 public:
  RoutedWork(Device device, const Problem& problem, std::string_view algo)
      : Work(Target::of(device)), problem_(problem), selection_(planner().choose(algo)) {}

  [[nodiscard]] size_t workspace_bytes() const override { return selection_.plan.workspace_bytes(); }
  [[nodiscard]] Explanation explain() const override {
    return {.algo = selection_.algo(), .algos = planner().algos(), .workspace_bytes = workspace_bytes()};
  }
  void launch(const LaunchContext& context) const override {
    selection_.route->launch(problem_, selection_.plan, context);
  }

 protected:
  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] const Selection<Problem>& selection() const { return selection_; }

 private:
  [[nodiscard]] Planner<Problem> planner() const {
    return {.routes = target().backend->routes().template of<Problem>(),
            .forms = {&problem_, 1},
            .device = *target().facts};
  }

  Problem problem_;
  Selection<Problem> selection_;
};

}  // namespace tilewright
