// Bringing tiles of x to L2 before their blocks ask for them. L2 is coherent, so this is safe even while the previous
// kernel writes x.
#pragma once

#include "cuda/conv1d/grid.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace tilewright::conv1d {

/// The block's last warp does it.
template <int Bytes>
TW_DEVICE void prefetch_tile(const Conv1dParams& conv, const Grid& grid, unsigned block) {
  if (threadIdx.x < kTileThreads - 32 || block >= grid.blocks) return;
  const Tile tile(conv, grid, block);
  const auto* const corner =
      static_cast<const Bits<Bytes>*>(conv.x.data) + offset_of(conv.x, tile.batch, tile.channel, tile.token);
  TW_NO_UNROLL
  for (int line = static_cast<int>(threadIdx.x % 32); line < (grid.channel_last ? tile.tokens : tile.channels);
       line += 32) {
    ptx::prefetch_to_l2(corner + (line * (grid.channel_last ? conv.x.col_stride : conv.x.row_stride)),
                        (grid.channel_last ? tile.channels : tile.tokens) * Bytes);
  }
}

/// For the blocks that may start while the previous kernel ends.
template <int Bytes>
TW_DEVICE void prefetch_own_tile(const Conv1dParams& conv, const Grid& grid) {
  if (blockIdx.x < grid.wave) prefetch_tile<Bytes>(conv, grid, blockIdx.x);
}

/// Keeps memory busy while this block filters. A whole wave of tiles would not stay in L2.
template <int Bytes>
TW_DEVICE void prefetch_later_tile(const Conv1dParams& conv, const Grid& grid) {
  if (blockIdx.x >= grid.wave / 2) prefetch_tile<Bytes>(conv, grid, blockIdx.x + (grid.wave / 2));
}

}  // namespace tilewright::conv1d
