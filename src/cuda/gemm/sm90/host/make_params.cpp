#include "cuda/gemm/sm90/host/make_params.hpp"

#include <algorithm>
#include <bit>

#include "cuda/gemm/host/tensor_map.hpp"
#include "cuda/gemm/host/tma_operand.hpp"

namespace tilewright::cuda::sm90 {
namespace {

TmaOperand activations_operand(const GemmProblem& problem, const ProblemKey& key, const TmaTiling& tiling) {
  if (key.conv) return im2col_operand(problem, tiling);
  if (key.grouped()) return grouped_rows_operand(problem, tiling);
  return key.x_transposed ? transposed_operand(problem, problem.a, problem.m, tiling)
                          : k_major_operand(problem, problem.a, problem.m, tiling);
}

TmaOperand weights_operand(const GemmProblem& problem, const ProblemKey& key, const TmaTiling& tiling, bool joins_gates,
                           bool rounds_input) {
  if (key.conv) return filter_operand(problem, tiling);
  if (rounds_input) return packed_fp8_operand(problem, tiling);
  if (key.packed) return packed_operand(problem, tiling);
  if (joins_gates) return gated_operand(problem, tiling);
  return key.w_transposed ? transposed_operand(problem, problem.w, problem.n, tiling)
                          : k_major_operand(problem, problem.w, problem.n, tiling);
}

/// The first CTAs cover raster groups, so they share rows of A across a group, and rows of B down it.
void share_prefetching(Params& params, const DerivedSizes& sizes, int k_tiles) {
  const int64_t down = params.scheduler.group_rows.value;
  const int64_t across = std::clamp<int64_t>(params.scheduler.clusters / down, 1, sizes.cluster_tiles_n);
  for (const auto& [operand, sharers] : {std::pair{&params.loaders.a, across}, {&params.loaders.b, down}}) {
    operand->prefetch_stride = static_cast<int>(std::bit_floor(static_cast<uint64_t>(sharers)));
    operand->prefetch_k_tiles = k_tiles;
  }
}

bool holds_pairs(const MatrixRef& matrix, int cols) {
  return is_aligned(matrix.data, 2 * size_of(matrix.dtype)) &&
         ((matrix.row_stride | matrix.batch_stride | cols) & 1) == 0;
}

void encode_output_maps(OutputParams& output, int64_t batch, const DerivedSizes& sizes) {
  const Tile& tile = sizes.tile;
  const MatrixRef& out = output.epilogue.out;
  const int subtile_cols = (tile.swap_ab() ? 16 : tile.subtile_n()) / (output.gated ? 2 : 1);
  MapShape map{.data = out.data,
               .dtype = out.dtype,
               .extents = {output.cols, output.rows, 1, batch},
               .strides = {1, out.row_stride, 0, out.batch_stride},
               .box = {subtile_cols, tile.swap_ab() ? tile.subtile_n() : 16, 1, 1},
               .swizzle_bytes = 2 * subtile_cols};
  output.map = encode_tiled(map);
  // Where a tile's last subtile overhangs it, a map must stop the store. The output's own edge does so for the last
  // tile.
  if (sizes.tile_n % tile.subtile_n() == 0) return;
  output.clipped_tiles = ((tile.swap_ab() ? output.rows : output.cols) - 1) / output.tile_span;
  if (output.clipped_tiles == 0) return;
  const int along_n = tile.swap_ab() ? 1 : 0;
  map.extents[along_n] = output.tile_span;
  map.extents[2] = output.clipped_tiles;
  map.strides[2] = output.tile_span * map.strides[along_n];
  output.tile_map = encode_tiled(map);
}

OutputParams output_params(const GemmProblem& problem, const ProblemKey& key, const DerivedSizes& sizes,
                           float* partials) {
  OutputParams output{
      .epilogue = problem.epilogue, .rows = static_cast<int>(problem.m), .moments = problem.output_moments};
  if (sizes.uses_workspace_split_k) {
    output.epilogue = {
        .out = {.data = partials, .batch_stride = problem.m * problem.n, .row_stride = problem.n, .col_stride = 1}};
  }
  output.gated = is_gated(output.epilogue.activation);
  output.cols = static_cast<int>(output.gated ? problem.n / 2 : problem.n);
  output.tile_span = sizes.tile_n / (output.gated && !sizes.tile.swap_ab() ? 2 : 1);
  output.paired = holds_pairs(output.epilogue.out, output.cols);
  output.residual_paired = holds_pairs(output.epilogue.residual, output.cols);
  output.by_tma = key.stores_by_tma(sizes.tile, sizes.uses_workspace_split_k);
  output.fast_store = output.by_tma ? key.allows_fast_store(sizes.tile.packed())
                                    : key.stores_directly(sizes.tile, sizes.uses_workspace_split_k);
  if (output.by_tma) encode_output_maps(output, problem.batch, sizes);
  return output;
}

PackedScales packed_scales(const GemmProblem& problem, const ProblemKey& key, const DerivedSizes& sizes) {
  const PackedRef& packed = problem.packed;
  const auto block_pitch = static_cast<int>(ceil_div(packed.k, kScaleBlock));
  const int span = key.group_span > 0 ? key.group_span : kScaleBlock;
  return {.blocks = packed.block_scales,
          .block_pitch = block_pitch,
          .last_block = static_cast<int>((ceil_div(packed.n, kScaleBlock) * block_pitch) - 1),
          .weight_rows = static_cast<int>(packed.n),
          .k = static_cast<int>(packed.k),
          .last_stored_row = static_cast<int>((fragments::row_blocks(packed.n, packed.gated) * fragments::kBlock) - 1),
          .gated = packed.gated,
          .row_max_scales = problem.weight_exceeds_input_type() ? packed.row_max_scales : nullptr,
          .words_offset = sizes.b_bytes + sizes.a_bytes,
          .groups_per_k_tile = sizes.groups_per_k_tile,
          .changes_units = key.block_scaled || key.group_span > 0,
          .rounds = key.rounds_weights(sizes.tile),
          .k_tile_mask = ceil_div(span, sizes.tile_k) - 1,
          .expert_bytes = packed.expert_bytes};
}

MainloopParams mainloop_params(const GemmProblem& problem, const ProblemKey& key, const DerivedSizes& sizes) {
  const bool swap_ab = sizes.tile.swap_ab();
  return {.type = key.type,
          .format = key.format,
          .a_transposed = swap_ab ? key.w_transposed : key.x_transposed,
          .b_transposed = swap_ab ? key.x_transposed : key.w_transposed,
          .short_k_tile_period =
              key.skips_half_k_tiles(sizes.tile, sizes.tile_n) ? static_cast<int>(sizes.k_tiles_per_tap) : 0,
          .packed_codes = key.packed,
          .packed = sizes.tile.packed() ? packed_scales(problem, key, sizes) : PackedScales{}};
}

BlockScaleOperand block_scale_operand(const MatrixRef& scales, int64_t rows, int rows_per_scale, bool gated) {
  return {.data = static_cast<const float*>(scales.data),
          .k_stride = scales.col_stride,
          .batch_stride = scales.batch_stride,
          .row_stride = static_cast<int>(scales.row_stride),
          .row_shift = std::countr_zero(static_cast<unsigned>(rows_per_scale)),
          .rows = static_cast<int>(rows),
          .gated = gated};
}

}  // namespace

Params make_params(GemmProblem problem, const ProblemKey& key, const KernelConfig& config, const DerivedSizes& sizes,
                   std::byte* workspace) {
  const bool swap_ab = sizes.tile.swap_ab();
  const split::Shape split_b = sizes.split_b(key);
  if (key.bf16x6) problem.a.dtype = problem.w.dtype = kUnroundedF32;
  Params params{.output = output_params(problem, key, sizes, reinterpret_cast<float*>(workspace + split_b.bytes())),
                .scheduler = scheduler_params(config, key, sizes),
                .cluster = config.cluster(),
                .pipeline = {config.stages, sizes.stage_bytes, config.pdl_distance},
                .mainloop = mainloop_params(problem, key, sizes),
                .tile_n = sizes.tile_n};
  LoaderParams& loaders = params.loaders;
  const TmaTiling a_tiling{
      .rows = sizes.tile.m, .parts = config.cluster_n, .tile_k = sizes.tile_k, .k_atoms = sizes.tile.k_atoms()};
  const TmaTiling b_tiling{
      .rows = sizes.tile_n, .parts = config.cluster_m, .tile_k = sizes.tile_k, .k_atoms = sizes.tile.k_atoms()};
  TmaOperand& weights = swap_ab ? loaders.a : loaders.b;
  // Narrow tiles overlap the previous kernel, and their prefetches are slower if L2 fetches ahead. Wider ones write so
  // much that they are slower if dense weights are the first to leave L2.
  const bool is_narrow = sizes.tile.n < 64;
  const auto operand_of = [&](bool is_weights, TmaTiling tiling) {
    tiling.fetches_ahead = is_weights && config.streamed == 1 && !is_narrow;
    return is_weights ? weights_operand(problem, key, tiling, params.output.gated, sizes.rounds_input)
                      : activations_operand(problem, key, tiling);
  };
  loaders.a = operand_of(swap_ab, a_tiling);
  loaders.b = key.bf16x6 ? split_parts_operand(split_b, workspace, b_tiling) : operand_of(!swap_ab, b_tiling);
  loaders.a.offset = sizes.b_bytes;
  if (key.group_span > 0) {
    loaders.group_words = group_words_operand(problem, a_tiling, params.mainloop.packed.words_offset);
  }
  if (sizes.tile.block_scaled()) {
    (swap_ab ? loaders.b_scales : loaders.a_scales) = block_scale_operand(problem.a_block_scales, problem.m, 1, false);
    (swap_ab ? loaders.a_scales : loaders.b_scales) =
        block_scale_operand(problem.w_block_scales, problem.n, kScaleBlock, params.output.gated);
  }
  loaders.im2col = im2col_params(problem, sizes.k_tiles_per_tap);
  if (key.grouped()) {
    params.scheduler.token_tiles = reinterpret_cast<const TokenTiles*>(workspace);
    loaders.gather = {.data = static_cast<const uint8_t*>(problem.a.data),
                      .sources = problem.groups.sources,
                      .pitch_chunks = static_cast<uint32_t>(problem.a.row_stride * size_of(key.type) / kChunkBytes),
                      .row_bytes = static_cast<int>(problem.k * size_of(key.type))};
  }
  if (config.streamed == 1) {
    if (is_narrow || key.packed || key.grouped()) weights.policy = kEvictFirst;
    weights.prefetch_k_tiles = config.prefetch;
  } else {
    share_prefetching(params, sizes, config.prefetch);
  }
  return params;
}

}  // namespace tilewright::cuda::sm90
