// The three routes of the `direct` body, over any back end's kernels. Together they take every problem.
#pragma once

#include <cstdint>

#include "core/backend.hpp"
#include "kernels/gemm/host/launch.hpp"

namespace tilewright::gpu {

class DirectRoute final : public GemmRoute {
 public:
  enum class Passes : uint8_t { split_k, clamp_chain, single };

  /// A route that is not `eager` runs only when `algo` names it.
  DirectRoute(Passes passes, GemmKernels kernels, bool eager) : kernels_(kernels), passes_(passes), eager_(eager) {}

  [[nodiscard]] std::string_view name() const override;
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override;
  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] Plan plan(const GemmProblem& problem, const DeviceFacts& device,
                          std::string_view variant) const override;
  [[nodiscard]] std::vector<std::string> variants(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] std::string variant_of(const Plan& plan) const override;
  void launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const override;

 private:
  GemmKernels kernels_;
  Passes passes_;
  bool eager_;
};

struct DirectRoutes {
  explicit DirectRoutes(GemmKernels kernels, bool eager = true)
      : split_k(DirectRoute::Passes::split_k, kernels, eager),
        clamp_chain(DirectRoute::Passes::clamp_chain, kernels, eager),
        single(DirectRoute::Passes::single, kernels, eager) {}

  void add_to(RouteTable& table) const { table.add(split_k, clamp_chain, single); }

  DirectRoute split_k, clamp_chain, single;
};

}  // namespace tilewright::gpu
