// The routes of the row operations, over any back end's kernels.
#pragma once

#include "core/backend.hpp"
#include "kernels/rows/rms_norm.hpp"
#include "kernels/rows/rotary.hpp"
#include "kernels/rows/top_k.hpp"

namespace tilewright::gpu {

/// Each launches `params.teams.blocks()` blocks of rows::kThreads threads, the first two for the type of their input.
struct RowKernels {
  void (*rms_norm)(const rows::NormParams& params, const LaunchContext&);
  void (*rotary)(const rows::RotaryParams& params, const LaunchContext&);
  void (*top_k)(const rows::TopKParams& params, const LaunchContext&);
};

/// It must outlive the tables that it is added to.
class RowRoutes {
 public:
  explicit RowRoutes(RowKernels kernels);

  void add_to(RouteTable& table) const { table.add(*rms_norm_, *rotary_, *top_k_); }

 private:
  std::unique_ptr<Route<RmsNormProblem>> rms_norm_;
  std::unique_ptr<Route<RotaryProblem>> rotary_;
  std::unique_ptr<Route<TopKProblem>> top_k_;
};

}  // namespace tilewright::gpu
