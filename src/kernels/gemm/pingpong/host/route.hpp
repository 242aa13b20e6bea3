// The route of the `pingpong` body, over any back end's kernels. Variants look like "128x256" or "64x128_split4".
#pragma once

#include <span>

#include "kernels/gemm/host/launch.hpp"
#include "kernels/gemm/pingpong/host/catalogue.hpp"

namespace tilewright::gpu {

/// The list that a device's `instance` numbers index.
[[nodiscard]] std::span<const PingpongKind> pingpong_kinds(const DeviceFacts& device);

class PingpongRoute final : public GemmRoute {
 public:
  explicit PingpongRoute(GemmKernels kernels) : kernels_(kernels) {}

  [[nodiscard]] std::string_view name() const override { return "pingpong"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::half_inputs, Feature::byte_inputs, Feature::zero_points, Feature::grouped_rows,
                    Feature::convolution_3d} |
           kDenseProducts | kDenseConvolutions | kPackedProducts | kStockEpilogue;
  }
  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] Plan plan(const GemmProblem& problem, const DeviceFacts& device,
                          std::string_view variant) const override;
  [[nodiscard]] std::vector<std::string> variants(const GemmProblem& problem, const DeviceFacts& device) const override;
  [[nodiscard]] std::string variant_of(const Plan& plan) const override;
  void launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const override;

 private:
  GemmKernels kernels_;
};

}  // namespace tilewright::gpu
