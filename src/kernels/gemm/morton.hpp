// Morton (Z) order of tiles, which keeps blocks that run together on the same rows and columns.
#pragma once

#include "kernels/common/portable.hpp"

namespace tilewright {

struct TileIndex {
  uint32_t row, col;
};

/// A grid of tiles, padded to 2^row_bits by 2^col_bits.
struct MortonGrid {
  uint32_t rows = 0, cols = 0;
  int32_t row_bits = 0, col_bits = 0;
};

TW_FN constexpr int32_t bits_to_count(int64_t count) {
  int32_t bits = 0;
  while ((int64_t{1} << bits) < count) ++bits;
  return bits;
}

TW_FN constexpr MortonGrid morton_grid(int64_t rows, int64_t cols) {
  return {static_cast<uint32_t>(rows), static_cast<uint32_t>(cols), bits_to_count(rows), bits_to_count(cols)};
}

TW_FN constexpr uint32_t even_bits(uint32_t index) {
  index &= 0x55555555U;
  index = (index | (index >> 1)) & 0x33333333U;
  index = (index | (index >> 2)) & 0x0F0F0F0FU;
  index = (index | (index >> 4)) & 0x00FF00FFU;
  return (index | (index >> 8)) & 0xFFFFU;
}

TW_FN constexpr TileIndex square_morton(uint32_t index) { return {even_bits(index >> 1), even_bits(index)}; }

/// Z-ordered squares, one after another along the longer axis. The tile may lie in the padding.
TW_FN constexpr TileIndex morton_tile(MortonGrid grid, uint64_t index) {
  const int32_t side_bits = lesser(grid.row_bits, grid.col_bits);
  const uint64_t square = index >> (2 * side_bits);
  const TileIndex tile = square_morton(static_cast<uint32_t>(index - (square << (2 * side_bits))));
  const auto shift = static_cast<uint32_t>(square << side_bits);
  return grid.row_bits > grid.col_bits ? TileIndex{tile.row + shift, tile.col} : TileIndex{tile.row, tile.col + shift};
}

}  // namespace tilewright
