#include "cuda/gemm/indexed/host/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "core/alignment.hpp"
#include "cuda/gemm/indexed/host/fitted_constants.hpp"
#include "cuda/gemm/indexed/host/fitted_correction.hpp"
#include "cuda/gemm/indexed/tile.hpp"
#include "kernels/gemm/host/search.hpp"

namespace tilewright::cuda::indexed {

namespace {

double outputs(const Key& key) { return real(key.batches) * key.params.m * key.params.n; }

double dram_time(const Key& key) {
  const double bytes =
      (real(key.input_elements) * size_of(key.params.x.dtype)) + (outputs(key) * size_of(key.params.out.dtype));
  return 1e9 * bytes / bandwidth_or_guess(key.memory_bandwidth, key.processors);
}

/// This share of the tiles' extent lies within the matrix.
double filled(int64_t extent, int tile) { return real(extent) / real(round_up(extent, tile)); }

/// A warp's load touches about this many cache lines beyond the first. The operand's tile has this many rows.
double further_lines(const Operand& operand, int rows, int64_t dense_cols, int64_t dense_rows) {
  const int64_t run = operand.lanes_along_cols ? greater<int64_t>(dense_cols, 4) : lesser<int64_t>(rows, dense_rows);
  return (32 / real(lesser<int64_t>(run, 32))) - 1;
}

/// The other routes' steps along k, for one tile.
double other_steps(const Key& key, const CostConstants& c) {
  const Params& params = key.params;
  const double k = params.k * (params.phase_bits > 0 ? 4.0 / 9 : 1);
  if (key.others.kernel == OtherRoutes::Kernel::few_channels) return c.thin_step * k * size_of(params.x.dtype) / 128;
  return k / real(greater<int64_t>(key.channels, 1)) * real(ceil_div(key.channels * size_of(params.x.dtype), 128));
}

double other_step_time(const Key& key, const CostConstants& c) {
  const double time = c.other_step_ns * (key.params.k > key.channels ? c.im2col_step : 1);
  if (key.others.kernel == OtherRoutes::Kernel::gemv) return time * c.gemv_step;
  return time * (key.others.splits_f32 ? c.f32_step : 1);
}

double own_time(const Config& config, const Key& key, const CostConstants& c) {
  const Tile& tile = kTiles[config.tile];
  const Params& params = key.params;
  const int further_parts = params.parts - 1, products = params.parts * (params.parts + 1) / 2;
  const double warps = tile.threads() / 32.0;
  const double k_tiles = real(ceil_div(ceil_div(params.k, tile.k), config.splits));
  const double x_loads = tile.m * tile.k / 32.0, w_loads = tile.n * tile.k / 32.0;
  const double stores =
      tile.m * tile.n / 32.0 * (params.out.lanes_along_cols ? filled(params.m, tile.m) : filled(params.n, tile.n));
  const bool is_image = params.rank > 0;
  const Axis& line = params.axes[0];
  const int64_t dense_pixels = line.x_stride > 4 ? 2 : 2 * line.outputs.value;
  const double lines =
      (x_loads * further_lines(params.x, tile.m, is_image ? key.channels : 32, is_image ? dense_pixels : 32)) +
      (w_loads * further_lines(params.w, tile.n, 32, 32));
  const double k_tile = ((x_loads + w_loads) * (c.load_ns + (further_parts * c.split_ns))) + (lines * c.line_ns) +
                        (c.mma_ns * tile.m * tile.n * tile.k / 2048 * products);
  const double block = (k_tiles * k_tile) + (stores * c.store_ns) + (warps * (c.warp_ns + (params.rank * c.axis_ns)));
  const double least_k_tile = c.k_tile_ns + (params.rank * c.k_tile_axis_ns) +
                              ((x_loads + w_loads) / warps * (c.thread_load_ns + (further_parts * c.thread_split_ns)));
  const double least_block = (k_tiles * least_k_tile) + (stores / warps * c.thread_store_ns);

  const double blocks = real(ceil_div(count_blocks(config, key), key.processors));
  const double waves = std::ceil(blocks / tile.resident_blocks(params.parts));
  const double partial_kib = outputs(key) * config.splits * 4 / kKib;
  return c.launch_ns + std::hypot(blocks * block, waves * least_block, dram_time(key) / c.dram_efficiency) +
         (config.splits > 1 ? c.reduce_ns + (c.partial_kib_ns * partial_kib) : 0);
}

double other_time(const Key& key, const CostConstants& c) {
  const Params& params = key.params;
  const OtherRoutes& others = key.others;
  if (const bool is_untuned = others.kernel == OtherRoutes::Kernel::untuned;
      is_untuned || others.kernel == OtherRoutes::Kernel::depthwise) {
    const double fma = is_untuned ? c.untuned_fma_ns : c.depthwise_fma_ns;
    return c.depthwise_launch_ns + (c.depthwise_tap_ns * std::sqrt(params.k)) +
           std::hypot(fma * outputs(key) * params.k / key.processors, dram_time(key) / c.dram_efficiency);
  }
  const auto tiles_along = [&](int extent) {
    return extent >= 128 ? extent / 128.0 : c.narrow_tile + ((1 - c.narrow_tile) * extent / 128);
  };
  const double tiles = real(key.batches) * tiles_along(params.m) * tiles_along(params.n) / key.processors;
  const double steps = other_steps(key, c);
  const double depth = others.kernel == OtherRoutes::Kernel::few_channels
                           ? c.thin_launch_ns + (c.thin_k_ns * steps / c.thin_step)
                           : c.other_steps_ns * std::sqrt(steps * other_step_time(key, c) / c.other_step_ns);
  const double launch = c.other_launch_ns + depth + (others.splits_f32 ? c.split_operand_ns : 0);
  const double output_kib = outputs(key) * size_of(params.out.dtype) / kKib;
  const double memory =
      (dram_time(key) / c.other_dram_efficiency) + (others.has_aligned_output ? 0 : c.unaligned_kib_ns * output_kib);
  const double copying = (real(others.copies) * c.copy_ns) + (c.copy_kib_ns * others.copied_bytes / kKib);
  return (real(others.launches) * launch) +
         std::hypot(tiles * (c.other_tile_ns + (steps * other_step_time(key, c))), memory) + copying;
}

}  // namespace

Analysis<kCostFeatures> analyse(const std::optional<Config>& config, const Key& key, const CostConstants& constants) {
  using Kernel = OtherRoutes::Kernel;
  const Params& params = key.params;
  const OtherRoutes& others = key.others;
  const double time = config ? own_time(*config, key, constants) : other_time(key, constants);
  const Tile& tile = kTiles[config.value_or(Config{}).tile];
  const auto own = [&](float feature) { return config ? feature : 0; };
  const auto other = [&](float feature) { return config ? 0 : feature; };
  const int64_t channel_bytes = greater<int64_t>(key.channels, 1) * size_of(params.x.dtype);
  // clang-format off
  return {time, std::array{
      rough_log2(time), share(dram_time(key), time), share(outputs(key) / kKib, time),
      // The problem
      rough_log2(params.m), rough_log2(params.n), rough_log2(params.k + 1), rough_log2(key.batches),
      rough_log2(channel_bytes), flag(params.parts > 1), flag(params.parts > 2), flag(params.rank > 0),
      flag(params.rank > 2), flag(params.phase_bits > 0), flag(params.rank > 0 && params.axes[0].stride > 1),
      flag(!params.x.lanes_along_cols), flag(!params.w.lanes_along_cols), flag(!params.out.lanes_along_cols),
      flag(!others.has_aligned_output),
      // This kernel
      own(1), own(rough_log2(tile.m)), own(rough_log2(tile.n)), own(rough_log2(tile.k)),
      own(flag(config && config->splits > 1)), config ? rough_log2(count_blocks(*config, key)) : 0,
      own(share(params.m, round_up(params.m, tile.m))), own(share(params.n, round_up(params.n, tile.n))),
      own(share(params.k + 1, round_up(params.k, tile.k) + 1)),
      // The other routes
      other(flag(others.kernel == Kernel::gemv)), other(flag(others.kernel == Kernel::few_channels)),
      other(flag(others.kernel == Kernel::depthwise)), other(flag(others.kernel == Kernel::untuned)),
      other(rough_log2(others.launches)), other(rough_log2(others.copies + 1)),
      other(share(others.copied_bytes / kKib, time)), other(share(channel_bytes, round_up(channel_bytes, 128))),
      other(flag(channel_bytes % kChunkBytes != 0))}};
  // clang-format on
}

double estimate(const std::optional<Config>& config, const Key& key) {
  return kFittedCorrection.apply(analyse(config, key, kFittedConstants));
}

Config best_config(const Key& key) {
  return cheapest(candidates(key), [&](const Config& config) { return estimate(config, key); });
}

/// The estimates depend on m, so a batch-invariant call cannot use them. Every eager call asks this, and most are far
/// too large for a correction to matter.
bool beats_other_routes(const Key& key) {
  if (key.batch_invariant) return false;
  // For so few 1 x 1 filters on channels-first images, `pointwise` is this kernel at best.
  if (const Params& params = key.params; params.rank > 0 && key.batches == 1 && params.n <= 4 &&
                                         params.k == key.channels && params.k >= 32 && !params.x.lanes_along_cols) {
    return true;
  }
  const double other = estimate(std::nullopt, key);
  return std::ranges::any_of(candidates(key), [&](const Config& config) {
    return kFittedCorrection.least(own_time(config, key, kFittedConstants)) < other && estimate(config, key) < other;
  });
}

}  // namespace tilewright::cuda::indexed
