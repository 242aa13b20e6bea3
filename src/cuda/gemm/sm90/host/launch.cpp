#include "cuda/gemm/sm90/host/launch.hpp"

#include <mutex>
#include <optional>

#include "core/errors.hpp"
#include "core/work.hpp"
#include "cuda/experts/gather_rounded.hpp"
#include "cuda/experts/token_tiles.hpp"
#include "cuda/gemm/sm90/host/can_implement.hpp"
#include "cuda/gemm/sm90/host/make_params.hpp"
#include "cuda/gemm/sm90/host/search.hpp"
#include "cuda/gemm/split_k_reduce.hpp"
#include "cuda/gemm/split_operand.hpp"
#include "cuda/launch.hpp"
#include "cuda/quantize_rows.hpp"

namespace tilewright::cuda::sm90 {

struct Launch::Cache {
  std::mutex mutex;
  std::optional<Params> params;
  const std::byte* workspace = nullptr;
  int threads = 0;
};

Launch::Launch(const CompiledKernel& kernel, const ProblemKey& key, const KernelConfig& config)
    : kernel_(kernel),
      key_(key),
      chosen_(config),
      completed_(completed(config, key)),
      sizes_(key, completed_),
      cache_(std::make_shared<Cache>()) {}

RoundedInput Launch::rounded_input() const {
  return {sizes_.rounds_input ? (key_.grouped() ? key_.grouped_rows : key_.m) : 0, key_.tap_k, key_.block_scaled};
}

RoundedInput Launch::rounded_sources() const {
  return {sizes_.rounds_input ? key_.source_rows : 0, key_.tap_k, key_.block_scaled};
}

size_t Launch::workspace_bytes() const {
  if (key_.grouped()) {
    return rounded_sources().bytes() + rounded_input().bytes() + sizeof(TokenTiles) +
           (sizeof(TokenTile) * TokenTiles::most(key_.grouped_rows, key_.experts, sizes_.tokens_per_tile()));
  }
  const int64_t partials = sizes_.uses_workspace_split_k ? completed_.splits * key_.batch * key_.m * key_.n : 0;
  return rounded_input().bytes() + sizes_.split_b(key_).bytes() + (sizeof(float) * partials);
}

void Launch::run(const GemmProblem& problem, const LaunchContext& context) const {
  if (!sizes_.rounds_input) return multiply(problem, context);
  const RoundedInput input = rounded_input();
  const RoundedInput sources = rounded_sources();
  const QuantizeRowsProblem rounded = input.rounding(problem, context.workspace);
  if (sources.m > 0) {
    // Rounding costs more than copying, so a token that several rows read is rounded only once.
    const QuantizeRowsProblem tokens = sources.rounding(problem, context.workspace + input.bytes());
    quantize_rows_for_packed(tokens, context);
    gather_rounded({problem.groups, tokens, rounded}, context);
  } else {
    quantize_rows_for_packed(rounded, context);
  }
  multiply(input.product(problem, context.workspace), context.after(input.bytes() + sources.bytes()));
}

void Launch::multiply(const GemmProblem& problem, const LaunchContext& context) const {
  if (key_.grouped()) {
    list_token_tiles({problem.groups, reinterpret_cast<TokenTiles*>(context.workspace), sizes_.tokens_per_tile(),
                      completed_.raster_group},
                     context);
  }
  const split::Shape split_b = sizes_.split_b(key_);
  if (key_.bf16x6) split_operand(split_b, sizes_.tile.swap_ab() ? problem.a : problem.w, context);
  const std::scoped_lock lock(cache_->mutex);
  if (!cache_->params || cache_->workspace != context.workspace) {
    cache_->params = make_params(problem, key_, completed_, sizes_, context.workspace);
    cache_->workspace = context.workspace;
    cache_->threads = completed_.idle_warps == 1
                          ? greater(threads_beyond_half_of_registers(kernel_.function, context.device), kernel_.threads)
                          : kernel_.threads;
  }
  const Params& params = *cache_->params;
  launch(kernel_.function,
         {.grid = dim3(params.scheduler.clusters * params.cluster.size()),
          .block = dim3(cache_->threads),
          .shared_bytes = sizes_.shared_bytes(completed_.stages),
          .cluster = params.cluster.size(),
          .use_pdl = true},
         &params, context);
  if (sizes_.uses_workspace_split_k)
    reduce_partials(problem, reinterpret_cast<float*>(context.workspace + split_b.bytes()), completed_.splits, context);
}

Call plan_custom(const CompiledKernel& kernel, const GemmProblem& problem, Device device) {
  if (problem.batch == 0 || problem.m == 0 || problem.n == 0) return empty_call(device);
  const DeviceFacts& facts = *Target::of(device).facts;
  std::string_view reason = features_of(problem).why_not_within(kFeatures);
  if (reason.empty()) reason = why_unsupported(problem, facts);
  require(reason.empty(), "the kernel cannot run this problem: ", reason);
  const ProblemKey key = key_of(problem, facts);
  // The kernel that finishes a split through the workspace has the stock epilogue, so such configurations are left out.
  std::vector<KernelConfig> configs = candidates(key);
  std::erase_if(configs, [&](const KernelConfig& config) {
    return kTiles[config.tile] != kernel.tile || Launch(kernel, key, config).workspace_bytes() > 0;
  });
  require(!configs.empty(), "the kernel cannot run this problem: its tile is not one of kTiles for these operands");
  const Launch planned(kernel, key, cheapest_of(configs, key));
  return fixed_call(device, 0,
                    [=](const Backend& /*backend*/, const LaunchContext& context) { planned.run(problem, context); });
}

}  // namespace tilewright::cuda::sm90
