#include "kernels/gemm/stream/host/route.hpp"

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {
namespace {

struct StreamPlan {
  StreamKey key;
  StreamConfig config;
};

int64_t row_tiles(const GemmProblem& problem, const StreamKey& key, int tokens) {
  if (problem.has_pair_rows()) return problem.m / key.slots;
  return problem.is_grouped() ? group_tile_count(problem.groups, problem.m, tokens) : ceil_div(problem.m, tokens);
}

}  // namespace

/// Each weight is used so few times that a copy of it costs more than `direct` loses by reading it in place.
bool StreamRoute::is_preferred(const GemmProblem& problem, const DeviceFacts& device) const {
  return suits_stream(problem, device) && (problem.is_packed || problem.staged_bytes < 2 * problem.n * problem.k);
}

Plan StreamRoute::plan(const GemmProblem& problem, const DeviceFacts& device, std::string_view variant) const {
  const StreamKey key(problem, device);
  return {0, StreamPlan{key, variant.empty() ? best_config(key) : find_config(variant, key)}};
}

std::vector<std::string> StreamRoute::variants(const GemmProblem& problem, const DeviceFacts& device) const {
  const StreamKey key(problem, device);
  std::vector<std::string> names;
  for (const StreamConfig& config : candidates(key)) names.push_back(name_of(config, key));
  return names;
}

std::string StreamRoute::variant_of(const Plan& plan) const {
  const auto& [key, config] = plan.settings<StreamPlan>();
  return name_of(config, key);
}

void StreamRoute::launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const {
  const auto& [key, config] = plan.settings<StreamPlan>();
  const StreamKind& kind = config.kind(key);
  const stream::Params params{
      .a = problem.a,
      .w = problem.w,
      .packed = problem.packed,
      .epilogue = problem.epilogue,
      .groups = problem.groups,
      .pairs = problem.pairs,
      .row_tiles = FastDivmod::of(row_tiles(problem, key, kind.tokens)),
      .col_tiles = FastDivmod::of(ceil_div(problem.n, config.block_rows(key))),
      .m = static_cast<int32_t>(problem.m),
      .n = static_cast<int32_t>(problem.n),
      .k = static_cast<int32_t>(problem.k),
      .waves = config.waves(key),
      .row_waves = config.row_waves,
      .k_waves = config.k_waves,
      .prefetches = config.prefetch != 0,
      .gated = problem.gated(),
      .knows_rows_early = problem.has_pair_rows() ? problem.pairs.known_early : !problem.is_grouped()};
  const uint32_t blocks = params.row_tiles.value * params.col_tiles.value * static_cast<uint32_t>(problem.batch);
  const int sums = params.waves * kind.tokens * stream::sums_pitch(kind.fragments());
  launch_(config.instance, params, blocks, sums * size_of(DType::f32), context);
}

}  // namespace tilewright::gpu
