// What a scheduler hands to the other parts of a kernel.
#pragma once

namespace tilewright::cuda {

/// One tile of the output, and the CTA's share of its k. M and N are the MMA's axes.
struct WorkTile {
  int m_tile, n_tile;    ///< These count tiles. They lie past the edge where a cluster overhangs it.
  int m_begin, n_begin;  ///< These are the tile's first rows of A and of B.
  int m_end, n_end;      ///< Rows from these on do not belong to the tile's problem.
  int batch;             ///< It selects the operands' matrices, the weight's among them.
  int out_batch;         ///< It selects the output's matrix. Each split of k through the workspace has a batch of them.
  int k_tile_begin, k_tiles;
};

}  // namespace tilewright::cuda
