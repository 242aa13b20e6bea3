#include "cuda/gemm/sm90/host/cost_model.hpp"

#include <algorithm>
#include <cmath>

namespace tilewright::hopper {
namespace {

constexpr double kKib = 1024;
constexpr double kH100Bandwidth = 3.35e12;

double real(int64_t value) { return static_cast<double>(value); }

/// Limits that are close to each other cost more than the largest alone.
double soft_maximum(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) {
    const double fourth_power = limit * limit * limit * limit;
    sum += fourth_power * fourth_power;
  }
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

class Model {
 public:
  Model(const KernelConfig& choice, const ProblemKey& shape, const Rates& rates)
      : choice_(choice),
        shape_(shape),
        rates_(rates),
        layout_(shape, choice),
        tile_(layout_.tile),
        rows_(std::min<double>(tile_.rows, real(round_up(layout_.p_extent, tile_.rows / tile_.warpgroups_per_tile())))),
        blocks_(real(layout_.units * choice.cluster_size())),
        steps_(real(ceil_div(layout_.steps, choice.cluster_k * choice.splits))) {}

  [[nodiscard]] double total() const {
    double time = (can_overlap() && choice_.streams == 1 ? 0 : rates_.cold_start) +
                  (choice_.cluster_size() > 1 ? rates_.cluster : 0);
    if (choice_.cluster_size() > 2) time += rates_.large_cluster * std::min(blocks_ / shape_.processors, 1.0);
    time += soft_maximum(
        {busiest_processor(), memory(), streams(), blocks_ * steps_ * requests() / 8 * rates_.l2_kib, power()});
    time += store();
    if (tile_.swapped() || layout_.width * shape_.out_bytes % kRowBytes != 0)
      time += (tile_.swapped() ? rates_.narrow_store : rates_.straddling_store) *
              (tile_.pingpong() ? rates_.hidden_narrow : 1) * outputs() / kKib / shape_.processors;
    if (choice_.cluster_k > 1) {
      time += rates_.gather + (rates_.gather_kib * acc() * 4 * (1 - (1.0 / choice_.cluster_k)));
      time += rates_.wave * (waves() - 1);
    }
    if (layout_.uses_workspace_split_k)
      time += rates_.reduce + (rates_.reduce_kib * outputs() * choice_.splits * 4 / kKib);
    return time;
  }

 private:
  [[nodiscard]] double outputs() const { return real(shape_.batch) * real(shape_.m) * real(shape_.n); }
  /// Of a tile, in units of 1,024.
  [[nodiscard]] double acc() const { return rows_ * layout_.width / kKib; }

  /// Tiles that the busiest multiprocessor takes.
  [[nodiscard]] double rounds() const {
    const double even = std::ceil(blocks_ / resident_blocks(shape_, choice_.cluster_size(), 1));
    if (choice_.cluster_size() <= 2 || room() == 1) return even;
    return std::max(even, ((waves() - 1) * room()) + 1);
  }

  [[nodiscard]] double waves() const {
    return std::ceil(blocks_ / resident_blocks(shape_, choice_.cluster_size(), room()));
  }

  /// Blocks that fit a multiprocessor.
  [[nodiscard]] int room() const {
    int room = tile_.ctas_per_sm;
    while (room > 1 && choice_.stages > layout_.most_stages(shape_, room)) --room;
    return room;
  }

  [[nodiscard]] int ctas_per_sm() const { return static_cast<int>(std::min<double>(rounds(), room())); }

  [[nodiscard]] bool can_overlap() const { return room() > ctas_per_sm(); }

  [[nodiscard]] double cluster_slowdown() const {
    const auto is_ragged = [](int64_t extent, int size) { return 5 * extent < 4 * round_up(extent, size); };
    const bool ragged = (choice_.cluster_q > 1 && is_ragged(layout_.p_extent, tile_.rows)) ||
                        (choice_.cluster_p > 1 && is_ragged(layout_.q_extent, layout_.width));
    return ragged ? rates_.ragged_cluster : 1;
  }

  /// P's share of both operands' rows.
  [[nodiscard]] double p_share() const { return real(layout_.p_extent) / real(layout_.p_extent + layout_.q_extent); }

  // These are for one step of one block.
  [[nodiscard]] double tensor_cycles() const { return rows_ * layout_.width * tile_.depth() / 32; }

  [[nodiscard]] double operand_kib() const {
    return ((rows_ / kBlockRows * layout_.q_bytes) + (layout_.p_bytes * rows_ / tile_.rows)) / kKib;
  }
  [[nodiscard]] double shared_kib() const { return operand_kib() + (layout_.stage_bytes / kKib); }

  [[nodiscard]] double tile_slowdown() const {
    if (tile_.pingpong()) return rates_.pingpong;
    if (tile_.warpgroups_per_tile() == 3) return rates_.third_consumer;
    return tile_.blocks() == 2 && !tile_.decodes() ? rates_.second_block : 1;
  }

  [[nodiscard]] double p_lines() const {
    return std::min(real(layout_.p_extent) / tile_.rows, 1.0) * layout_.p_bytes / kRowBytes;
  }
  [[nodiscard]] double q_lines() const {
    return std::min<double>(real(layout_.q_extent), layout_.width) * tile_.depth();
  }

  [[nodiscard]] double requests() const {
    const double a_cost = (shape_.a_straddles ? rates_.straddling : 1) * (shape_.conv ? rates_.gathering : 1);
    const double w_cost = shape_.w_straddles ? rates_.straddling : 1;
    const double p_coldness = rates_.cold_request * (p_share() - 0.5);
    return (p_lines() / choice_.cluster_q * (tile_.swapped() ? w_cost : a_cost) * (1 + p_coldness)) +
           (q_lines() / choice_.cluster_p * (tile_.swapped() ? a_cost : w_cost) * (1 - p_coldness));
  }

  [[nodiscard]] double promotion() const { return 1 + (tile_.promotes() ? rates_.promotion : 0); }

  [[nodiscard]] double arithmetic() const {
    const bool one_chain = tile_.rows == kBlockRows && ctas_per_sm() == 1;
    const double multiply = tensor_cycles() * rates_.cycle * (one_chain ? rates_.lone_multiply : 1);
    if (!tile_.decodes()) return multiply * promotion();
    double decode =
        rows_ / kBlockRows * tile_.depth() * (is_fp4(shape_.format) ? rates_.decode_nibble : rates_.decode_byte);
    if (tile_.warpgroups_per_tile() * ctas_per_sm() == 1) decode *= rates_.lone_decode;
    return std::max(multiply, decode) + (rates_.decode_overlap * std::min(multiply, decode));
  }

  [[nodiscard]] double store() const {
    const double own_sums = acc() * 2 / tile_.warpgroups_per_tile();
    const double chunks = real(tile_.blocks() * ceil_div(layout_.width, tile_.chunk()));
    const bool by_tma = shape_.tma_output && !layout_.uses_workspace_split_k && tile_.staging_bytes() > 0;
    double time = rates_.tile + (own_sums * (by_tma ? rates_.store : 0));
    if (!by_tma || !shape_.plain_epilogue()) time += rates_.chunk * chunks * own_sums;
    if (layout_.uses_workspace_split_k) return time;
    return time + (shape_.activates ? rates_.activation * own_sums : 0) +
           (shape_.adds_residual ? rates_.residual * chunks : 0);
  }

  [[nodiscard]] double busiest_processor() const {
    const double wait = rates_.latency / (choice_.stages - 1);
    const double step = soft_maximum(
        {arithmetic(), operand_kib() * rates_.operand_kib, shared_kib() * rates_.shared_kib,
         requests() * rates_.request,
         std::max(wait, rates_.lone_step + (tile_.promotes() ? rates_.lone_promotion : 0)) / ctas_per_sm()});
    const double loop = steps_ * step * cluster_slowdown() * tile_slowdown();
    const bool overlaps = tile_.pingpong() || ctas_per_sm() > 1;
    const double between = overlaps ? (std::max(store() - loop, 0.0) / 2) + (rates_.hidden_store * store()) : store();
    return (rounds() * loop) + ((rounds() - 1) * between);
  }

  [[nodiscard]] double memory() const {
    const bool reread = (tile_.swapped() ? layout_.q_units : layout_.p_units) > 1;
    const double weight_bytes =
        (shape_.packed ? fragments::block_bytes(shape_.format) / 4096.0 : size_of(shape_.type)) *
        (reread ? rates_.reread : 1);
    const double bytes = (real(shape_.batch * shape_.tap_k) *
                          ((real(shape_.n * shape_.taps) * weight_bytes) + real(shape_.m * size_of(shape_.type)))) +
                         (outputs() * shape_.out_bytes);
    const bool pairs_up = can_overlap() && choice_.cluster_size() == 1 && blocks_ > 0.9 * shape_.processors &&
                          blocks_ <= shape_.processors;
    return bytes * 1e9 * (pairs_up ? rates_.pairing : 1) * std::pow(rates_.narrow_reads, ctas_per_sm() - 1) /
           (rates_.memory_share * (shape_.memory_bandwidth > 0 ? shape_.memory_bandwidth : kH100Bandwidth));
  }

  /// One multiprocessor can draw only so much from memory.
  [[nodiscard]] double streams() const {
    const double weight_bytes =
        real(shape_.batch * layout_.steps) *
        (tile_.swapped() ? real(layout_.p_extent) / tile_.rows * layout_.p_bytes : real(layout_.q_extent) * kRowBytes);
    const bool crowds = blocks_ > shape_.processors && rounds() < room();
    const double activation_bytes = real(shape_.batch * shape_.m * shape_.tap_k * size_of(shape_.type));
    const double share = (weight_bytes + (rates_.cold_activations * activation_bytes)) / blocks_ *
                         (rounds() + (crowds ? rates_.crowding : 0));
    return share / kKib * rates_.stream_kib * (choice_.cluster_size() > 4 ? rates_.huddled_streams : 1);
  }

  /// Large products slow the clock, and then it is the work done that counts, however it is spread.
  [[nodiscard]] double power() const {
    const double tiles = real(ceil_div(layout_.p_extent, tile_.rows / tile_.warpgroups_per_tile())) * tile_.rows /
                         tile_.warpgroups_per_tile() / rows_ *
                         real(ceil_div(layout_.q_extent, layout_.width) * shape_.batch);
    const double step = (tensor_cycles() * rates_.power_cycle * promotion()) + (shared_kib() * rates_.power_shared_kib);
    return (tiles * real(layout_.steps) * step / shape_.processors) +
           (blocks_ * steps_ * requests() / 8 * rates_.power_l2_kib);
  }

  const KernelConfig& choice_;
  const ProblemKey& shape_;
  const Rates& rates_;
  DerivedSizes layout_;
  Tile tile_;
  double rows_;  ///< of the tile, without those of a consumer that is past the edge
  double blocks_, steps_;
};

}  // namespace

double estimate(const KernelConfig& choice, const ProblemKey& shape, const Rates& rates) {
  return Model(choice, shape, rates).total();
}

}  // namespace tilewright::hopper
