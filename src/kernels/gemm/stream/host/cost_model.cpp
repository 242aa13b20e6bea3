#include "kernels/gemm/stream/host/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "kernels/gemm/host/search.hpp"
#include "kernels/gemm/stream/host/fitted_constants.hpp"

namespace tilewright::gpu {
namespace {

/// Registers leave a processor room for this many waves, with eight tokens and with sixteen.
constexpr int kResidentWavesOf8 = 20, kResidentWavesOf16 = 16;

/// The mean number of tiles that a weight's rows fill.
double token_tiles(const StreamKey& key, int tokens) {
  if (key.experts == 0) return real(ceil_div(key.m, tokens));
  return mean_over_group_sizes(key.m, [&](int64_t rows) { return real(ceil_div(rows, tokens)); });
}

/// A processor takes this for one step of one wave.
double step_time(const StreamConfig& config, const StreamKind& kind, double tokens, const StreamConstants& c) {
  double fragment = c.fragment_ns + (config.prefetch * c.prefetch_ns);
  if (kind.packed) fragment += c.dequant_ns;
  if (kind.packed && info_of(kind.format).scaling == Scaling::group_bytes) fragment += c.fp4_ns;
  if (kind.short_groups) fragment += c.short_groups_ns;
  return (kind.fragments() * fragment) + (c.tokens_ns * kind.tokens / 8) + (c.token_ns * tokens);
}

StreamConfig search(const StreamKey& key) {
  return cheapest(candidates(key), [&](const StreamConfig& config) { return estimate(config, key); });
}

}  // namespace

double estimate(const StreamConfig& config, const StreamKey& key) { return estimate(config, key, kStreamConstants); }

double estimate(const StreamConfig& config, const StreamKey& key, const StreamConstants& c) {
  const StreamKind& kind = config.kind(key);
  const double tiles = token_tiles(key, kind.tokens);
  const double col_tiles = real(ceil_div(key.n, config.block_rows(key)));
  const double blocks = real(key.weights) / key.slots * tiles * col_tiles;
  const double own_blocks = std::ceil(blocks / key.processors);
  const int resident = greater((kind.tokens == 8 ? kResidentWavesOf8 : kResidentWavesOf16) / config.waves(key), 1);

  const double turns = real(ceil_div(ceil_div(key.k, stream::kTurnTiles * fragments::kBlock), config.k_waves));
  const double block = c.block_ns + (c.k_wave_ns * config.k_waves) + (key.experts > 0 ? c.search_ns : 0) +
                       (turns * c.turn_ns * (config.prefetch != 0 ? c.prefetched_turn : 1));
  const double surplus =
      key.experts > 0 ? std::max(key.experts - (real(key.weights) / 2), 0.0) * col_tiles / key.processors : 0;
  const double latency = (std::ceil(own_blocks / resident) * block) + (surplus / resident * c.search_ns);
  const double issue = own_blocks * config.row_waves * key.slots * real(ceil_div(key.k, stream::kStep)) *
                       step_time(config, kind, real(key.m) / tiles, c);

  const double element_bytes =
      kind.packed ? fragments::block_bytes(info_of(kind.format)) / 4096.0
                  : 2 * (1 + (c.short_runs / config.k_waves)) * (config.prefetch != 0 ? c.prefetched_rows : 1);
  const double bandwidth = bandwidth_or_guess(key.memory_bandwidth, key.processors) / 1e9;
  const double memory = real(key.weights) * real(key.n * key.k) * element_bytes *
                        (1 + (c.further_tiles * (tiles - 1))) / (c.stream_efficiency * bandwidth);
  const double exposed =
      c.exposed_wait * std::min(latency, std::max(issue, memory)) / std::min<double>(resident, own_blocks);
  const double busiest = soft_maximum({latency, issue, memory}) + exposed;
  return c.launch_ns + busiest + (c.tail * std::min(block, busiest));
}

StreamConfig best_config(const StreamKey& key) { return memoized<search>(key); }

}  // namespace tilewright::gpu
