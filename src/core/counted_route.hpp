// A route whose plan is one number from a short list, such as the elements of a thread. Its variants are the numbers.
#pragma once

#include <algorithm>
#include <span>

#include "core/route.hpp"

namespace tilewright {

template <class Problem>
class CountedRoute : public Route<Problem> {
 public:
  explicit CountedRoute(std::span<const int> counts) : counts_(counts) {}

  [[nodiscard]] Plan plan(const Problem& problem, const DeviceFacts& /*device*/, std::string_view variant) const final {
    if (variant.empty()) return plan_of(problem, usual_count(problem));
    const auto found = std::ranges::find(counts_, variant, [](int count) { return std::to_string(count); });
    if (found == counts_.end()) throw std::invalid_argument("it has no such variant");
    return plan_of(problem, *found);
  }

  [[nodiscard]] std::vector<std::string> variants(const Problem& /*problem*/,
                                                  const DeviceFacts& /*device*/) const final {
    std::vector<std::string> names;
    for (const int count : counts_) names.push_back(std::to_string(count));
    return names;
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const final { return std::to_string(plan.settings<int>()); }

 private:
  [[nodiscard]] virtual int usual_count(const Problem& problem) const = 0;
  [[nodiscard]] virtual size_t workspace_bytes(const Problem& /*problem*/, int /*count*/) const { return 0; }

  [[nodiscard]] Plan plan_of(const Problem& problem, int count) const {
    return {workspace_bytes(problem, count), count};
  }

  std::span<const int> counts_;
};

}  // namespace tilewright
