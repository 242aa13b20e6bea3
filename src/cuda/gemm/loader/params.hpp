// The tables that drive the TMA loaders.
#pragma once

#include "kernels/common/fast_divmod.hpp"

namespace tilewright::cuda {

/// This is a CUtensorMap, without the driver's header.
struct alignas(64) TensorMap {
  uint64_t words[16];
};

// These L2 policies are constants, because the one that `createpolicy` makes for normal eviction nearly halves L2's
// throughput.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

/// The MMA computes A times B transposed. A has the tile's rows along M, and B those along N.
enum class MmaOperand : unsigned char { a, b };

struct Coordinates {
  int x = 0, y = 0, z = 0, w = 0;
};

/// A box's coordinates are a linear function of its tile, multicast part, batch entry, k-tile and filter tap. So one
/// loader serves plain, transposed, gated, packed and filter operands, and only these tables differ.
///
/// CTAs that share a tile each load one part of it, and multicast that to the others.
struct TmaOperand {
  TensorMap map;
  TensorMap edge_map;  ///< TMA is slow to fill rows past the edge, so the last part has a shorter box.
  uint64_t policy = kEvictNormal;
  Coordinates per_tile, per_part, per_batch, per_k_tile, per_box;
  int z_per_tap = 0;
  int boxes = 1;                       ///< A k-tile has this many.
  int box_pitch = 0, part_pitch = 0;   ///< These are distances in shared memory.
  int offset = 0;                      ///< The operand starts this many bytes into a stage.
  int edge_y = INT32_MAX;              ///< The last part starts here. Parts beyond it load it again.
  int part_bytes = 0, edge_bytes = 0;  ///< One k-tile brings this much of an ordinary part, and of the last.
  int prefetch_k_tiles = 0;            ///< This many go to L2 while the previous kernel ends.
  int prefetch_stride = 1;             ///< CTAs that load the same tile take turns, and this power of two counts them.
};

/// How k-tiles walk a convolution's filter. A matrix product is a filter of one tap.
struct Im2colParams {
  FastDivmod k_tiles_per_tap, filter_width, filter_height, out_width, out_height, out_depth;
  int pad_left = 0, pad_top = 0, pad_front = 0;
  int stride_w = 1, stride_h = 1, stride_d = 1;
  int dilation_w = 1, dilation_h = 1, dilation_d = 1;
  int axes = 0;  ///< It is 2 or 3 if the activations' map is an im2col one.
};

/// The words of a packed weight's affine groups, as (word of a row block, group, row block, expert).
struct GroupWordsOperand {
  TensorMap map;
  int bytes = 0;   ///< A k-tile brings this many. It is 0 for other formats.
  int offset = 0;  ///< They start this far into a stage.
  int tile_k = 0;
  int span_shift = 0;  ///< A word covers 2^span_shift of k.
};

/// The scale of a row for k-tile t is data[(row >> row_shift) * row_stride + t * k_stride], after that of its batch
/// entry.
struct BlockScaleOperand {
  const float* data = nullptr;
  int64_t k_stride = 0, batch_stride = 0;
  int row_stride = 0, row_shift = 0;
  int rows = 0;
  bool gated = false;  ///< The tile's rows are interleaved as gating.hpp says.
};

/// Row i of the product reads row sources[i] of `data`.
struct GatherOperand {
  const uint8_t* data = nullptr;
  const int32_t* sources = nullptr;
  uint32_t pitch_chunks = 0;  ///< Rows lie this many times 16 bytes apart.
  int row_bytes = 0;
};

struct LoaderParams {
  TmaOperand a, b;
  GroupWordsOperand group_words;
  BlockScaleOperand a_scales, b_scales;
  Im2colParams im2col;
  GatherOperand gather;
};

}  // namespace tilewright::cuda
