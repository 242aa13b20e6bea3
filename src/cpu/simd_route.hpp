// The base of the routes that run SIMD kernels. Their variants are the targets that this processor has.
#pragma once

#include "core/backend.hpp"
#include "cpu/targets.hpp"

namespace tilewright::cpu {

template <class Problem>
class SimdRoute : public Route<Problem> {
 public:
  [[nodiscard]] Plan plan(const Problem& problem, const DeviceFacts& /*device*/, std::string_view variant) const final {
    for (const bool must_suit : {true, false}) {
      for (const Target& target : targets()) {
        const bool is_meant = variant.empty() ? !must_suit || suits(target, problem) : variant == target.name;
        if (is_meant && takes(target, problem)) return {workspace_bytes(problem), &target};
      }
    }
    throw std::invalid_argument("this processor has no such SIMD target for these operands");
  }

  [[nodiscard]] std::vector<std::string> variants(const Problem& problem, const DeviceFacts& /*device*/) const final {
    std::vector<std::string> names;
    for (const Target& target : targets()) {
      if (takes(target, problem)) names.emplace_back(target.name);
    }
    return names;
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const final {
    return std::string(plan.settings<const Target*>()->name);
  }

  void launch(const Problem& problem, const Plan& plan, const LaunchContext& context) const final {
    run(problem, plan.settings<const Target*>()->kernels, context);
  }

 private:
  virtual void run(const Problem& problem, const Kernels& kernels, const LaunchContext& context) const = 0;

  [[nodiscard]] virtual size_t workspace_bytes(const Problem& /*problem*/) const { return 0; }

  [[nodiscard]] virtual bool takes(const Target& target, const Problem& /*problem*/) const { return !target.dot_type; }

  /// A target that does not suit the problem gives way to a later one that does.
  [[nodiscard]] virtual bool suits(const Target& /*target*/, const Problem& /*problem*/) const { return true; }
};

/// The first target whose blocked kernel takes the problem.
const Target& blocked_target_for(const GemmProblem& problem);

/// Whether `stream` is faster than the blocked kernel of `kernels`, and may replace it.
bool prefers_stream(const GemmProblem& problem, const Kernels& kernels);

int threads_for_product(const GemmProblem& problem, const Kernels& kernels);

}  // namespace tilewright::cpu
