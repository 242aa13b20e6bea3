// The route of the `stream` body, over any back end's kernels.
#pragma once

#include "kernels/gemm/stream/host/config.hpp"

namespace tilewright::gpu {

class StreamRoute final : public GemmRoute {
 public:
  /// `instance` indexes the device's `stream_kinds`. A block has `params.waves` waves.
  using Launch = void (*)(int instance, const stream::Params& params, uint32_t blocks, int shared_bytes,
                          const LaunchContext&);

  explicit StreamRoute(Launch launch) : launch_(launch) {}

  [[nodiscard]] std::string_view name() const override { return "stream"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override { return kStreamFeatures; }
  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device) const override {
    return why_no_stream(problem, device);
  }
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] Plan plan(const GemmProblem& problem, const DeviceFacts& device,
                          std::string_view variant) const override;
  [[nodiscard]] std::vector<std::string> variants(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] std::string variant_of(const Plan& plan) const override;
  void launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const override;

 private:
  Launch launch_;
};

}  // namespace tilewright::gpu
