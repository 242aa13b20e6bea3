#include "kernels/gemm/stream/host/route.hpp"

#include <algorithm>
#include <bit>
#include <stdexcept>

#include "core/alignment.hpp"
#include "kernels/gemm/host/settings.hpp"

namespace tilewright::gpu {
namespace {

constexpr std::array kSettings = std::to_array<Setting<StreamConfig>>({
    {"waves", "waves", &StreamConfig::waves, 1, 16},
    {"k_waves", "k_waves", &StreamConfig::k_waves, 1, 16},
    {"ahead", "ahead", &StreamConfig::ahead, 0, 16},
    {"prefetch", "prefetch", &StreamConfig::prefetch, 0, 1024},
});

bool serves(const StreamKind& kind, const GemmProblem& problem) {
  const PackedRef& packed = problem.packed;
  return kind.input == problem.a.dtype && kind.packed == problem.is_packed &&
         (!kind.packed || kind.format == packed.format) &&
         kind.short_groups == (packed.layout == WeightLayout::fragments && packed.group_words != nullptr &&
                               packed.group_span == stream::kStep);
}

int64_t row_tiles(const GemmProblem& problem, int tokens) {
  if (problem.has_pair_rows()) return problem.m;
  return problem.is_grouped() ? group_tile_count(problem.groups, problem.m, tokens) : ceil_div(problem.m, tokens);
}

int64_t col_tiles(const GemmProblem& problem, const StreamKind& kind, const StreamConfig& config) {
  return ceil_div(problem.n, config.waves / config.k_waves * kind.fragments * stream::kFragmentRows);
}

}  // namespace

std::string_view StreamRoute::why_unsupported(const GemmProblem& problem, const DeviceFacts& /*device*/) const {
  if (candidates(problem).empty()) return "no kernel";
  return {};
}

bool StreamRoute::is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const {
  return problem.m <= 32 && !problem.batch_invariant;
}

std::vector<StreamConfig> StreamRoute::candidates(const GemmProblem& problem) const {
  std::vector<StreamConfig> configs;
  for (int instance = 0; instance < std::ssize(kernels_.kinds); ++instance) {
    if (!serves(kernels_.kinds[instance], problem)) continue;
    for (int waves = 4; waves <= 16; waves *= 2)
      for (int k_waves = 1; k_waves <= waves; k_waves *= 2) configs.push_back({instance, waves, k_waves});
  }
  return configs;
}

std::string StreamRoute::name_of(const StreamConfig& config) const {
  const StreamKind& kind = kernels_.kinds[config.instance];
  return std::to_string(kind.tokens) + "x" + std::to_string(kind.fragments * stream::kFragmentRows) + "s" +
         std::to_string(kind.k_tiles) + (kind.overlaps ? "o" : "") + print_settings<StreamConfig>(config, kSettings);
}

Plan StreamRoute::plan(const GemmProblem& problem, const DeviceFacts& /*device*/, std::string_view variant) const {
  if (variant.empty()) return {0, candidates(problem).front()};
  const size_t comma = std::min(variant.find(','), variant.size());
  for (const StreamConfig& candidate : candidates(problem)) {
    StreamConfig config{.instance = candidate.instance};
    if (name_of(config) != variant.substr(0, comma)) continue;
    parse_settings<StreamConfig>(config, variant.substr(comma), kSettings);
    return {0, config};
  }
  throw std::invalid_argument("it has no such tile for this call");
}

std::vector<std::string> StreamRoute::variants(const GemmProblem& problem, const DeviceFacts& /*device*/) const {
  std::vector<std::string> names;
  for (const StreamConfig& config : candidates(problem)) names.push_back(name_of(config));
  return names;
}

std::string StreamRoute::variant_of(const Plan& plan) const { return name_of(plan.settings<StreamConfig>()); }

void StreamRoute::launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const {
  const auto& config = plan.settings<StreamConfig>();
  const StreamKind& kind = kernels_.kinds[config.instance];
  const stream::Params params{
      .a = problem.a,
      .w = problem.w,
      .packed = problem.packed,
      .epilogue = problem.epilogue,
      .groups = problem.groups,
      .pairs = problem.pairs,
      .row_tiles = FastDivmod::of(row_tiles(problem, kind.tokens)),
      .col_tiles = FastDivmod::of(col_tiles(problem, kind, config)),
      .m = static_cast<int32_t>(problem.m),
      .n = static_cast<int32_t>(problem.n),
      .k = static_cast<int32_t>(problem.k),
      .waves = config.waves,
      .k_waves = config.k_waves,
      .ahead = config.ahead,
      .prefetch_turns = config.prefetch,
      .gated = problem.gated(),
      .knows_rows_early = problem.has_pair_rows() ? problem.pairs.known_early : !problem.is_grouped()};
  kernels_.launch(config.instance, params,
                  params.row_tiles.value * params.col_tiles.value * static_cast<uint32_t>(problem.batch),
                  4 * config.waves * kind.tokens * stream::sums_pitch(kind.fragments), context);
}

}  // namespace tilewright::gpu
