// The argument of the sm_90 GEMM kernels. Each part of a kernel has a section of its own.
#pragma once

#include "cuda/gemm/loader/params.hpp"
#include "cuda/gemm/pipeline_params.hpp"
#include "cuda/gemm/scheduler/persistent.hpp"
#include "kernels/epilogue/params.hpp"
#include "kernels/formats/layout.hpp"
#include "kernels/group_norm/params.hpp"

namespace tilewright::cuda::sm90 {

/// The scales of a packed weight that its dequantizer cannot fold into the operand.
struct PackedScales {
  const float* blocks = nullptr;  ///< If present, there is one for each 128 x 128.
  int block_pitch = 0, last_block = 0;
  int weight_rows = 0, k = 0;
  int last_stored_row = 0;
  bool gated = false;                       ///< The tile's rows are interleaved as gating.hpp says.
  const uint8_t* row_max_scales = nullptr;  ///< These are present only if the format exceeds the input type's range.
  int words_offset = 0;                     ///< The words of affine groups start this far into a stage.
  int groups_per_k_tile = 1;
  bool changes_units = false;  ///< The weight has blocks or affine groups.
  bool rounds = false;         ///< The scales of affine groups are multiplied into the weights instead.
  int k_tile_mask = 0;         ///< A group or a block starts with each k-tile whose index has none of these bits.
  int64_t expert_bytes = 0;

  [[nodiscard]] TW_FN PackedScales of_expert(int expert) const {
    PackedScales scales = *this;
    scales.blocks = advanced(blocks, expert * expert_bytes);
    scales.row_max_scales = advanced(row_max_scales, expert * expert_bytes);
    return scales;
  }
};

struct MainloopParams {
  DType type = DType::bf16;
  WeightFormat format = WeightFormat::fp8;
  bool a_transposed = false, b_transposed = false;
  int short_k_tile_period = 0;  ///< Unless it is 0, the last of each so many k-tiles has zeros in its second half.
  bool packed_codes = false;    ///< The weight is packed. An FP8 mainloop then multiplies its codes as they lie.
  PackedScales packed;
};

struct OutputParams {
  TensorMap map;       ///< It is valid if `by_tma` is set.
  TensorMap tile_map;  ///< This one clips at the end of a tile, whose index along N is its third axis.
  EpilogueParams epilogue;
  int rows = 0, cols = 0;
  int tile_span = 0;      ///< Along N, a tile has this many of the output's rows or columns.
  int clipped_tiles = 0;  ///< The first tiles along N are stored through `tile_map`.
  bool gated = false;
  bool by_tma = false;
  bool fast_store = false;       ///< The store has no residual. It is direct, or by TMA after a cheap activation.
  bool paired = false;           ///< Two neighbouring columns of the output are one aligned access.
  bool residual_paired = false;  ///< The same holds for the residual.
  moments::Moments* moments = nullptr;
};

template <class SchedulerParams>
struct BasicParams {
  LoaderParams loaders;
  OutputParams output;
  SchedulerParams scheduler;
  ClusterShape cluster;
  PipelineParams pipeline;
  MainloopParams mainloop;
  int tile_n = 0;  ///< The launch uses this many of its tile's rows of B.
};

using Params = BasicParams<PersistentScheduler::Params>;

}  // namespace tilewright::cuda::sm90
