#include "cuda/gemm/sm90/host/kernel_config.hpp"

#include <algorithm>
#include <stdexcept>

#include "cuda/gemm/host/settings.hpp"
#include "cuda/gemm/scheduler/grouped.hpp"

namespace tilewright::cuda::sm90 {
namespace {

/// The driver keeps this much shared memory for each CTA.
constexpr int kReservedBytes = 1024;

constexpr std::array kSettings = std::to_array<Setting<KernelConfig>>({
    {"cluster_m", "p", &KernelConfig::cluster_m, 1, 4},
    {"cluster_n", "q", &KernelConfig::cluster_n, 1, 2},
    {"cluster_k", "k", &KernelConfig::cluster_k, 1, kMaxClusterSize},
    {"splits", "splits", &KernelConfig::splits, 1, 1024},
    {"stages", "stages", &KernelConfig::stages, 2, kMaxStages},
    {"raster_group", "band", &KernelConfig::raster_group, 1, 1024},
    {"ctas", "blocks", &KernelConfig::ctas, 1, 65536},
    {"prefetch", "prefetch", &KernelConfig::prefetch, 0, 1024},
    {"pdl_distance", "lead", &KernelConfig::pdl_distance, 0, 65536},
    {"streamed", "streams", &KernelConfig::streamed, 0, 1},
    {"idle_warps", "idle_warps", &KernelConfig::idle_warps, 0, 1},
});

std::string name_of(const Tile& tile, int tile_n) {
  std::string name = std::to_string(tile.m) + "x" + std::to_string(tile_n);
  if (tile.swap_ab()) name += tile.packed() ? "-packed" : "-swapped";
  if (tile.pingpong()) name += "-pingpong";
  if (tile.promotes()) name += tile.block_scaled() ? "-scaled" : "-promoted";
  if (tile.bf16x6()) name += "-bf16x6";
  if (tile.writes_moments()) name += "-moments";
  if (tile.grouped()) name += "-grouped";
  return name;
}

int tile_n_of(const KernelConfig& config) { return config.tile_n == kOpen ? kTiles[config.tile].n : config.tile_n; }

KernelConfig parse_tile(std::string_view name) {
  for (int index = 0; index < static_cast<int>(kTiles.size()); ++index) {
    const Tile& tile = kTiles[index];
    if (!name.starts_with(std::to_string(tile.m))) continue;
    for (int tile_n = tile.min_n(); tile_n <= tile.n; tile_n += 8) {
      if (name == name_of(tile, tile_n)) return {.tile = index, .tile_n = tile_n};
    }
  }
  throw std::invalid_argument("there is no such tile");
}

std::string_view why_invalid_tile(const KernelConfig& config, const ProblemKey& key) {
  const Tile& tile = kTiles[config.tile];
  if (!suits_operands(tile, key)) return "the tile is for other types";
  if (config.idle_warps == 1 && !tile.may_add_idle_warps()) return "the tile takes no idle warps";
  if (key.source_rows > 0 && !tile.gathers() && !tile.promotes()) return "the tile cannot gather rows";
  // Rounding x changes the result, so a batch-invariant call that permits it always does so.
  if (key.batch_invariant && key.may_round_input && !tile.promotes()) return "a batch-invariant call always rounds x";
  // One scale serves 32 or 64 neighbouring up rows there, which must lie in one block.
  if (tile.block_scaled() && !tile.swap_ab() && key.gated && !key.needs_workspace && config.splits == 1 &&
      key.n % tile.rows_per_block_scale() != 0) {
    return "this gated weight with block scales needs a swapped tile";
  }
  if (tile.bf16x6() && !tile.swap_ab() && key.gated && !key.needs_workspace && config.splits == 1)
    return "a gated fp32 weight needs a swapped tile";
  if ((tile.swap_ab() ? key.x_transposed : key.w_transposed) && tile.n % 64 != 0 && !tile.bf16x6()) {
    return "a transposed operand needs a width that 64 divides";
  }
  const int tile_n = tile_n_of(config);
  const int step =
      tile.packed() ? (key.group_span == 32 && !key.rounds_weights(tile) ? 0 : kPackedNStep) : n_step(key.type);
  if (tile_n != tile.n && (step == 0 || tile_n % step != 0 || key.x_transposed || key.w_transposed)) {
    return "these operands need the tile's whole width";
  }
  if (key.gated && !tile.swap_ab() && tile_n % (gating::kPair * config.cluster_m) != 0) {
    return "gated rows are loaded in 16s";
  }
  return {};
}

std::string_view why_invalid_cluster(const KernelConfig& config, const ProblemKey& key) {
  const Tile& tile = kTiles[config.tile];
  if (key.grouped()) {
    const bool gathers = key.source_rows > 0 && tile.gathers();
    const int along_weight = tile.swap_ab() ? config.cluster_m : config.cluster_n;
    if (config.cluster_size() * config.splits > (gathers ? 1 : lesser(along_weight, 2)))
      return "groups take no splits, and only clusters of two that share tokens which TMA loads";
  }
  if (config.cluster_m == 3) return "cluster_m is 1, 2 or 4";
  if (config.cluster_size() > kMaxClusterSize) return "a cluster holds at most 8 CTAs";
  if (tile.bf16x6() && tile.n < split::kGroupRows * config.cluster_m) return "CTAs share B in groups of eight rows";
  if (key.clusters.at(config.cluster_size()) == 0) return "the device has no room for such a cluster";
  if (tile.dropped_rows() > 0 && config.cluster_n > 1) return "CTAs cannot share so few rows";
  if (tile.packed() && tile.m / kMmaM % config.cluster_n != 0) return "CTAs share packed weights in whole blocks";
  if (key.packed && config.cluster_m == 4 && tile.promotes() && !tile.swap_ab())
    return "two CTAs share packed codes at most";
  return {};
}

std::string_view why_invalid_split(const KernelConfig& config, const ProblemKey& key, const DerivedSizes& sizes) {
  const int64_t parts = int64_t{config.cluster_k} * config.splits;
  if (parts == 1) return {};
  if (key.batch_invariant) return "a batch-invariant call does not split k";
  if (sizes.tile.pingpong()) return "ping-pong tiles do not split k";
  if (parts > sizes.k_tiles) return "there are more splits than k-tiles";
  // The workspace holds fp32, in which int8's sums would not stay exact.
  if (config.splits > 1 && (key.type == DType::i8 || !key.allows_workspace)) return "only clusters can split this k";
  if (sizes.cluster_tiles * config.cluster_size() >= int64_t{1} << 30) return "there are too many splits";
  return {};
}

}  // namespace

std::string name_of(const KernelConfig& config) {
  return name_of(kTiles[config.tile], tile_n_of(config)) + print_settings<KernelConfig>(config, kSettings);
}

KernelConfig parse_config(std::string_view name) {
  const size_t comma = std::min(name.find(','), name.size());
  KernelConfig config = parse_tile(name.substr(0, comma));
  parse_settings<KernelConfig>(config, name.substr(comma), kSettings);
  return config;
}

DerivedSizes::DerivedSizes(const ProblemKey& key, const KernelConfig& config)
    : tile(kTiles[config.tile]),
      tile_n(tile_n_of(config)),
      uses_workspace_split_k(key.needs_workspace || config.splits > 1),
      rounds_input(key.packed && tile.promotes()) {
  const int64_t weight_rows = key.gated && !uses_workspace_split_k ? gating::padded_rows(key.n) : key.n;
  m = tile.swap_ab() ? weight_rows : key.m;
  n = tile.swap_ab() ? key.m : weight_rows;
  cluster_tiles_m = ceil_div(m, tile.m * config.cluster_m);
  cluster_tiles_n = ceil_div(n, tile_n * config.cluster_n);
  cluster_tiles = cluster_tiles_m * cluster_tiles_n * key.batch * config.splits;
  tile_k = kSwizzleBytes / (tile.promotes() ? 1 : size_of(key.type)) * tile.k_atoms();
  k_tiles_per_tap = ceil_div(key.tap_k, tile_k);
  k_tiles = k_tiles_per_tap * key.taps;
  a_bytes = tile.packed() ? tile.m / kMmaM * tile_k / fragments::kBlock * fragments::block_bytes(info_of(key.format))
                          : tile.m * kSwizzleBytes;
  b_bytes = tile.b_bytes(tile_n);
  groups_per_k_tile = key.group_span > 0 ? ceil_div(tile_k, key.group_span) : 0;
  stage_bytes = round_up(b_bytes + a_bytes + (4 * tile.m * groups_per_k_tile) + tile.block_scales_bytes(), 1024);
}

split::Shape DerivedSizes::split_b(const ProblemKey& key) const {
  if (!tile.bf16x6()) return {};
  if (tile.swap_ab()) return {key.input_count(), key.m, key.taps, key.tap_k};
  return {key.weight_count(), key.n, key.taps, key.tap_k};
}

int DerivedSizes::most_stages(const ProblemKey& key, int ctas_per_sm) const {
  const int available = ((key.shared_bytes + kReservedBytes) / ctas_per_sm) - kReservedBytes;
  return std::min((available - tile.fixed_bytes()) / stage_bytes, kMaxStages);
}

/// A cluster that splits k passes its accumulators through the stages.
int DerivedSizes::fewest_stages(const KernelConfig& config) const {
  const int slots = ceil_div(tile.warpgroups_per_tile() * kWarpgroupWarps, config.cluster_k) * (config.cluster_k - 1);
  return std::max(ceil_div(slots * tile.warp_accumulator_bytes(tile_n), stage_bytes), 2);
}

int resident_ctas(const ProblemKey& key, int cluster_size, int ctas_per_sm) {
  return key.clusters.at(cluster_size) * cluster_size * ctas_per_sm;
}

bool suits_operands(const Tile& tile, const ProblemKey& key) {
  if (tile.grouped() != key.grouped() || tile.bf16x6() != key.bf16x6 || tile.writes_moments() != key.writes_moments)
    return false;
  if (tile.bf16x6()) return !(tile.swap_ab() && key.conv);
  if (tile.packed()) return key.packed;
  // Transposed weights are loaded 64 rows at a time, and only a lone product has too few tiles.
  if (tile.dropped_rows() > 0 && (key.w_transposed || key.conv || key.batch > 1)) return false;
  if (key.packed && !key.may_round_input) return false;
  return tile.promotes() == (key.promotes || key.packed) && tile.block_scaled() == key.block_scaled;
}

std::string_view why_invalid(const KernelConfig& config, const ProblemKey& key) {
  if (const std::string_view reason = why_invalid_tile(config, key); !reason.empty()) return reason;
  if (const std::string_view reason = why_invalid_cluster(config, key); !reason.empty()) return reason;
  const DerivedSizes sizes(key, config);
  const int most = sizes.most_stages(key, 1);
  const int stages = config.stages == kOpen ? most : config.stages;
  if (stages > most || stages < sizes.fewest_stages(config)) return "the stages do not fit";
  return why_invalid_split(config, key, sizes);
}

PersistentScheduler::Params scheduler_params(const KernelConfig& config, const ProblemKey& key,
                                             const DerivedSizes& sizes) {
  if (key.grouped()) {
    const int64_t weight_tiles = sizes.tile.swap_ab() ? sizes.cluster_tiles_m : sizes.cluster_tiles_n;
    const int64_t most = TokenTiles::most(key.grouped_rows, key.experts, sizes.tokens_per_tile()) * weight_tiles;
    return {.m = static_cast<int>(sizes.m),
            .n = static_cast<int>(sizes.n),
            .tile_n = sizes.tile_n,
            .clusters = static_cast<int>(std::min<int64_t>(most, greater(config.ctas / config.cluster_size(), 1))),
            .k_tiles_each = static_cast<int>(sizes.k_tiles),
            .weight_tiles = FastDivmod::of(weight_tiles)};
  }
  return PersistentScheduler::make_params({.m = sizes.m,
                                           .n = sizes.n,
                                           .batch = key.batch,
                                           .k_tiles = sizes.k_tiles,
                                           .tile_m = sizes.tile.m,
                                           .tile_n = sizes.tile_n,
                                           .cluster = config.cluster(),
                                           .splits = config.splits,
                                           .raster_group = config.raster_group,
                                           .most_ctas = config.ctas});
}

}  // namespace tilewright::cuda::sm90
