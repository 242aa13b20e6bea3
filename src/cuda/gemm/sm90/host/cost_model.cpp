#include "cuda/gemm/sm90/host/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/gemm/sm90/host/fitted_constants.hpp"
#include "kernels/gemm/host/search.hpp"

namespace tilewright::cuda::sm90 {
namespace {

constexpr double kKib = 1024;
constexpr double kH100Bandwidth = 3.35e12;

double real(int64_t value) { return static_cast<double>(value); }

class Model {
 public:
  Model(const KernelConfig& config, const ProblemKey& key, const CostConstants& constants)
      : config_(config),
        key_(key),
        c_(constants),
        sizes_(key, config),
        tile_(sizes_.tile),
        rows_(std::min<double>(tile_.m, real(round_up(sizes_.m, tile_.m / tile_.warpgroups_per_tile())))),
        ctas_(real(sizes_.cluster_tiles * config.cluster_size())),
        k_tiles_(real(ceil_div(sizes_.k_tiles, config.cluster_k * config.splits))),
        room_(count_room()),
        rounds_(count_rounds()),
        epilogue_(epilogue()) {}

  [[nodiscard]] double total() const {
    double time = (can_overlap() && config_.evict_first == 1 ? 0 : c_.cold_start_ns) +
                  (config_.cluster_size() > 1 ? c_.cluster_ns : 0);
    if (config_.cluster_size() > 2) time += c_.large_cluster_ns * std::min(ctas_ / key_.processors, 1.0);
    time += soft_maximum(
        {busiest_processor(), dram(), sm_dram(), ctas_ * k_tiles_ * requests() / 8 * c_.l2_kib_ns, power()});
    time += epilogue_;
    if (tile_.swap_ab() || sizes_.tile_n * key_.out_bytes % kSwizzleBytes != 0)
      time += (tile_.swap_ab() ? c_.narrow_store_ns : c_.straddling_store_ns) *
              (tile_.pingpong() ? c_.narrow_store_exposed : 1) * outputs() / kKib / key_.processors;
    if (tile_.grouped() && tile_.pingpong() && !key_.gated) {
      const double hidden = k_tiles_ / c_.grouped_store_k_tiles;
      time += c_.grouped_store_ns * outputs() / kKib / key_.processors / (1 + (hidden * hidden));
    }
    if (tile_.grouped() && config_.cluster_size() > 1)
      time *= tile_.pingpong() ? c_.grouped_pingpong_cluster : c_.grouped_cluster;
    if (config_.cluster_k > 1) {
      time += c_.cluster_reduce_kib_ns * tile_outputs() * 4 * (1 - (1.0 / config_.cluster_k));
      time += c_.cluster_wave_ns * (waves() - 1);
    }
    if (sizes_.uses_workspace_split_k)
      time += c_.workspace_reduce_ns + (c_.workspace_kib_ns * outputs() * config_.splits * 4 / kKib);
    if (sizes_.rounds_input)
      time += c_.round_input_ns + (c_.round_input_kib_ns * real(key_.batch * key_.m * key_.tap_k) / kKib);
    if (tile_.bf16x6())
      time += c_.split_operand_ns + (c_.split_operand_kib_ns * real(sizes_.split_b(key_).bytes()) / 6 / kKib);
    return time;
  }

 private:
  [[nodiscard]] double outputs() const { return real(key_.batch) * real(key_.m) * real(key_.n); }
  /// These are in units of 1,024.
  [[nodiscard]] double tile_outputs() const { return rows_ * sizes_.tile_n / kKib; }

  /// The busiest multiprocessor takes this many tiles.
  [[nodiscard]] double count_rounds() const {
    const double even = std::ceil(ctas_ / resident_ctas(key_, config_.cluster_size(), 1));
    if (config_.cluster_size() <= 2 || room_ == 1) return even;
    return std::max(even, ((waves() - 1) * room_) + 1);
  }

  [[nodiscard]] double waves() const { return std::ceil(ctas_ / resident_ctas(key_, config_.cluster_size(), room_)); }

  /// This many CTAs fit a multiprocessor.
  [[nodiscard]] int count_room() const {
    int room = tile_.ctas_per_sm;
    while (room > 1 && config_.stages > sizes_.most_stages(key_, room)) --room;
    return room;
  }

  [[nodiscard]] int ctas_per_sm() const { return static_cast<int>(std::min<double>(rounds_, room_)); }

  [[nodiscard]] bool can_overlap() const { return room_ > ctas_per_sm(); }

  /// A has this share of both operands' rows.
  [[nodiscard]] double a_share() const { return real(sizes_.m) / real(sizes_.m + sizes_.n); }

  [[nodiscard]] double multiplied_share() const {
    return key_.skips_half_k_tiles(tile_, sizes_.tile_n) ? 1 - (0.5 / real(sizes_.k_tiles_per_tap)) : 1;
  }

  // These are for one k-tile of one CTA.
  [[nodiscard]] double tensor_cycles() const {
    return rows_ * sizes_.tile_n * tile_.k_atoms() / 32 * (tile_.bf16x6() ? c_.bf16x6_mma : 1) * multiplied_share();
  }

  [[nodiscard]] double operand_kib() const {
    return ((rows_ / kMmaM * sizes_.b_bytes) + (sizes_.a_bytes * rows_ / tile_.m)) / kKib * multiplied_share();
  }
  [[nodiscard]] double shared_kib() const { return operand_kib() + (sizes_.stage_bytes / kKib); }

  [[nodiscard]] double tile_slowdown() const {
    if (tile_.grouped() && !tile_.pingpong() && !tile_.swap_ab())
      return 1 + ((c_.grouped_drift - 1) * k_tiles_ / (k_tiles_ + c_.drift_k_tiles));
    if (tile_.pingpong()) return c_.pingpong;
    return tile_.mma_tiles_m() == 2 && !tile_.packed() ? c_.two_mma_tiles : 1;
  }

  /// A transposed operand is loaded in whole boxes.
  [[nodiscard]] double loaded_share(int64_t extent, int tile_rows, bool transposed) const {
    return std::min(real(transposed ? round_up(extent, kMmaM) : extent) / tile_rows, 1.0) *
           (transposed && extent < kMmaM ? c_.short_lines : 1);
  }

  [[nodiscard]] double a_requests() const {
    const bool transposed = tile_.swap_ab() ? key_.w_transposed : key_.x_transposed;
    return loaded_share(sizes_.m, tile_.m, transposed) * sizes_.a_bytes / kSwizzleBytes;
  }
  [[nodiscard]] double b_requests() const {
    const bool transposed = (tile_.swap_ab() ? key_.x_transposed : key_.w_transposed) && !tile_.bf16x6();
    return loaded_share(sizes_.n, sizes_.tile_n, transposed) * sizes_.tile_n * tile_.b_bytes(1) / kSwizzleBytes;
  }

  [[nodiscard]] double requests() const {
    const double x_cost = key_.x_straddles ? c_.straddling_requests : 1;
    const double w_cost = key_.w_straddles ? c_.straddling_requests : 1;
    const double a_coldness = c_.cold_requests * (a_share() - 0.5);
    return (a_requests() / config_.cluster_n * (tile_.swap_ab() ? w_cost : x_cost) * (1 + a_coldness)) +
           (b_requests() / config_.cluster_m * (tile_.swap_ab() ? x_cost : w_cost) * (1 - a_coldness));
  }

  [[nodiscard]] double block_scale_slowdown() const {
    if (!tile_.promotes() || !key_.block_scaled) return 1;
    return 1 + (tile_.consumers() < 3 ? c_.block_scales_share * tile_.accumulator_registers() / 128 : 0) +
           (tile_.swap_ab() ? c_.swapped_scales_share * tile_.mma_tiles_m() : 0);
  }

  [[nodiscard]] double arithmetic() const {
    const bool one_chain = tile_.m == kMmaM && ctas_per_sm() == 1 && !tile_.bf16x6();
    const double multiply = tensor_cycles() * c_.mma_cycle_ns * (one_chain ? c_.one_warpgroup_mma : 1);
    if (tile_.bf16x6()) {
      const int consumers = tile_.warpgroups_per_tile();
      return std::max(multiply, ((multiply / consumers) + c_.split_k_tile_ns) / ctas_per_sm());
    }
    if (!tile_.packed()) return multiply * block_scale_slowdown();
    double decode = rows_ / kMmaM * tile_.k_atoms() * (c_.dequant_ns + (c_.dequant_column_ns * sizes_.tile_n));
    if (tile_.k_atoms() == 1) decode += c_.wide_dequant_ns;
    if (key_.block_scaled || (key_.group_span > 0 && !key_.rounds_weights(tile_))) {
      const int span = key_.group_span > 0 ? key_.group_span : kScaleBlock;
      decode += c_.unit_change_ns * tile_outputs() * sizes_.tile_k / span;
    }
    if (tile_.warpgroups_per_tile() * ctas_per_sm() == 1) decode *= c_.one_warpgroup_dequant;
    return std::max(multiply, decode);
  }

  [[nodiscard]] double epilogue() const {
    const double own_outputs = real(tile_.m) * sizes_.tile_n / kKib * 2 / tile_.warpgroups_per_tile();
    const double subtiles = real(tile_.mma_tiles_m() * ceil_div(sizes_.tile_n, tile_.subtile_n()));
    const bool by_tma = key_.tma_output && !sizes_.uses_workspace_split_k && tile_.store_bytes_per_warp() > 0;
    double time = c_.epilogue_ns + (own_outputs * (by_tma ? c_.store_ns : 0));
    if (!by_tma || !key_.allows_fast_store(tile_.packed())) time += c_.subtile_ns * subtiles * own_outputs;
    if (sizes_.uses_workspace_split_k) return time;
    return time + (key_.activates ? c_.activation_ns * own_outputs : 0) +
           (key_.adds_residual ? c_.residual_ns * subtiles * tile_.warpgroups_per_tile() : 0);
  }

  [[nodiscard]] double busiest_processor() const {
    const double wait = c_.load_latency_ns / (config_.stages - 1);
    const double k_tile = soft_maximum(
        {arithmetic(), operand_kib() * c_.operand_kib_ns, shared_kib() * c_.smem_kib_ns, requests() * c_.request_ns,
         std::max(wait, c_.k_tile_ns + (tile_.promotes() ? c_.promotion_ns : 0)) / ctas_per_sm()});
    const double loop = k_tiles_ * k_tile * tile_slowdown();
    const int at_once = tile_.pingpong() ? 2 : ctas_per_sm();
    const double exposed = tile_.pingpong() ? c_.pingpong_exposed : c_.epilogue_exposed * 2 / at_once;
    const double between =
        at_once > 1 ? (std::max(epilogue_ - ((at_once - 1) * loop), 0.0) / at_once) + (exposed * epilogue_) : epilogue_;
    return (rounds_ * loop) + ((rounds_ - 1) * between);
  }

  [[nodiscard]] double dram() const {
    const bool reread = (tile_.swap_ab() ? sizes_.cluster_tiles_n : sizes_.cluster_tiles_m) > 1;
    const double weight_bytes =
        (key_.packed ? fragments::block_bytes(info_of(key_.format)) / 4096.0 : size_of(key_.type)) *
        (reread ? c_.reread_weights : 1);
    const double bytes = (real(key_.tap_k) * ((real(key_.weight_count() * key_.n * key_.taps) * weight_bytes) +
                                              real(key_.input_count() * key_.m * size_of(key_.type)))) +
                         (outputs() * key_.out_bytes);
    const bool splits_bytes = key_.packed && info_of(key_.format).bits == 8 && config_.cluster_k > 1;
    return bytes * 1e9 * (tile_.grouped() ? c_.grouped_dram : 1) * (splits_bytes ? c_.split_packed_dram : 1) *
           std::pow(c_.narrow_reads, ctas_per_sm() - 1) /
           (c_.dram_efficiency * (key_.memory_bandwidth > 0 ? key_.memory_bandwidth : kH100Bandwidth));
  }

  /// One multiprocessor can draw only so much from memory.
  [[nodiscard]] double sm_dram() const {
    const double weight_bytes =
        real(key_.weight_count() * sizes_.k_tiles) *
        (tile_.swap_ab() ? real(sizes_.m) / tile_.m * sizes_.a_bytes : real(sizes_.n) * kSwizzleBytes);
    const double activation_bytes = real(key_.input_count() * key_.m * key_.tap_k * size_of(key_.type));
    const double share = (weight_bytes + (c_.cold_activations * activation_bytes)) / ctas_ * rounds_;
    return share / kKib * c_.sm_dram_kib_ns * (config_.cluster_size() > 4 ? c_.large_cluster_dram : 1);
  }

  /// Large products slow the clock, and then it is the work done that counts, however it is spread.
  [[nodiscard]] double power() const {
    const double tiles = real(ceil_div(sizes_.m, tile_.m / tile_.warpgroups_per_tile())) * tile_.m /
                         tile_.warpgroups_per_tile() / rows_ * real(ceil_div(sizes_.n, sizes_.tile_n) * key_.batch);
    const double k_tile = (tensor_cycles() * c_.power_cycle_ns * block_scale_slowdown()) +
                          (shared_kib() * c_.power_smem_kib_ns) + (requests() * c_.power_request_ns);
    return tiles * real(sizes_.k_tiles) * k_tile * (tile_.pingpong() ? c_.pingpong : 1) / key_.processors;
  }

  const KernelConfig& config_;
  const ProblemKey& key_;
  const CostConstants& c_;
  DerivedSizes sizes_;
  Tile tile_;
  double rows_;  ///< These are the tile's, without those of a consumer that is past the edge.
  double ctas_, k_tiles_;
  int room_;
  double rounds_, epilogue_;
};

}  // namespace

double estimate(const KernelConfig& config, const ProblemKey& key) { return estimate(config, key, kFittedConstants); }

double estimate(const KernelConfig& config, const ProblemKey& key, const CostConstants& constants) {
  if (!key.grouped()) return Model(config, key, constants).total();
  return constants.list_tiles_ns + mean_over_group_sizes(key.m, [&](int64_t rows) {
           ProblemKey batched = key;
           batched.m = rows;
           return Model(config, batched, constants).total();
         });
}

}  // namespace tilewright::cuda::sm90
