#include "cuda/gemm/sm90/host/search.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <mutex>
#include <tuple>
#include <utility>

#include "cuda/gemm/sm90/host/cost_model.hpp"
#include "kernels/gemm/host/search.hpp"

namespace tilewright::cuda::sm90 {
namespace {

/// A multiprocessor needs about twice memory's latency times its share of the bandwidth in flight.
constexpr int kBytesInFlight = 52 << 10;

/// With more than this of streamed dense weights in flight, a CTA reads up to a tenth slower.
constexpr int kMostStreamedBytes = 72 << 10;
constexpr int kLeastStreamingStages = 5;

/// While the previous kernel ends, each CTA brings this much of the weights to L2 if it alone reads them, and otherwise
/// this many k-tiles of both operands.
constexpr int kPrefetchBytes = 64 << 10;
constexpr int kPrefetchKTiles = 4;

/// With a later trigger, the next kernel's CTAs are placed unevenly as these exit. With an earlier one, their
/// prefetches end before this kernel does, and memory then idles. The second is for the long k-tiles of narrow packed
/// tiles.
constexpr int kPdlDistance = 8, kLongPdlDistance = 2;

/// A raster group of this many rows, and the tiles in flight across it, fit L2 together.
constexpr int kRasterRows = 2048;

/// At m, only so many tiles of each searched size around it are tried, and none that is this much slower than the best.
constexpr size_t kShortlistedTiles = 7;
constexpr double kShortlistedSlowdown = 1.7;

/// The best of them are tried with every cluster and split, as long as that takes no more estimates than this. The next
/// few then try the winner's.
constexpr size_t kRefinedTiles = 5, kRefiningEstimates = 22, kRetriedTiles = 3;

/// Experts with more rows than this gain under 1% from widths that 16 does not divide, which double their search.
constexpr int kWideExperts = 2048;

/// Loading A and finishing a tile cost about as much as this many more rows of B.
constexpr int kOverheadColumns = 32;

/// Multicast is worth about this much more work for the busiest multiprocessor.
constexpr double kMulticastGain = 1.15;

/// A small kernel takes this long, however little it does.
constexpr double kLaunchNs = 2000;

void add_if_valid(std::vector<KernelConfig>& configs, const KernelConfig& config, const ProblemKey& key) {
  if (why_invalid(config, key).empty()) configs.push_back(config);
}

/// Splitting k is of use only while it fills multiprocessors that would be idle. Both kinds of split together,
/// and three parts with multicast, are almost never the fastest, and a new m has no time to try them.
void add_splits(std::vector<KernelConfig>& configs, KernelConfig config, const ProblemKey& key) {
  const DerivedSizes sizes(key, config);
  const int64_t ctas = sizes.cluster_tiles * config.cluster_size();
  for (const int parts : {2, 3, 4, 6, 8}) {
    config.cluster_k = parts;
    const int size = config.cluster_size();
    if (size > kMaxClusterSize) break;
    if (parts == 3 && size > parts) continue;
    const int waves = size == 2 ? 2 : 1;
    if (ctas * parts <= resident_ctas(key, size, sizes.tile.ctas_per_sm) * waves) add_if_valid(configs, config, key);
  }
  config.cluster_k = 1;
  config.splits = static_cast<int>(std::min(key.processors / ctas, sizes.k_tiles));
  if (config.splits > 1) add_if_valid(configs, config, key);
}

void add_clusters(std::vector<KernelConfig>& configs, KernelConfig config, const DerivedSizes& alone,
                  const ProblemKey& key) {
  // Grouped ping-pong tiles seldom gain from a cluster, and with a long k they lose up to a quarter.
  if (alone.tile.grouped() && alone.tile.pingpong()) return add_if_valid(configs, config, key);
  for (const auto& [m, n] : {std::pair{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {4, 2}}) {
    if (m > alone.cluster_tiles_m || n > alone.cluster_tiles_n || (m == 4 && (alone.tile_n < 64 || key.packed)))
      continue;
    config.cluster_m = m;
    config.cluster_n = n;
    add_if_valid(configs, config, key);
    if (m < 4) add_splits(configs, config, key);
  }
}

/// Room for one CTA more than is needed lets the next kernel start early, if enough bytes stay in flight. Behind the
/// kernel that adds partial sums, though, early CTAs would pair up on the multiprocessors that it leaves free.
int ctas_per_sm_for(const KernelConfig& config, const ProblemKey& key, const DerivedSizes& sizes) {
  const int64_t needed = ceil_div(sizes.cluster_tiles * config.cluster_size(), key.processors);
  const auto leaves_enough = [&](int ctas_per_sm) {
    const int stages = sizes.most_stages(key, ctas_per_sm);
    const int64_t in_flight = std::min<int64_t>(needed, ctas_per_sm) * stages * sizes.a_bytes;
    return stages >= std::max(sizes.fewest_stages(config), 3) && (ctas_per_sm <= needed || in_flight >= kBytesInFlight);
  };
  int ctas_per_sm =
      static_cast<int>(std::min<int64_t>(needed + (sizes.uses_workspace_split_k ? 0 : 1), sizes.tile.ctas_per_sm));
  while (ctas_per_sm > 1 && !leaves_enough(ctas_per_sm)) --ctas_per_sm;
  return ctas_per_sm;
}

/// Estimates one configuration after another. Those that are far behind the best so far cost it less time.
class Estimator {
 public:
  explicit Estimator(const ProblemKey& key) : key_(key) {}

  double operator()(const KernelConfig& config) {
    const double time = estimate(completed(config, key_), key_, least_);
    least_ = std::min(least_, time);
    return time;
  }

 private:
  const ProblemKey& key_;
  double least_ = HUGE_VAL;
};

/// Gives each one's estimate and index, the least first.
std::vector<std::pair<double, size_t>> ranked(const std::vector<KernelConfig>& configs, const ProblemKey& key) {
  std::vector<std::pair<double, size_t>> entries;
  entries.reserve(configs.size());
  Estimator estimator(key);
  for (const KernelConfig& config : configs) entries.emplace_back(estimator(config), entries.size());
  std::ranges::sort(entries);
  return entries;
}

/// The best configuration of each good tile, the best of all first.
std::vector<KernelConfig> shortlist(const ProblemKey& key) {
  const std::vector<KernelConfig> configs = candidates(key);
  const auto entries = ranked(configs, key);
  std::vector<KernelConfig> kept;
  for (const auto& [time, index] : entries) {
    if (kept.size() == kShortlistedTiles || time > kShortlistedSlowdown * entries.front().first) break;
    if (std::ranges::count(kept, configs[index].tile, &KernelConfig::tile) == 0) kept.push_back(configs[index]);
  }
  return kept;
}

/// All threads share these, since each takes a whole search.
std::vector<KernelConfig> shortlist_at(ProblemKey key, int64_t m) {
  static std::mutex mutex;
  static Memo<shortlist, ProblemKey> memo;
  key.m = m;
  const std::scoped_lock lock(mutex);
  return memo(key);
}

/// Gives the tile the width that leaves the least work to the busiest multiprocessor, and returns that work too.
std::pair<KernelConfig, int64_t> with_evenest_width(KernelConfig config, const ProblemKey& key) {
  const DerivedSizes sizes(key, config);
  const Tile& tile = sizes.tile;
  const int64_t down = sizes.cluster_tiles / sizes.cluster_tiles_n;
  const int step = tile.packed() ? kPackedNStep : greater(n_step(key.type), 8);
  const bool has_one_width = !tile.packed() && (n_step(key.type) == 0 || key.x_transposed || key.w_transposed);
  int64_t least = std::numeric_limits<int64_t>::max();
  for (int tile_n = has_one_width ? tile.n : round_up(tile.min_n(), step); tile_n <= tile.n; tile_n += step) {
    const int64_t rounds =
        ceil_div(down * ceil_div(sizes.n, tile_n * config.cluster_n), key.clusters.at(config.cluster_size()));
    if (rounds * (tile_n + kOverheadColumns) >= least) continue;
    least = rounds * (tile_n + kOverheadColumns);
    config.tile_n = tile_n;
  }
  if (!why_invalid(config, key).empty()) config.tile_n = tile.n;
  return {config, least};
}

/// Large clusters leave multiprocessors unused. So one that suits another m may cost a further round at this one.
KernelConfig adapted(KernelConfig config, const ProblemKey& key) {
  const auto [clustered, clustered_work] = with_evenest_width(config, key);
  if (config.cluster_m * config.cluster_n == 1) return clustered;
  config.cluster_m = config.cluster_n = 1;
  const auto [alone, alone_work] = with_evenest_width(config, key);
  return real(alone_work) * kMulticastGain < real(clustered_work) ? alone : clustered;
}

/// The nearest sizes below and above m that are searched whole. They are the powers of two and, from 64 on, the sizes
/// halfway between, where tiles of 192 rows are at their best.
std::pair<int64_t, int64_t> searched_sizes_around(int64_t m) {
  const auto power = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(m)));
  const int64_t step = power < 64 ? power : power / 2;
  return {m / step * step, round_up(m, step)};
}

/// A server meets a new m on most steps. So only a few sizes are searched whole, and any other m starts from what is
/// good at the two around it. Groups have few candidates, and convolutions few shapes.
KernelConfig search(const ProblemKey& key) {
  if (key.conv || key.grouped()) return cheapest_of(candidates(key), key);
  const auto [below, above] = searched_sizes_around(key.m);
  std::vector<KernelConfig> good = shortlist_at(key, below);
  if (below == above) return good.front();
  const auto shape = [](const KernelConfig& of) {
    return std::tuple(of.tile, of.cluster_m, of.cluster_n, of.cluster_k, of.splits);
  };
  for (const KernelConfig& config : shortlist_at(key, above)) {
    if (std::ranges::count(good, shape(config), shape) == 0) good.push_back(config);
  }
  std::vector<KernelConfig> configs;
  configs.reserve(good.size());
  for (const KernelConfig& config : good) add_if_valid(configs, adapted(config, key), key);
  const auto entries = ranked(configs, key);
  std::vector<KernelConfig> finalists{configs[entries.at(0).second]};
  std::vector<int> refined;
  auto entry = entries.begin();
  for (; entry != entries.end() && refined.size() < kRefinedTiles; ++entry) {
    const KernelConfig alone{.tile = configs[entry->second].tile, .tile_n = configs[entry->second].tile_n};
    if (std::ranges::count(refined, alone.tile) > 0) continue;
    const size_t before = finalists.size();
    add_clusters(finalists, alone, DerivedSizes(key, alone), key);
    if (!refined.empty() && finalists.size() > kRefiningEstimates) {
      finalists.resize(before);
      break;
    }
    refined.push_back(alone.tile);
  }
  // The other tiles were ranked with clusters that suit another m.
  const KernelConfig winner = cheapest_of(finalists, key);
  finalists = {winner};
  for (; entry != entries.end() && finalists.size() <= kRetriedTiles; ++entry) {
    KernelConfig config = winner;
    config.tile = configs[entry->second].tile;
    config.tile_n = configs[entry->second].tile_n;
    add_if_valid(finalists, config, key);
  }
  return cheapest_of(finalists, key);
}

}  // namespace

std::vector<KernelConfig> candidates(const ProblemKey& key) {
  std::vector<KernelConfig> configs;
  for (int tile = 0; tile < static_cast<int>(kTiles.size()); ++tile) {
    if (!suits_operands(kTiles[tile], key)) continue;
    // Of the widths that need equally many tiles, only the least is any use, unless another has a shorter loop.
    int64_t tiles = 0;
    for (int tile_n = kTiles[tile].min_n(); tile_n <= kTiles[tile].n; tile_n += 8) {
      const KernelConfig config{.tile = tile, .tile_n = tile_n};
      if (key.grouped() && key.n > kWideExperts && tile_n % 16 != 0 && !kTiles[tile].swap_ab()) continue;
      if (!why_invalid(config, key).empty()) continue;
      const DerivedSizes alone(key, config);
      if (std::exchange(tiles, alone.cluster_tiles_n) != alone.cluster_tiles_n ||
          key.skips_half_k_tiles(alone.tile, tile_n))
        add_clusters(configs, config, alone, key);
    }
  }
  return configs;
}

KernelConfig completed(KernelConfig config, const ProblemKey& key) {
  const DerivedSizes sizes(key, config);
  const Tile& tile = sizes.tile;
  const auto fill = [](int& setting, int64_t value) {
    if (setting == kOpen) setting = static_cast<int>(value);
  };
  const int ctas_per_sm = ctas_per_sm_for(config, key, sizes);
  fill(config.ctas, resident_ctas(key, config.cluster_size(), ctas_per_sm));
  if (key.grouped()) {
    // The scheduler waits for the previous kernel before it knows a tile, so there is nothing to prefetch.
    fill(config.raster_group, kRasterRows / sizes.tokens_per_tile());
    fill(config.streamed, key.m <= sizes.tokens_per_tile() / 2 ? 1 : 0);
    fill(config.prefetch, 0);
  }
  // Multiprocessors that read the same weights at the same time can have their requests merged, so with few tokens
  // those are made neighbours.
  const bool few_tokens = tile.swap_ab() && config.cluster_n == 1 && sizes.cluster_tiles_n <= 4;
  fill(config.raster_group, few_tokens ? 2 : std::max(kRasterRows / (tile.m * config.cluster_m), 1));
  const bool weights_read_once =
      (tile.swap_ab() ? sizes.cluster_tiles_n : sizes.cluster_tiles_m) == 1 && key.batch == 1;
  fill(config.streamed, weights_read_once ? 1 : 0);
  const int weight_bytes = tile.swap_ab() ? sizes.a_bytes : sizes.b_bytes;
  const bool streams = config.streamed == 1 && !key.packed && !key.grouped() && !key.conv;
  const int enough =
      std::max({ceil_div(kMostStreamedBytes, weight_bytes), kLeastStreamingStages, sizes.fewest_stages(config)});
  fill(config.stages, std::min(sizes.most_stages(key, ctas_per_sm), streams ? enough : kMaxStages));
  fill(config.prefetch,
       config.streamed == 1 ? std::min(config.stages, kPrefetchBytes / weight_bytes) : kPrefetchKTiles);
  // Fewer CTAs that may not pair up would crowd a few GPCs instead, whose bandwidth is then the limit.
  const int64_t ctas = sizes.cluster_tiles * config.cluster_size();
  const bool nearly_fills = 3 * ctas > 2 * key.processors && ctas <= key.processors;
  fill(config.idle_warps, streams && nearly_fills && ctas_per_sm > 1 && tile.may_add_idle_warps() ? 1 : 0);
  fill(config.pdl_distance, tile.k_atoms() == 1 ? kPdlDistance : kLongPdlDistance);
  return config;
}

KernelConfig cheapest_of(const std::vector<KernelConfig>& configs, const ProblemKey& key) {
  return cheapest(configs, Estimator(key));
}

KernelConfig best_config(const ProblemKey& key) { return memoized<search>(key); }

double least_time(const ProblemKey& key) { return Estimator(key)(best_config(key)); }

bool moments_beat_a_pass(const ProblemKey& key) {
  constexpr int kMergingLaunches = 4;
  ProblemKey plain = key;
  plain.writes_moments = false;
  return memoized<least_time>(key) + (kMergingLaunches * kLaunchNs) <
         memoized<least_time>(plain) +
             (1e9 * static_cast<double>(key.m * key.n * key.out_bytes) / key.memory_bandwidth);
}

bool lines_beat_a_copy(const ProblemKey& key) {
  ProblemKey dense = key;
  dense.m *= std::exchange(dense.batch, 1);
  dense.shares_weight = false;
  const double copied_bytes = static_cast<double>(dense.m * dense.n * key.out_bytes) * (key.adds_residual ? 4 : 2);
  return memoized<least_time>(key) <
         memoized<least_time>(dense) + kLaunchNs + (1e9 * copied_bytes / key.memory_bandwidth);
}

}  // namespace tilewright::cuda::sm90
