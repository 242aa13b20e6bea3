// The route of the `stream` body, over any back end's kernels. Variants look like "16x32,k_waves=4".
#pragma once

#include <span>

#include "core/route.hpp"
#include "kernels/gemm/stream/host/catalogue.hpp"

namespace tilewright::gpu {

/// All that a back end supplies to the `stream` routes.
struct StreamKernels {
  std::span<const StreamKind> kinds;
  /// `instance` indexes `kinds`. A block has `params.waves` waves.
  void (*launch)(int instance, const stream::Params& params, uint32_t blocks, int shared_bytes, const LaunchContext&);
};

struct StreamConfig {
  int instance = 0;
  int waves = 8, k_waves = 1, prefetch = 0, ahead = 0;
};

class StreamRoute final : public GemmRoute {
 public:
  explicit StreamRoute(StreamKernels kernels) : kernels_(kernels) {}

  [[nodiscard]] std::string_view name() const override { return "stream"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::half_inputs,  Feature::zero_points,   Feature::weight_beyond_f16,
                    Feature::grouped_rows, Feature::gathered_rows, Feature::pair_rows} |
           kDenseProducts | kPackedProducts | kStockEpilogue;
  }
  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] Plan plan(const GemmProblem& problem, const DeviceFacts& device,
                          std::string_view variant) const override;
  [[nodiscard]] std::vector<std::string> variants(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] std::string variant_of(const Plan& plan) const override;
  void launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const override;

 private:
  [[nodiscard]] std::vector<StreamConfig> candidates(const GemmProblem& problem) const;
  [[nodiscard]] std::string name_of(const StreamConfig& config) const;

  StreamKernels kernels_;
};

}  // namespace tilewright::gpu
