// Everything about a problem and its device that a plan depends on. It holds no address, so it can key a cache.
#pragma once

#include "core/route.hpp"
#include "cuda/gemm/sm90/tile.hpp"

namespace tilewright::cuda::sm90 {

struct ProblemKey {
  int64_t batch = 1, m = 0,
          n = 0;  ///< For groups, these two are the experts that are likely in use, and their mean rows.
  int64_t experts = 0, grouped_rows = 0;
  int64_t source_rows = 0;      ///< Unless it is 0, the rows are gathered from this many.
  int64_t taps = 1, tap_k = 0;  ///< The problem's k is their product.
  DType type = DType::bf16;
  WeightFormat format = WeightFormat::fp8;
  bool packed = false;
  bool conv = false;
  bool shares_weight = false, shares_input = false;  ///< Several batch entries have the same one.
  bool bf16x6 = false;
  bool promotes = false;
  bool block_scaled = false;                        ///< Both operands have block scales, or a packed weight has.
  bool may_round_input = false;                     ///< A packed FP8 weight may be multiplied on the FP8 tensor cores.
  int group_span = 0;                               ///< Each word of a weight's affine groups covers this much k.
  bool scales_have_type = false;                    ///< Those groups' scales are numbers of x's type.
  bool x_transposed = false, w_transposed = false;  ///< Here x is the activations, and w the weights.
  bool x_straddles = false, w_straddles = false;    ///< Rows cross cache lines, which nearly doubles TMA's requests.
  bool gated = false;
  bool needs_workspace = false;  ///< Gate and up rows cannot meet in one thread, so a second kernel must join them.
  bool allows_workspace = true;  ///< That kernel does not know the interleaved rows of a weight packed as gated.
  bool activates = false, adds_residual = false;
  bool looped_activation = false;  ///< The epilogue must loop over subtiles for this activation.
  bool writes_moments = false;
  bool tma_output = true;
  bool batch_invariant = false;
  int out_bytes = 2;
  int processors = 0, shared_bytes = 0;
  ClusterCounts clusters{};
  double memory_bandwidth = 0;

  [[nodiscard]] bool grouped() const { return experts > 0; }

  [[nodiscard]] int64_t weight_count() const { return shares_weight ? 1 : batch; }
  [[nodiscard]] int64_t input_count() const { return shares_input ? 1 : batch; }

  /// Rescaling the accumulators costs more than multiplying the scales into the weights, unless the tile is narrow and
  /// its k-tile is one group. The tile depends on m, so a batch-invariant call must not round.
  [[nodiscard]] bool rounds_weights(const Tile& tile) const {
    return scales_have_type && !batch_invariant && tile.may_round_weights() &&
           (tile.k_atoms() == 1 || group_span < kScaleBlock);
  }

  /// Where a tap has 32, 96 or 160 channels, the MMAs of its last half k-tile would multiply only zeros.
  [[nodiscard]] bool skips_half_k_tiles(const Tile& tile, int tile_n) const {
    return conv && size_of(type) == 2 && (tap_k - 1) % 64 < 32 && tile.has_short_k_tiles() && tile_n % kShortNStep == 0;
  }

  /// Packed tiles lack the registers for an unrolled activation.
  [[nodiscard]] bool allows_fast_store(bool packed_tile) const {
    return !(packed_tile ? activates : looped_activation) && !adds_residual;
  }

  [[nodiscard]] bool stores_by_tma(const Tile& tile, bool uses_workspace_split_k) const {
    return tma_output && !uses_workspace_split_k && tile.store_bytes_per_warp() > 0;
  }

  [[nodiscard]] bool stores_directly(const Tile& tile, bool uses_workspace_split_k) const {
    return tile.stores_directly() && tma_output && !activates && !adds_residual && !uses_workspace_split_k;
  }

  bool operator==(const ProblemKey&) const = default;

  struct Hash {
    size_t operator()(const ProblemKey& key) const;
  };
};

/// The problem must be one that the kernel can implement.
ProblemKey key_of(const GemmProblem& problem, const DeviceFacts& device);

}  // namespace tilewright::cuda::sm90
