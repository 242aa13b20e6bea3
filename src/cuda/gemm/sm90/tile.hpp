// The tile shapes that are compiled. wgmma multiplies P, in blocks of 64 rows, by Q, which is `width` rows.
// P is the activations and Q the weights, unless the tile is swapped. A launch may use less than a tile's width.
#pragma once

#include <array>

#include "kernels/common/numeric.hpp"

namespace tilewright::hopper {

inline constexpr int kBlockRows = 64;
inline constexpr int kRowBytes = 128;  ///< of k, in one swizzled row
inline constexpr int kBlockBytes = kBlockRows * kRowBytes;
inline constexpr int kSlices = 4;  ///< wgmma instructions across one swizzled row
inline constexpr int kWarpgroup = 128;
inline constexpr int kMaxStages = 16;

enum TileTrait : unsigned char {
  kSwapped = 1,   ///< weights take the 64-row side, so few tokens waste little
  kPingpong = 2,  ///< consumers own alternate tiles, so one stores while the other multiplies
  kDecodes = 4,   ///< weights are packed, and are decoded in registers
  kPromotes = 8,  ///< every step's products join a second set of sums: for FP8, and for block scales
};

struct Tile {
  int rows;
  int width;
  int traits = 0;
  int ctas_per_sm = 1;  ///< blocks whose registers fit one multiprocessor

  [[nodiscard]] TW_FN constexpr bool swapped() const { return (traits & (kSwapped | kDecodes)) != 0; }
  [[nodiscard]] TW_FN constexpr bool pingpong() const { return (traits & kPingpong) != 0; }
  [[nodiscard]] TW_FN constexpr bool decodes() const { return (traits & kDecodes) != 0; }
  [[nodiscard]] TW_FN constexpr bool promotes() const { return (traits & kPromotes) != 0; }

  /// Warpgroups that work on one tile together.
  [[nodiscard]] TW_FN constexpr int warpgroups_per_tile() const {
    if (pingpong()) return 1;
    return rows == 4 * kBlockRows ? 2 : rows / kBlockRows;
  }
  [[nodiscard]] TW_FN constexpr int consumers() const { return pingpong() ? 2 : warpgroups_per_tile(); }
  /// Row blocks of one consumer.
  [[nodiscard]] TW_FN constexpr int blocks() const { return rows / kBlockRows / warpgroups_per_tile(); }
  [[nodiscard]] TW_FN constexpr int sum_registers() const { return (blocks() + (promotes() ? 1 : 0)) * width / 2; }
  [[nodiscard]] TW_FN constexpr int warp_sum_bytes(int used_width) const { return blocks() * used_width * 64; }
  /// Moving registers from the producer to the consumers takes a whole producer warpgroup.
  [[nodiscard]] TW_FN constexpr bool trades_registers() const { return consumers() > 1 && sum_registers() > 80; }
  [[nodiscard]] TW_FN constexpr int traded_registers() const { return consumers() == 2 ? 240 : 160; }
  [[nodiscard]] TW_FN constexpr int threads() const {
    return (consumers() * kWarpgroup) + (trades_registers() ? kWarpgroup : 64);
  }

  /// Swizzled rows of k in one step. Narrow packed tiles take two, or barriers would cost as much as decoding.
  [[nodiscard]] TW_FN constexpr int depth() const { return decodes() && width <= 64 ? 2 : 1; }
  [[nodiscard]] TW_FN constexpr int q_bytes() const { return width * kRowBytes * depth(); }

  /// The least width that has loops of its own. Those below it belong to a smaller tile.
  [[nodiscard]] TW_FN constexpr int narrowest() const {
    return decodes() || promotes() || width <= 64 ? width : ((width - 1) / 64 * 64) + 8;
  }

  /// Rows of Q that the epilogue finishes at a time.
  [[nodiscard]] TW_FN constexpr int chunk() const {
    const bool short_of_registers = blocks() * width > 256 || swapped() || ctas_per_sm > 1 || consumers() > 2;
    if (width < 32) return width;
    return width % 64 == 0 && !short_of_registers ? 64 : 32;
  }
  /// Output staging for each warp. Narrow tiles store straight from registers.
  [[nodiscard]] TW_FN constexpr int staging_bytes() const {
    if (width < 64) return 0;
    return ctas_per_sm > 1 || rows + width > 384 || consumers() > 2 ? 2048 : 4096;  // leaves room for four stages
  }
  /// Warpgroups that share one copy of the terms along Q. FP8's do not wait for each other.
  [[nodiscard]] TW_FN constexpr int terms_team() const { return promotes() ? 1 : warpgroups_per_tile(); }
  [[nodiscard]] TW_FN constexpr int terms_copy(int consumer) const { return terms_team() < consumers() ? consumer : 0; }
  [[nodiscard]] TW_FN constexpr int terms_bytes() const { return width * 8; }

  // Shared memory holds the ring, then these three.
  [[nodiscard]] TW_FN constexpr int terms_offset() const { return consumers() * 4 * staging_bytes(); }
  [[nodiscard]] TW_FN constexpr int barriers_offset() const {
    return terms_offset() + (consumers() / terms_team() * terms_bytes());
  }
  [[nodiscard]] TW_FN constexpr int fixed_bytes() const { return barriers_offset() + (((2 * kMaxStages) + 1) * 8); }
};

/// In warp w and lane l, sum 4j + i of a block is at row 16w + l/4 + 8(i/2) of P and row 8j + 2(l%4) + i%2 of Q.
template <Tile T>
using Accumulators = uint32_t[T.blocks()][T.width / 2];

/// The step between the widths that a type has loops for; 0 if it has only the tile's own.
TW_FN constexpr int width_step(DType type) {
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
    Tile{64, 16, kSwapped, 4},
    Tile{64, 32, kSwapped, 4},
    Tile{64, 64, kSwapped, 2},
    Tile{64, 128, kSwapped, 2},
    Tile{128, 128, kSwapped},
    Tile{128, 192, kSwapped},
    Tile{128, 256, kSwapped},
    Tile{192, 128, kSwapped},
    Tile{192, 192, kSwapped},
    Tile{256, 128, kSwapped},
    Tile{256, 160, kSwapped},
    Tile{128, 192, kSwapped | kPingpong},
    Tile{192, 128, kPromotes},
    Tile{256, 128, kPromotes},
    Tile{128, 192, kPromotes},
    Tile{128, 128, kPromotes},
    Tile{64, 16, kSwapped | kPromotes, 4},
    Tile{64, 32, kSwapped | kPromotes, 4},
    Tile{64, 64, kSwapped | kPromotes, 2},
    Tile{64, 16, kDecodes, 4},
    Tile{128, 16, kDecodes, 2},
    Tile{128, 32, kDecodes, 2},
    Tile{128, 64, kDecodes, 2},
    Tile{128, 128, kDecodes},
    Tile{256, 128, kDecodes},
    Tile{128, 256, kDecodes},
    Tile{128, 16, kDecodes | kPromotes, 2},
    Tile{128, 128, kDecodes | kPromotes},
};

}  // namespace tilewright::hopper
