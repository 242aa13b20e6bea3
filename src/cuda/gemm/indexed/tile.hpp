// The tiles of the `indexed` kernel.
#pragma once

#include <array>

#include "kernels/common/portable.hpp"

namespace tilewright::cuda::indexed {

/// Warps that share out k add their accumulators in the epilogue.
struct Tile {
  int m, n, k;
  int warps_m, warps_n, warps_k;

  [[nodiscard]] TW_FN constexpr int threads() const { return 32 * warps_m * warps_n * warps_k; }

  /// This many blocks have room for their accumulators, the loads of a k-tile, and their fragments and addresses.
  [[nodiscard]] TW_FN constexpr int resident_blocks(int parts) const {
    const int registers = ((m * n * warps_k) + ((m + n) * k)) / threads() + (parts > 1 ? 64 : 32);
    return 65536 / (round_up(registers, 8) * threads());
  }

  // A line in shared memory is padded so that ldmatrix, and the epilogue's reads, meet no bank conflicts.
  static constexpr int kOperandPadding = 8, kSumPadding = 4;

  /// One 16-bit part of an operand takes this, whichever way it lies.
  [[nodiscard]] TW_FN constexpr int part_bytes(int rows) const {
    return 2 * ((rows * k) + (kOperandPadding * greater(rows, k)));
  }
  [[nodiscard]] TW_FN constexpr int sums_bytes() const { return 4 * ((m * n) + (kSumPadding * greater(m, n))); }
  [[nodiscard]] TW_FN constexpr int tables_bytes() const { return (20 * (m + n)) + (16 * k); }

  /// The sums take the operands' place after the mainloop.
  [[nodiscard]] TW_FN constexpr int shared_bytes(int parts) const {
    return tables_bytes() + greater(parts * (part_bytes(m) + part_bytes(n)), warps_k * sums_bytes());
  }
};

inline constexpr std::array kTiles = std::to_array<Tile>({
    {32, 32, 32, 2, 2, 1},
    {32, 32, 64, 2, 2, 2},
    {32, 32, 128, 2, 2, 2},
    {16, 16, 128, 1, 1, 4},
    {16, 64, 64, 1, 4, 1},
    {64, 16, 64, 4, 1, 1},
    {128, 32, 32, 4, 1, 1},
    {64, 64, 32, 2, 2, 1},
    {64, 64, 16, 2, 2, 1},
    {128, 128, 32, 4, 2, 1},
});

}  // namespace tilewright::cuda::indexed
