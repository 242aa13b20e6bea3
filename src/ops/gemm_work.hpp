// A planned matrix product.
#pragma once

#include "core/planner.hpp"
#include "core/staging.hpp"

namespace tilewright {

/// Copies operands in, runs a route, and copies the output back. The route's own workspace follows the copies.
class GemmWork final : public Work {
 public:
  GemmWork(const GemmCall& call, Target target, std::string_view algo);

  [[nodiscard]] size_t workspace_bytes() const override { return scratch_bytes_ + selection_.plan.workspace_bytes(); }
  [[nodiscard]] Explanation explain() const override;
  [[nodiscard]] std::string algo() const { return selection_.algo(); }

  void launch(const LaunchContext& context) const override;

  /// For operands that lie in another operation's workspace. `call` differs from the one that was planned only in
  /// their addresses, which are aligned as before.
  void launch(const GemmCall& call, const LaunchContext& context) const;

 private:
  [[nodiscard]] Planner<GemmProblem> planner() const;

  std::unique_ptr<const GemmCall> call_;  ///< This exists only if an operand is staged.
  std::vector<GemmProblem> forms_;
  Selection<GemmProblem> selection_;
  Staging staging_;
  size_t scratch_bytes_ = 0;
};

}  // namespace tilewright
