// The copy of an fp32 operand in which each number is split into three bf16 parts. It lies as wgmma reads it, so TMA
// moves long runs of it: (batch entry, group of 8 rows, k-tile, part, row, k), with the 64-byte swizzle. Zeros fill the
// last group, and the last k-tile of each of a filter's taps.
#pragma once

#include "kernels/common/numeric.hpp"

namespace tilewright::cuda::split {

/// Tensor cores truncate, which costs as much accuracy as several roundings.
inline constexpr int kLeastK = 8;
inline constexpr const char* kTooShort = "so short a sum is more accurate by FMA";

inline constexpr int kParts = 3;
inline constexpr int kTileK = 32;
inline constexpr int kGroupRows = 8;
inline constexpr int kLineBytes = 2 * kTileK;
inline constexpr int kPartBytes = kGroupRows * kLineBytes;

// These are for one k-tile.
inline constexpr int kRowBytes = kParts * kLineBytes;
inline constexpr int kGroupBytes = kParts * kPartBytes;

struct Shape {
  int64_t batches = 0, rows = 0, taps = 0, tap_k = 0;

  [[nodiscard]] TW_FN int64_t groups() const { return ceil_div(rows, kGroupRows); }
  [[nodiscard]] TW_FN int64_t k_tiles() const { return taps * ceil_div(tap_k, kTileK); }
  [[nodiscard]] TW_FN int64_t group_pitch() const { return k_tiles() * kGroupBytes; }
  [[nodiscard]] TW_FN int64_t bytes() const { return batches * groups() * group_pitch(); }
};

}  // namespace tilewright::cuda::split
