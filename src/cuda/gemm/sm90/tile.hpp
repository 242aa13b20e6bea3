// The tile shapes that are compiled, and the registers and shared memory that follow from each.
//
// wgmma multiplies A, in MMA tiles of 64 rows, by all the rows of B. A is the activations and B the weights, unless the
// tile swaps them. A launch may use fewer rows of B than its tile has, so that tiles can divide an extent evenly.
#pragma once

#include <array>

#include "cuda/gemm/pipeline_params.hpp"
#include "cuda/gemm/split_layout.hpp"
#include "kernels/common/numeric.hpp"

namespace tilewright::cuda::sm90 {

inline constexpr int kMmaM = 64;
inline constexpr int kSwizzleBytes = 128;  ///< One row of an operand's swizzle atom has this many bytes of k.
inline constexpr int kStepsPerAtom = 4;    ///< An MMA k-step takes 32 bytes of k.
inline constexpr int kWarpgroupThreads = 128;
inline constexpr int kWarpgroupWarps = 4;
inline constexpr int kPackedNStep = 32;  ///< Packed weights have mainloops for widths this far apart.
inline constexpr int kShortNStep = 32;   ///< So have convolutions whose taps end in half a k-tile.

enum TileTrait : unsigned char {
  kSwapAB = 1,        ///< The weights are A, so a few tokens waste little.
  kPingpong = 2,      ///< Two consumers own alternate tiles, so one stores while the other multiplies.
  kPacked = 4,        ///< The weights are A, and are decoded on their way through registers.
  kPromote = 8,       ///< The operands are E4M3, so each k-tile is summed from zero and then added in fp32.
  kBlockScaled = 16,  ///< A stage also holds block scales, by which it is promoted.
  kGrouped = 32,      ///< The tokens lie in groups, each with its own weight. A tile holds tokens of one group.
  kBf16x6 = 64,       ///< The operands are fp32, each the sum of three bf16 parts. B comes split, and A does not.
  kMoments = 128,     ///< The epilogue also writes the moments of the output, for a group norm.
};

struct Tile {
  int m;
  int n;
  int traits = 0;
  int ctas_per_sm = 1;  ///< The registers of this many CTAs fit one multiprocessor.

  bool operator==(const Tile&) const = default;

  [[nodiscard]] TW_FN constexpr bool swap_ab() const { return (traits & (kSwapAB | kPacked)) != 0; }
  [[nodiscard]] TW_FN constexpr bool pingpong() const { return (traits & kPingpong) != 0; }
  [[nodiscard]] TW_FN constexpr bool packed() const { return (traits & kPacked) != 0; }
  [[nodiscard]] TW_FN constexpr bool block_scaled() const { return (traits & kBlockScaled) != 0; }
  [[nodiscard]] TW_FN constexpr bool grouped() const { return (traits & kGrouped) != 0; }
  [[nodiscard]] TW_FN constexpr bool promotes() const { return (traits & kPromote) != 0; }
  [[nodiscard]] TW_FN constexpr bool writes_moments() const { return (traits & kMoments) != 0; }
  [[nodiscard]] TW_FN constexpr bool bf16x6() const { return (traits & kBf16x6) != 0; }

  /// Each k-tile is summed from zero in a partial accumulator.
  [[nodiscard]] TW_FN constexpr bool has_partials() const { return promotes() || bf16x6(); }

  /// Ping-pong tiles have no registers to spare for the gathering loader, and FP8 tiles no warps.
  [[nodiscard]] TW_FN constexpr bool gathers() const { return grouped() && !pingpong() && !promotes(); }

  [[nodiscard]] TW_FN constexpr int warpgroups_per_tile() const {
    if (pingpong()) return 1;
    return m == 4 * kMmaM ? 2 : ceil_div(m, kMmaM);
  }
  [[nodiscard]] TW_FN constexpr int consumers() const { return pingpong() ? 2 : warpgroups_per_tile(); }

  /// Each consumer has this many MMA tiles along M.
  [[nodiscard]] TW_FN constexpr int mma_tiles_m() const { return ceil_div(m, kMmaM) / warpgroups_per_tile(); }

  /// A tile of 48 rows spreads a weight over more multiprocessors. wgmma still reads 64 rows, of which the last are
  /// whatever follows in shared memory, and the warp that has their results drops them.
  [[nodiscard]] TW_FN constexpr int dropped_rows() const { return round_up(m, kMmaM) - m; }

  [[nodiscard]] TW_FN constexpr int accumulator_registers() const {
    return (mma_tiles_m() + (has_partials() ? 1 : 0)) * n / 2;
  }
  [[nodiscard]] TW_FN constexpr int warp_accumulator_bytes(int used_n) const { return mma_tiles_m() * 16 * used_n * 4; }

  /// Beyond 80 accumulators, or to decode two MMA tiles, several consumers need the producers' registers too. They take
  /// them with setmaxnreg.
  [[nodiscard]] TW_FN constexpr bool reallocates_registers() const {
    return consumers() > 1 && (accumulator_registers() > 80 || (packed() && mma_tiles_m() > 1));
  }

  /// The first k-tile needs no partial accumulator, so those registers hold the last tile's output, which is stored
  /// while that k-tile multiplies. Tiles of 128 x 128 keep a second partial accumulator instead, and three
  /// consumers with both groups and block scales would spill.
  [[nodiscard]] TW_FN constexpr bool stores_during_first_k_tile() const {
    const bool would_spill = grouped() && block_scaled() && consumers() == 3;
    return promotes() && m + n > 256 && !would_spill;
  }

  /// CTAs that start beside the previous kernel's pair up on its free multiprocessors, and leave others empty. Idle
  /// warps prevent that: with them a CTA takes over half of the registers, until that kernel has ended.
  [[nodiscard]] TW_FN constexpr bool may_add_idle_warps() const { return ctas_per_sm == 4 && traits == kSwapAB; }

  /// A k-tile has this many swizzle atoms. Narrow packed tiles take two, or barriers would cost as much as decoding.
  [[nodiscard]] TW_FN constexpr int k_atoms() const { return packed() && n <= 64 ? 2 : 1; }

  /// It has a loop that multiplies affine groups' scales into the weights. Two CTAs of 64 tokens would spill with one.
  [[nodiscard]] TW_FN constexpr bool may_round_weights() const {
    return packed() && (n < 64 || ctas_per_sm * consumers() < 4);
  }

  [[nodiscard]] TW_FN constexpr int b_bytes(int used_n) const {
    return used_n * (bf16x6() ? split::kRowBytes : kSwizzleBytes * k_atoms());
  }

  /// A block-scaled stage ends with a scale for each row of A, and then scales for B: one for each token, or for
  /// so many weight rows one for the gate rows and one for the up rows. A tile of 192 weight rows starts in the middle
  /// of every other block.
  [[nodiscard]] TW_FN constexpr int rows_per_block_scale() const { return swap_ab() ? 1 : (n % 128 == 0 ? 128 : 64); }
  [[nodiscard]] TW_FN constexpr int block_scales_along_n() const {
    return swap_ab() ? n : 2 * n / rows_per_block_scale();
  }
  [[nodiscard]] TW_FN constexpr int block_scales_offset() const { return (m + n) * kSwizzleBytes; }
  [[nodiscard]] TW_FN constexpr int block_scales_bytes() const {
    return block_scaled() ? 4 * (m + block_scales_along_n()) : 0;
  }

  /// The kernel has mainloops from this width up to `n`. Narrower ones belong to a smaller tile.
  [[nodiscard]] TW_FN constexpr int min_n() const {
    return has_partials() || writes_moments() || n <= 64 || (grouped() && swap_ab())
               ? n
               : ((n - 1) / 64 * 64) + (packed() ? kPackedNStep : 8);
  }

  [[nodiscard]] TW_FN constexpr bool has_short_k_tiles() const {
    return (traits & ~(kSwapAB | kPingpong)) == 0 && n > 64;
  }

  /// The epilogue finishes this many rows of B at a time. 64 makes the best stores, but takes the most registers.
  [[nodiscard]] TW_FN constexpr int subtile_n() const {
    if (n < 32) return n;
    const bool short_of_registers =
        mma_tiles_m() * n > 256 || swap_ab() || ctas_per_sm > 1 || consumers() > 2 || block_scaled();
    return n % 64 == 0 && !short_of_registers ? 64 : 32;
  }

  /// Each consumer warp stages its output in this much shared memory. Narrow tiles and those for fp32 store straight
  /// from registers, and large ones take less so that four stages still fit.
  [[nodiscard]] TW_FN constexpr int store_bytes_per_warp() const {
    if (n < 64 || bf16x6()) return 0;
    return ctas_per_sm > 1 || m + n > 384 || consumers() > 2 || block_scaled() ? 2048 : 4096;
  }

  /// Such a tile has a fast store that needs no staging.
  [[nodiscard]] TW_FN constexpr bool stores_directly() const { return n < 64 && !bf16x6() && !grouped(); }

  /// This many warpgroups share one copy of the scales and biases along N. Promoting consumers take turns on the tensor
  /// cores, so they must not wait for each other.
  [[nodiscard]] TW_FN constexpr int scale_bias_warpgroups() const { return has_partials() ? 1 : warpgroups_per_tile(); }
  [[nodiscard]] TW_FN constexpr int scale_bias_copies() const { return consumers() / scale_bias_warpgroups(); }
  [[nodiscard]] TW_FN constexpr int scale_bias_bytes() const { return n * 2 * 4; }

  // These offsets count from the end of the last stage. kernel.cuh has the map.
  [[nodiscard]] TW_FN constexpr int scale_bias_offset() const {
    return consumers() * kWarpgroupWarps * store_bytes_per_warp();
  }
  [[nodiscard]] TW_FN constexpr int barriers_offset() const {
    return scale_bias_offset() + (scale_bias_copies() * scale_bias_bytes());
  }
  [[nodiscard]] TW_FN constexpr int reduce_barrier_offset() const { return barriers_offset() + kPipelineBarrierBytes; }
  [[nodiscard]] TW_FN constexpr int fixed_bytes() const {
    return greater(reduce_barrier_offset() + kBarrierBytes, dropped_rows() * kSwizzleBytes);
  }
};

/// In warp w and lane l, accumulator 4j + i of an MMA tile is at row 16w + l/4 + 8(i/2) of A and row 8j + 2(l%4) + i%2
/// of B. They are held as bits, so that int32 and fp32 share one kernel.
template <Tile T>
using Accumulators = uint32_t[T.mma_tiles_m()][T.n / 2];

/// The widths for which a type has mainloops lie this far apart. It is 0 if the type has only the tile's own.
TW_FN constexpr int n_step(DType type) {
  if (type == DType::bf16 || type == DType::f16) return 8;
  return type == DType::i8 ? 16 : 0;
}

inline constexpr std::array kTiles = {
    Tile{128, 256},
    Tile{128, 192},
    Tile{128, 128},
    Tile{128, 64, 0, 2},
    Tile{192, 192},
    Tile{192, 128},
    Tile{256, 160},
    Tile{256, 128},
    Tile{128, 192, kPingpong},
    Tile{128, 128, kPingpong},
    Tile{128, 64, kPingpong},
    Tile{48, 16, kSwapAB, 4},
    Tile{48, 32, kSwapAB, 4},
    Tile{48, 64, kSwapAB, 2},
    Tile{48, 128, kSwapAB, 2},
    Tile{64, 16, kSwapAB, 4},
    Tile{64, 32, kSwapAB, 4},
    Tile{64, 64, kSwapAB, 2},
    Tile{64, 128, kSwapAB, 2},
    Tile{128, 128, kSwapAB},
    Tile{128, 192, kSwapAB},
    Tile{128, 256, kSwapAB},
    Tile{192, 128, kSwapAB},
    Tile{192, 192, kSwapAB},
    Tile{256, 128, kSwapAB},
    Tile{256, 160, kSwapAB},
    Tile{128, 192, kSwapAB | kPingpong},
    Tile{128, 192, kSwapAB | kPingpong | kMoments},
    Tile{192, 128, kPromote},
    Tile{256, 128, kPromote},
    Tile{128, 192, kPromote},
    Tile{128, 128, kPromote},
    Tile{64, 16, kSwapAB | kPromote, 4},
    Tile{64, 32, kSwapAB | kPromote, 4},
    Tile{64, 64, kSwapAB | kPromote, 2},
    Tile{128, 128, kPromote | kBlockScaled},
    Tile{128, 192, kPromote | kBlockScaled},
    Tile{192, 128, kPromote | kBlockScaled},
    Tile{256, 128, kPromote | kBlockScaled},
    Tile{64, 16, kSwapAB | kPromote | kBlockScaled, 4},
    Tile{64, 64, kSwapAB | kPromote | kBlockScaled, 2},
    Tile{128, 128, kSwapAB | kPromote | kBlockScaled},
    Tile{128, 128, kBf16x6},
    Tile{128, 64, kBf16x6},
    Tile{64, 16, kBf16x6, 4},
    Tile{128, 128, kSwapAB | kBf16x6},
    Tile{128, 64, kSwapAB | kBf16x6},
    Tile{64, 16, kSwapAB | kBf16x6, 4},
    Tile{64, 16, kPacked, 4},
    Tile{64, 32, kPacked, 2},
    Tile{64, 64, kPacked, 2},
    Tile{64, 128, kPacked, 2},
    Tile{128, 16, kPacked, 2},
    Tile{128, 32, kPacked, 2},
    Tile{128, 64, kPacked, 2},
    Tile{128, 128, kPacked},
    Tile{128, 192, kPacked},
    Tile{128, 256, kPacked},
    Tile{192, 192, kPacked},
    Tile{256, 128, kPacked},
    Tile{128, 256, kGrouped},
    Tile{128, 128, kGrouped},
    Tile{128, 192, kGrouped | kPingpong},
    Tile{192, 128, kGrouped | kPromote},
    Tile{128, 192, kGrouped | kPromote | kBlockScaled},
    Tile{128, 128, kGrouped | kPromote | kBlockScaled},
    Tile{192, 128, kGrouped | kPromote | kBlockScaled},
    Tile{128, 32, kGrouped | kPacked, 2},
    Tile{256, 64, kGrouped | kPacked},
    Tile{128, 192, kGrouped | kPacked},
};

}  // namespace tilewright::cuda::sm90
