// The route "indexed", for matrix products and for convolutions.
#include "cuda/gemm/indexed/host/cost_model.hpp"
#include "cuda/gemm/indexed/host/describe.hpp"
#include "cuda/gemm/indexed/host/launch.hpp"
#include "cuda/gemm/indexed/tile.hpp"
#include "cuda/gemm/split_k_reduce.hpp"
#include "cuda/routes.hpp"

namespace tilewright::cuda {
namespace indexed {
namespace {

template <class Problem>
class IndexedRoute final : public Route<Problem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "indexed"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs, Feature::outer_batch, Feature::upsampling} |
           kDenseProducts | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const Problem& problem, const DeviceFacts& /*device*/) const override {
    return why_beyond_limits(problem);
  }

  [[nodiscard]] bool is_preferred(const Problem& problem, const DeviceFacts& device) const override {
    return beats_other_routes(Key(problem, device));
  }

  [[nodiscard]] bool gains_from_staging() const override { return false; }

  [[nodiscard]] Plan plan(const Problem& problem, const DeviceFacts& device, std::string_view variant) const override {
    const Key key(problem, device);
    const Config config = variant.empty() ? best_config(key) : find_config(variant, key);
    const int64_t partial_sums = config.splits > 1 ? config.splits * key.batches * key.params.m * key.params.n : 0;
    return {partial_sums * sizeof(float), config};
  }

  [[nodiscard]] std::vector<std::string> variants(const Problem& problem, const DeviceFacts& device) const override {
    std::vector<std::string> names;
    for (const Config& config : candidates(Key(problem, device))) names.push_back(name_of(config));
    return names;
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const override { return name_of(plan.settings<Config>()); }

  void launch(const Problem& problem, const Plan& plan, const LaunchContext& context) const override {
    const auto& config = plan.settings<Config>();
    const Tile& tile = kTiles[config.tile];
    Key key(problem, context.device);
    Params& params = key.params;
    params.tiles_m = FastDivmod::of(ceil_div(params.m, tile.m));
    params.tiles_n = FastDivmod::of(ceil_div(params.n, tile.n));
    params.k_of_block = round_up(ceil_div(params.k, config.splits), tile.k);
    if (config.splits > 1) write_partial_sums(params, context.workspace);
    launch_kernel(config.tile, params, count_blocks(config, key), context);
    if constexpr (std::is_same_v<Problem, GemmProblem>) {
      if (config.splits > 1)
        reduce_partials(problem, static_cast<const float*>(params.out.data), config.splits, context);
    }
  }

 private:
  static void write_partial_sums(Params& params, void* workspace) {
    const int64_t outputs = int64_t{params.m} * params.n;
    params.out = {workspace, DType::f32, outputs * params.batch.value, outputs, params.n, 1};
    params.residual = {};
    params.bias = {};
    params.activation = Activation::none;
    params.k_between_splits = params.k_of_block;
  }
};

}  // namespace
}  // namespace indexed

const GemmRoute& indexed_route() {
  static const indexed::IndexedRoute<GemmProblem> route;
  return route;
}

const Route<Convolution>& indexed_convolution_route() {
  static const indexed::IndexedRoute<Convolution> route;
  return route;
}

}  // namespace tilewright::cuda
