#include "cuda/gemm/sm90/host/cost_model.hpp"

#include <algorithm>
#include <cmath>

#include "cuda/gemm/sm90/host/fitted_constants.hpp"
#include "cuda/gemm/sm90/host/fitted_correction.hpp"
#include "kernels/gemm/host/search.hpp"

namespace tilewright::cuda::sm90 {
namespace {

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
        epilogue_(epilogue()),
        requests_(requests()),
        arithmetic_(arithmetic()),
        shared_kib_(shared_kib()),
        limits_{busiest_processor(), dram(), sm_dram(), ctas_ * k_tiles_ * requests_ / 8 * c_.l2_kib_ns, power()} {}

  [[nodiscard]] double total() const {
    double time = (can_overlap() && config_.streamed == 1 ? 0 : c_.cold_start_ns) +
                  (config_.cluster_size() > 1 ? c_.cluster_ns : 0);
    if (config_.cluster_size() > 2) time += c_.large_cluster_ns * std::min(ctas_ / key_.processors, 1.0);
    time += soft_maximum({limits_.processor, limits_.dram, limits_.sm_dram, limits_.l2, limits_.power});
    time += epilogue_;
    if (tile_.swap_ab() || sizes_.tile_n * key_.out_bytes % kSwizzleBytes != 0)
      time += (tile_.swap_ab() ? c_.narrow_store_ns : c_.straddling_store_ns) *
              (tile_.pingpong() ? c_.narrow_store_exposed : 1) * outputs() / kKib / key_.processors;
    if (has_unaligned_rows() && key_.out_bytes == 4 && !tile_.swap_ab())
      time += c_.unaligned_store_ns * outputs() / kKib / key_.processors;
    if (tile_.grouped() && tile_.pingpong() && !key_.gated) {
      const double hidden = k_tiles_ / c_.grouped_store_k_tiles;
      time += c_.grouped_store_ns * outputs() / kKib / key_.processors / (1 + (hidden * hidden));
    }
    if (tile_.grouped() && config_.cluster_size() > 1) time *= c_.grouped_cluster;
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

  /// Times are shares of the whole, and counts are logarithms.
  [[nodiscard]] Analysis<kCostFeatures> analysis(double time) const {
    const double all_k_tiles = rounds_ * k_tiles_;
    const bool swaps = tile_.swap_ab();
    // clang-format off
    return {time, std::array{
        rough_log2(time), share(limits_.processor, time), share(limits_.dram, time), share(limits_.sm_dram, time),
        share(limits_.l2, time), share(limits_.power, time), share(epilogue_, time),
        share(all_k_tiles * arithmetic_, time), share(all_k_tiles * shared_kib_, time),
        share(outputs() * key_.out_bytes / kKib, time),
        // The tile
        rough_log2(tile_.m), rough_log2(sizes_.tile_n), flag(swaps), flag(tile_.pingpong()), flag(tile_.packed()),
        flag(tile_.promotes()), flag(tile_.block_scaled()), flag(tile_.grouped()), flag(tile_.bf16x6()),
        flag(tile_.consumers() == 3), flag(sizes_.tile_n % 32 == 0), flag(sizes_.tile_n % 64 == 0),
        // The launch
        rough_log2(config_.cluster_m), rough_log2(config_.cluster_n), rough_log2(config_.cluster_k),
        rough_log2(config_.splits), rough_log2(config_.stages), flag(config_.streamed == 1), rough_log2(rounds_),
        rough_log2(k_tiles_), rough_log2(ctas_per_sm()), flag(can_overlap()), share(ctas_, rounds_ * key_.processors),
        flag(config_.cluster_size() % 3 == 0), std::min(share(ctas_, resident_ctas(key_, config_.cluster_size(), 1)), 2.0F),
        rough_log2(sizes_.cluster_tiles_m), rough_log2(sizes_.cluster_tiles_n),
        // How full the tiles are
        share(sizes_.m, sizes_.cluster_tiles_m * config_.cluster_m * tile_.m),
        share(sizes_.n, sizes_.cluster_tiles_n * config_.cluster_n * sizes_.tile_n),
        share(key_.tap_k, sizes_.k_tiles_per_tap * sizes_.tile_k), share(sizes_.m, sizes_.m + sizes_.n),
        // The operands
        rough_log2(key_.batch), rough_log2(key_.taps), rough_log2(size_of(key_.type)),
        flag(key_.packed && info_of(key_.format).bits == 4), flag(sizes_.groups_per_k_tile > 1),
        flag(swaps ? key_.w_transposed : key_.x_transposed), flag(swaps ? key_.x_transposed : key_.w_transposed),
        flag(swaps ? key_.w_straddles : key_.x_straddles), flag(swaps ? key_.x_straddles : key_.w_straddles),
        flag(!key_.tma_output), flag(key_.n * key_.out_bytes % kSwizzleBytes != 0), flag(key_.gated),
        flag(key_.activates), flag(key_.packed && key_.type == DType::f16), flag(key_.group_span > 0),
        flag(config_.idle_warps == 1), flag(key_.packed && key_.format == WeightFormat::fp8),
        flag(key_.packed && key_.format == WeightFormat::mxfp4), flag(has_unaligned_rows() && swaps),
        flag(has_unaligned_rows() && !swaps)}};
    // clang-format on
  }

 private:
  [[nodiscard]] double outputs() const { return real(key_.batch) * real(key_.m) * real(key_.n); }
  /// These are in units of 1,024.
  [[nodiscard]] double tile_outputs() const { return rows_ * sizes_.tile_n / kKib; }

  [[nodiscard]] bool has_unaligned_rows() const { return key_.n * key_.out_bytes % kChunkBytes != 0; }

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
    const bool one_chain = tile_.m <= kMmaM && ctas_per_sm() == 1 && !tile_.bf16x6();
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
    const bool by_tma = key_.stores_by_tma(tile_, sizes_.uses_workspace_split_k);
    if (key_.stores_directly(tile_, sizes_.uses_workspace_split_k)) return c_.epilogue_ns;
    double time = c_.epilogue_ns + (own_outputs * (by_tma ? c_.store_ns : 0));
    if (!by_tma || !key_.allows_fast_store(tile_.packed())) time += c_.subtile_ns * subtiles * own_outputs;
    if (sizes_.uses_workspace_split_k) return time;
    return time + (key_.activates ? c_.activation_ns * own_outputs : 0) +
           (key_.adds_residual ? c_.residual_ns * subtiles * tile_.warpgroups_per_tile() : 0);
  }

  [[nodiscard]] double busiest_processor() const {
    const double wait = c_.load_latency_ns / (config_.stages - 1);
    const double k_tile = soft_maximum(
        {arithmetic_, operand_kib() * c_.operand_kib_ns, shared_kib_ * c_.smem_kib_ns, requests_ * c_.request_ns,
         std::max(wait, c_.k_tile_ns + (tile_.promotes() ? c_.promotion_ns : 0)) / ctas_per_sm()});
    const bool may_crowd = config_.cluster_size() == 3 && can_overlap() && 2 * ctas_ > key_.processors;
    const double loop = k_tiles_ * k_tile * tile_slowdown() * (may_crowd ? c_.crowded_clusters : 1);
    const int at_once = tile_.pingpong() ? 2 : ctas_per_sm();
    const double exposed = tile_.pingpong() ? c_.pingpong_exposed : c_.epilogue_exposed * 2 / at_once;
    const double between =
        at_once > 1 ? (std::max(epilogue_ - ((at_once - 1) * loop), 0.0) / at_once) + (exposed * epilogue_) : epilogue_;
    return (rounds_ * loop) + ((rounds_ - 1) * between);
  }

  /// A tile reads all the channels of its pixels for one tap before it turns to the next.
  [[nodiscard]] double pixel_reads() const {
    if (key_.taps == 1) return 1;
    const double sharers = real(tile_.swap_ab() ? ceil_div(sizes_.m, tile_.m) : ceil_div(sizes_.n, sizes_.tile_n));
    const double pixels = std::min(real(key_.m), key_.processors * ctas_per_sm() * sizes_.tokens_per_tile() / sharers);
    const double fill =
        pixels * real(key_.tap_k * size_of(key_.type)) / (c_.l2_mib * kKib * kKib * config_.cluster_k * config_.splits);
    return 1 + (real(key_.taps - 1) * c_.reread_pixels * std::clamp(fill - 1, 0.0, 1.0));
  }

  [[nodiscard]] double dram() const {
    const bool reread = (tile_.swap_ab() ? sizes_.cluster_tiles_n : sizes_.cluster_tiles_m) > 1;
    const double weight_bytes =
        (key_.packed ? fragments::block_bytes(info_of(key_.format)) / 4096.0 : size_of(key_.type)) *
        (reread ? c_.reread_weights : 1);
    const double bytes =
        (real(key_.tap_k) * ((real(key_.weight_count() * key_.n * key_.taps) * weight_bytes) +
                             (real(key_.input_count() * key_.m * size_of(key_.type)) * pixel_reads()))) +
        (outputs() * key_.out_bytes);
    const bool splits_bytes = key_.packed && info_of(key_.format).bits == 8 && config_.cluster_k > 1;
    return bytes * 1e9 * (tile_.grouped() ? c_.grouped_dram : 1) * (splits_bytes ? c_.split_packed_dram : 1) *
           (1 + ((c_.narrow_reads - 1) * (ctas_per_sm() - 1))) /
           (c_.dram_efficiency * bandwidth_or_guess(key_.memory_bandwidth, key_.processors));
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
                          (shared_kib_ * c_.power_smem_kib_ns) + (requests_ * c_.power_request_ns);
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
  double rounds_, epilogue_, requests_, arithmetic_, shared_kib_;
  struct {
    double processor, dram, sm_dram, l2, power;
  } limits_;
};

/// `model` is of the mean rows of a group.
double time_of(const Model& model, const KernelConfig& config, const ProblemKey& key, const CostConstants& constants) {
  if (!key.grouped()) return model.total();
  return constants.list_tiles_ns + mean_over_group_sizes(key.m, [&](int64_t rows) {
           if (rows == key.m) return model.total();
           ProblemKey batched = key;
           batched.m = rows;
           return Model(config, batched, constants).total();
         });
}

}  // namespace

double estimate(const KernelConfig& config, const ProblemKey& key, double bound) {
  const Model model(config, key, kFittedConstants);
  const double time = time_of(model, config, key, kFittedConstants);
  return kFittedCorrection.least(time) >= bound ? time : kFittedCorrection.apply(model.analysis(time));
}

Analysis<kCostFeatures> analyse(const KernelConfig& config, const ProblemKey& key, const CostConstants& constants) {
  const Model model(config, key, constants);
  return model.analysis(time_of(model, config, key, constants));
}

}  // namespace tilewright::cuda::sm90
