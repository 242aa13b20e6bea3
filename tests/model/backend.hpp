// A back end whose GPU is the host model. A test program defines its vendor's `backend()` as one of these.
#pragma once

#include "core/backend.hpp"
#include "kernels/copy/host/plan.hpp"
#include "kernels/gemm/host/launch.hpp"

namespace tilewright::model {

void run_copy(const gpu::CopyPlan& plan);
void run_reduce(const reduce::Params& params, bool integer_acc, const LaunchContext& context);

class ModelBackend final : public Backend {
 public:
  ModelBackend(std::vector<DeviceFacts> devices, RouteTable routes, WeightLayout layout);

  [[nodiscard]] DeviceKind kind() const override { return devices_.front().kind; }
  [[nodiscard]] std::span<const DeviceFacts> devices() const override { return devices_; }
  [[nodiscard]] const RouteTable& routes() const override { return routes_; }
  [[nodiscard]] WeightLayout weight_layout() const override { return layout_; }
  void copy(const CopyProblem& problem, const LaunchContext& context) const override;
  void for_each(const Job& job, const LaunchContext& context) const override;
  void read_back(void* host, const void* device, size_t bytes, const LaunchContext& context) const override;

 private:
  std::vector<DeviceFacts> devices_;
  RouteTable routes_;
  WeightLayout layout_;
};

}  // namespace tilewright::model
