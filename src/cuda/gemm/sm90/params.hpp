// The argument of every Hopper GEMM kernel.
#pragma once

#include "cuda/gemm/scheduler/persistent.hpp"
#include "kernels/epilogue/stock.hpp"

namespace tilewright::hopper {

/// A CUtensorMap, without the driver's header.
struct alignas(64) TensorMap {
  uint64_t words[16];
};

// L2 policies. The one that `createpolicy` makes for normal eviction is not this one, and nearly halves L2's
// throughput.
inline constexpr uint64_t kEvictNormal = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

struct Coordinates {
  int x = 0, y = 0, z = 0, w = 0;
};

/// A box's coordinates are a linear function of its tile, slice, batch entry, step and filter tap. So one loader
/// serves plain, transposed, gated, packed and filter operands, and only these tables differ.
struct OperandLoad {
  TensorMap map;
  TensorMap edge_map;  ///< TMA is slow to fill rows past the edge, so the last slice has a shorter box
  uint64_t policy = kEvictNormal;
  Coordinates per_tile, per_slice, per_batch, per_step;
  int z_per_tap = 0;
  int boxes = 1;  ///< in one step, 64 elements apart along x
  int box_pitch = 0;
  int slice_pitch = 0;                  ///< blocks that share a tile each load one slice of it for all
  int offset = 0;                       ///< of the tile in a stage
  int edge_y = INT32_MAX;               ///< where the last slice starts; slices beyond it load it again
  int slice_bytes = 0, edge_bytes = 0;  ///< that one step brings
  int prefetch_steps = 0;               ///< brought to L2 while the previous kernel ends
  int prefetch_stride = 1;              ///< a power of two: blocks that load the same tile take its steps in turn
  bool transposed = false;
  bool pixels = false;  ///< an im2col map: y counts output pixels
};

/// How steps walk a convolution's filter. A matrix product is one tap.
struct Im2colParams {
  FastDivmod tap_steps, filter_width, out_width, out_height;
  int pad_left = 0, pad_top = 0;
  int stride_w = 1, stride_h = 1;
  int dilation_w = 1, dilation_h = 1;
};

struct OutputParams {
  TensorMap map;       ///< valid if `by_tma`
  TensorMap tile_map;  ///< clips at the end of a tile, whose index is its third axis
  EpilogueParams epilogue;
  int rows = 0, cols = 0;
  int span = 0;           ///< of a tile, in the output's rows or columns
  int clipped_tiles = 0;  ///< how many along Q are stored through `tile_map`
  float unit = 1.0F;      ///< the power of two that decoding left out of the weights
  bool by_tma = false;
  bool fast_store = false;       ///< by TMA, with no residual and at most a short activation
  bool paired = false;           ///< two neighbouring columns are one aligned access
  bool residual_paired = false;  ///< the same, and bf16 or fp16
};

struct BlockScales {
  const float* data = nullptr;
  int pitch = 0;
};

struct Params {
  OperandLoad loads[2];  ///< P, then Q
  OutputParams output;
  Schedule schedule;
  Im2colParams taps;
  BlockScales block_scales;
  int p_extent = 0, q_extent = 0;
  int width = 0;  ///< as much of the tile's as is used
  int stages = 0;
  int stage_bytes = 0;
  int pdl_trigger_distance = 0;  ///< the next kernel is admitted this long before the last load
  DType type = DType::bf16;
  WeightFormat format = WeightFormat::fp8;
};

}  // namespace tilewright::hopper
