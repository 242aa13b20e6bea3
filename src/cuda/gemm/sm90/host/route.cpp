// The route "hopper".
#include <stdexcept>

#include "cuda/gemm/sm90/host/can_implement.hpp"
#include "cuda/gemm/sm90/host/cost_model.hpp"
#include "cuda/gemm/sm90/host/launch.hpp"
#include "cuda/gemm/sm90/host/search.hpp"
#include "cuda/gemm/sm90/instances.hpp"
#include "cuda/routes.hpp"
#include "kernels/gemm/host/search.hpp"
#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::cuda {
namespace sm90 {
namespace {

template <int Part = 0>
CompiledKernel kernel_of(int tile) {
  if constexpr (Part + 1 < kParts) {
    if (tile % kParts != Part) return kernel_of<Part + 1>(tile);
  }
  return kernel_in_part<Part>(tile);
}

KernelConfig forced_config(std::string_view variant, const ProblemKey& key) {
  const KernelConfig config = parse_config(variant);
  if (const std::string_view reason = why_invalid(config, key); !reason.empty()) {
    throw std::invalid_argument(std::string(reason));
  }
  return config;
}

/// Once the tensor cores are the limit, cp.async slows them by more than a copy of the rows costs.
constexpr int64_t kMostGatheredRows = 160;

double least_stream_time(const gpu::StreamKey& key) { return gpu::estimate(gpu::best_config(key), key); }

class HopperRoute final : public GemmRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "hopper"; }
  [[nodiscard]] Features features() const override { return kFeatures; }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device) const override {
    return sm90::why_unsupported(problem, device);
  }

  /// This gives way to the form whose rows were gathered first or whose output is staged, to a norm's own first pass,
  /// or to `stream`.
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override {
    if (problem.batches_lines) return lines_beat_a_copy(key_of(problem, device));
    if (problem.output_moments != nullptr) return moments_beat_a_pass(key_of(problem, device));
    if (problem.groups.sources != nullptr && !problem.is_packed && key_of(problem, device).m > kMostGatheredRows)
      return false;
    if (!stream_competes(problem, device) || !stream_route().is_preferred(problem, device)) return true;
    const ProblemKey key = key_of(problem, device);
    const double copy_time = 2e9 * static_cast<double>(problem.staged_bytes) / device.memory_bandwidth;
    return memoized<least_time>(key) + copy_time < memoized<least_stream_time>(gpu::StreamKey(problem, device));
  }

  [[nodiscard]] Plan plan(const GemmProblem& problem, const DeviceFacts& device,
                          std::string_view variant) const override {
    const ProblemKey key = key_of(problem, device);
    const KernelConfig config = variant.empty() ? best_config(key) : forced_config(variant, key);
    Launch launch(kernel_of(config.tile), key, config);
    const size_t workspace_bytes = launch.workspace_bytes();
    return {workspace_bytes, std::move(launch)};
  }

  [[nodiscard]] std::vector<std::string> variants(const GemmProblem& problem,
                                                  const DeviceFacts& device) const override {
    std::vector<std::string> names;
    for (const KernelConfig& config : candidates(key_of(problem, device))) names.push_back(name_of(config));
    return names;
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const override {
    return name_of(plan.settings<Launch>().config());
  }

  void launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    plan.settings<Launch>().run(problem, context);
  }
};

}  // namespace
}  // namespace sm90

const GemmRoute& hopper_route() {
  static const sm90::HopperRoute route;
  return route;
}

}  // namespace tilewright::cuda
