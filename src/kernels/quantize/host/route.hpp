// The `one_pass` route of quantize_rows, over any back end's kernels. A variant is a thread's number of elements.
#pragma once

#include "core/counted_route.hpp"
#include "kernels/quantize/one_pass.hpp"

namespace tilewright::gpu {

class OnePassQuantizeRoute final : public CountedRoute<QuantizeRowsProblem> {
 public:
  /// It launches quantize::body for the type of x.
  using Launch = void (*)(const quantize::Params&, const LaunchContext&);

  explicit OnePassQuantizeRoute(Launch kernel);

  [[nodiscard]] std::string_view name() const override { return "one_pass"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override { return {Feature::row_groups}; }
  [[nodiscard]] std::string_view why_unsupported(const QuantizeRowsProblem& problem,
                                                 const DeviceFacts& device) const override;
  void launch(const QuantizeRowsProblem& problem, const Plan& plan, const LaunchContext& context) const override;

 private:
  [[nodiscard]] int usual_count(const QuantizeRowsProblem& problem) const override;

  Launch kernel_;
};

}  // namespace tilewright::gpu
