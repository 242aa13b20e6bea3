// The route "hopper".
#include <bit>
#include <stdexcept>

#include "core/backend.hpp"
#include "cuda/gemm/sm90/host/make_params.hpp"
#include "cuda/gemm/sm90/host/search.hpp"
#include "cuda/gemm/sm90/instances.hpp"
#include "cuda/gemm/split_k_reduce.hpp"
#include "cuda/launch.hpp"
#include "cuda/routes.hpp"

namespace tilewright::hopper {
namespace {

template <int Part = 0>
const void* kernel_of(int tile) {
  if constexpr (Part + 1 < kParts) {
    if (tile % kParts != Part) return kernel_of<Part + 1>(tile);
  }
  return kernel_in_part<Part>(tile);
}

ClusterCounts count_clusters(const DeviceFacts& device) {
  static_assert(kTiles[0].ctas_per_sm == 1);
  ClusterCounts counts{0, device.processors};
  on_device(cuda::backend(), device.index, [&] {
    for (int size = 2; size <= kMaxCluster; ++size)
      counts.at(size) = cuda::resident_clusters(kernel_of(0), kTiles[0].threads(), size);
  });
  return counts;
}

ProblemKey shape_on(const DeviceFacts& device, const GemmProblem& problem) {
  thread_local std::vector<ClusterCounts> known;
  if (std::ssize(known) <= device.index) known.resize(device.index + 1);
  ClusterCounts& counts = known[device.index];
  if (counts[1] == 0) counts = count_clusters(device);
  return shape_of(problem, device, counts);
}

KernelConfig forced_choice(std::string_view variant, const ProblemKey& shape) {
  const KernelConfig choice = parse_choice(variant);
  if (const std::string_view reason = why_invalid(choice, shape); !reason.empty()) {
    throw std::invalid_argument(std::string(reason));
  }
  return choice;
}

class HopperRoute final : public GemmRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "hopper"; }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device) const override {
    return refusal_of(problem, device);
  }

  [[nodiscard]] Plan plan(const GemmProblem& problem, const DeviceFacts& device,
                          std::string_view variant) const override {
    const ProblemKey shape = shape_on(device, problem);
    const KernelConfig choice = variant.empty() ? best_choice(shape) : forced_choice(variant, shape);
    const int64_t partials =
        DerivedSizes(shape, choice).uses_workspace_split_k ? choice.splits * shape.batch * shape.m * shape.n : 0;
    return {.workspace_bytes = static_cast<size_t>(partials) * sizeof(float),
            .choices = std::bit_cast<decltype(Plan::choices)>(choice)};
  }

  [[nodiscard]] std::vector<std::string> variants(const GemmProblem& problem,
                                                  const DeviceFacts& device) const override {
    std::vector<std::string> names;
    for (const KernelConfig& choice : candidates(shape_on(device, problem))) names.push_back(name_of(choice));
    return names;
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const override {
    return name_of(std::bit_cast<KernelConfig>(plan.choices));
  }

  void launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    const ProblemKey shape = shape_on(context.device, problem);
    const KernelConfig choice = completed(std::bit_cast<KernelConfig>(plan.choices), shape);
    const DerivedSizes layout(shape, choice);
    auto* const partials = reinterpret_cast<float*>(context.workspace);
    const Params params = bind(problem, shape, choice, partials);
    cuda::launch(kernel_of(choice.tile),
                 {.grid = dim3(params.schedule.clusters * choice.cluster_size()),
                  .block = dim3(layout.tile.threads()),
                  .shared_bytes = layout.shared_bytes(choice.stages),
                  .cluster = choice.cluster_size(),
                  .use_pdl = true},
                 &params, context);
    if (layout.uses_workspace_split_k) cuda::reduce_partials(problem, partials, choice.splits, context);
  }
};

}  // namespace
}  // namespace tilewright::hopper

const tilewright::GemmRoute& tilewright::cuda::hopper_route() {
  static const hopper::HopperRoute route;
  return route;
}
