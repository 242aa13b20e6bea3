// An operation that a back end may have a route for as a whole, and that otherwise runs as matrix products.
#pragma once

#include <functional>
#include <memory>

#include "core/planner.hpp"

namespace tilewright {

template <class Problem>
class WholeOrSteps final : public Work {
 public:
  using Steps = std::shared_ptr<const Work>;

  /// `plan_steps` takes an algo, and must own what it needs.
  WholeOrSteps(const Problem& problem, Target target, std::string_view algo,
               std::function<Steps(const Problem&, std::string_view)> plan_steps)
      : Work(target), problem_(problem), plan_steps_(std::move(plan_steps)) {
    const Planner<Problem> planner = whole();
    const auto is_preferred = [&](const Route<Problem>* route) { return planner.first_form(*route, true).has_value(); };
    if (algo.empty() ? std::ranges::any_of(planner.routes, is_preferred) : names_whole(algo)) {
      selection_ = planner.choose(algo);
    } else {
      steps_ = plan_steps_(problem_, algo);
    }
  }

  [[nodiscard]] size_t workspace_bytes() const override {
    return steps_ ? steps_->workspace_bytes() : selection_.plan.workspace_bytes();
  }

  [[nodiscard]] Explanation explain() const override {
    Explanation explanation = (steps_ ? steps_ : plan_steps_(problem_, {}))->explain();
    if (!steps_) explanation = {selection_.algo(), explanation.algos, {}, workspace_bytes()};
    const std::vector<std::string> own = whole().algos();
    std::erase_if(explanation.algos, [&](const std::string& name) { return names_whole(name); });
    explanation.algos.insert(explanation.algos.begin(), own.begin(), own.end());
    return explanation;
  }

  void launch(const LaunchContext& context) const override {
    steps_ ? steps_->launch(context) : selection_.route->launch(problem_, selection_.plan, context);
  }

 private:
  [[nodiscard]] Planner<Problem> whole() const { return planner_for(problem_, *target().facts); }

  /// A route that takes both the whole and its steps is given the whole.
  [[nodiscard]] bool names_whole(std::string_view algo) const {
    return std::ranges::any_of(whole().routes, [&](const Route<Problem>* route) {
      return algo.substr(0, algo.find(':')) == route->name() && algo.find('+') == std::string_view::npos &&
             features_of(problem_).why_not_within(route->features()).empty();
    });
  }

  Problem problem_;
  std::function<Steps(const Problem&, std::string_view)> plan_steps_;
  Steps steps_;
  Selection<Problem> selection_;
};

}  // namespace tilewright
