#include "cuda/gemm/sm90/host/make_params.hpp"

#include <algorithm>
#include <bit>

#include "cuda/gemm/host/tensor_map.hpp"

namespace tilewright::hopper {
namespace {

/// Fills in one operand's load.
class LoadBinder {
 public:
  /// `slices` blocks share a tile of `rows` rows.
  LoadBinder(OperandLoad& load, const GemmProblem& problem, const DerivedSizes& layout, int rows, int slices)
      : load_(load), problem_(problem), layout_(layout), rows_(rows), slices_(slices) {
    load.slice_bytes = load.slice_pitch = rows / slices * kRowBytes;
  }

  void k_major(const MatrixRef& matrix, int64_t extent) {
    load_.per_batch.z = batches(matrix) > 1 ? 1 : 0;
    load_.boxes = layout_.tile.depth();
    load_.box_pitch = rows_ * kRowBytes;
    walk_rows(extent, encode_boxes,
              {.data = matrix.data,
               .dtype = matrix.dtype,
               .extents = {problem_.k, extent, batches(matrix), 1},
               .strides = {1, matrix.row_stride, matrix.batch_stride, 0}});
  }

  void transposed(const MatrixRef& matrix, int64_t extent) {
    const int slice_k = layout_.step_k / slices_;
    load_.transposed = true;
    load_.per_tile.x = rows_;
    load_.per_slice.y = slice_k;
    load_.per_step.y = layout_.step_k;
    load_.per_batch.z = batches(matrix) > 1 ? 1 : 0;
    load_.boxes = rows_ / kBlockRows;
    load_.box_pitch = kBlockBytes;
    load_.slice_pitch = slice_k * kRowBytes;
    load_.edge_map = load_.map = encode_boxes({.data = matrix.data,
                                               .dtype = matrix.dtype,
                                               .extents = {extent, problem_.k, batches(matrix), 1},
                                               .strides = {1, matrix.col_stride, matrix.batch_stride, 0},
                                               .box = {kBlockRows, slice_k, 1, 1}});
  }

  /// The map alternates gate and up rows in eights, so the weight needs no repacking.
  void gated_weights() {
    const MatrixRef& w = problem_.w;
    const int64_t half = problem_.n / 2;
    load_.per_tile.w = rows_ / 16;
    load_.per_slice.w = rows_ / 16 / slices_;
    load_.per_step.x = layout_.step_k;
    load_.edge_map = load_.map = encode_boxes({.data = w.data,
                                               .dtype = w.dtype,
                                               .extents = {problem_.k, 8, 2, half / 8},
                                               .strides = {1, w.row_stride, half * w.row_stride, 8 * w.row_stride},
                                               .box = {row_elements(), 8, 2, load_.per_slice.w}});
  }

  /// Blocks are copied as they lie, in lines of 128 bytes.
  void packed_weights() {
    const PackedRef& packed = problem_.packed;
    const int lines = fragments::block_bytes(packed.format) / kRowBytes;
    const int64_t row_lines = lines * ceil_div(packed.k, fragments::kBlock);
    load_.per_tile.z = rows_ / kBlockRows;
    load_.per_slice.z = load_.per_tile.z / slices_;
    load_.per_step.y = lines * layout_.tile.depth();
    load_.slice_bytes = load_.slice_pitch = layout_.p_bytes / slices_;
    load_.edge_map = load_.map =
        encode_boxes({.data = packed.codes,
                      .extents = {kRowBytes, row_lines, fragments::row_blocks(packed.n, packed.gated), 1},
                      .strides = {1, kRowBytes, row_lines * kRowBytes, 0},
                      .box = {kRowBytes, load_.per_step.y, load_.per_slice.z, 1},
                      .swizzle_bytes = 16});
  }

  /// Taps have an axis of their own, so that a short last step reads zeros and not the next tap.
  void filters() {
    const MatrixRef& w = problem_.w;
    const int64_t channels = problem_.conv.channels;
    load_.z_per_tap = 1;
    load_.per_batch.w = batches(w) > 1 ? 1 : 0;
    walk_rows(problem_.n, encode_boxes,
              {.data = w.data,
               .dtype = w.dtype,
               .extents = {channels, problem_.n, problem_.k / channels, batches(w)},
               .strides = {1, w.row_stride, channels, w.batch_stride}});
  }

  void pixels() {
    const ConvGeometry& conv = problem_.conv;
    load_.pixels = true;
    load_.per_batch.x = conv.channels;
    walk_rows(problem_.m, [&](const MapShape& shape) { return encode_pixels(shape, conv); },
              {.data = problem_.a.data,
               .dtype = problem_.a.dtype,
               .extents = {conv.channels * problem_.batch, conv.width, conv.height, conv.images},
               .strides = {1, conv.pixel_stride, conv.row_stride, conv.image_stride}});
  }

 private:
  [[nodiscard]] int row_elements() const { return layout_.step_k / layout_.tile.depth(); }
  [[nodiscard]] int64_t batches(const MatrixRef& matrix) const { return matrix.batch_stride == 0 ? 1 : problem_.batch; }

  /// For operands whose tiles run along y and whose steps run along x. This fills in the box of `shape`.
  template <class Encode>
  void walk_rows(int64_t extent, Encode encode, MapShape shape) {
    const int slice_rows = rows_ / slices_;
    load_.per_tile.y = rows_;
    load_.per_slice.y = slice_rows;
    load_.per_step.x = layout_.step_k;
    load_.edge_y = static_cast<int>((extent - 1) / slice_rows * slice_rows);
    const int edge_rows = static_cast<int>(extent - load_.edge_y);
    load_.slice_bytes = slice_rows * kRowBytes * load_.boxes;
    load_.edge_bytes = edge_rows * kRowBytes * load_.boxes;
    shape.box = {row_elements(), edge_rows, 1, 1};
    load_.map = load_.edge_map = encode(shape);
    shape.box[1] = slice_rows;
    if (load_.edge_y > 0 && edge_rows < slice_rows) load_.map = encode(shape);
  }

  OperandLoad& load_;
  const GemmProblem& problem_;
  const DerivedSizes& layout_;
  int rows_, slices_;
};

void bind_activations(LoadBinder binder, const GemmProblem& problem, const ProblemKey& shape) {
  if (shape.conv) return binder.pixels();
  return shape.a_transposed ? binder.transposed(problem.a, problem.m) : binder.k_major(problem.a, problem.m);
}

void bind_weights(LoadBinder binder, const GemmProblem& problem, const ProblemKey& shape, bool uses_workspace_split_k) {
  if (shape.conv) return binder.filters();
  if (shape.packed) return binder.packed_weights();
  if (shape.gated && !uses_workspace_split_k) return binder.gated_weights();
  return shape.w_transposed ? binder.transposed(problem.w, problem.n) : binder.k_major(problem.w, problem.n);
}

bool holds_pairs(const MatrixRef& matrix, int cols) {
  const auto pair_bytes = static_cast<uintptr_t>(2) * size_of(matrix.dtype);
  return reinterpret_cast<uintptr_t>(matrix.data) % pair_bytes == 0 &&
         ((matrix.row_stride | matrix.batch_stride | cols) & 1) == 0;
}

void bind_output(OutputParams& output, const GemmProblem& problem, const ProblemKey& shape, const DerivedSizes& layout,
                 float* partials) {
  output.rows = static_cast<int>(problem.m);
  output.cols = static_cast<int>(layout.uses_workspace_split_k ? problem.n : problem.out_cols());
  output.unit = shape.packed && shape.format == WeightFormat::nvfp4 ? 128.0F : 1.0F;
  if (layout.uses_workspace_split_k) {
    output.epilogue.out = {
        .data = partials, .batch_stride = problem.m * problem.n, .row_stride = problem.n, .col_stride = 1};
  } else {
    output.epilogue = problem.epilogue;
  }
  const MatrixRef& out = output.epilogue.out;
  output.paired = holds_pairs(out, output.cols);
  output.residual_paired = holds_pairs(output.epilogue.residual, output.cols);
  output.by_tma = shape.tma_output && !layout.uses_workspace_split_k && layout.tile.staging_bytes() > 0;
  output.fast_store = output.by_tma && shape.plain_epilogue();
  const Tile& tile = layout.tile;
  output.span = layout.width / (shape.gated && !layout.uses_workspace_split_k && !tile.swapped() ? 2 : 1);
  if (!output.by_tma) return;
  const int piece_cols = (tile.swapped() ? 16 : tile.chunk()) / (shape.gated ? 2 : 1);
  MapShape map{.data = out.data,
               .dtype = out.dtype,
               .extents = {output.cols, output.rows, 1, problem.batch},
               .strides = {1, out.row_stride, 0, out.batch_stride},
               .box = {piece_cols, tile.swapped() ? tile.chunk() : 16, 1, 1},
               .swizzle_bytes = 2 * piece_cols};
  output.map = encode_boxes(map);
  // Where a tile's last chunk overhangs, the map must stop it. The output's own edge does so for the last tile.
  if (layout.width % tile.chunk() != 0)
    output.clipped_tiles = ((tile.swapped() ? output.rows : output.cols) - 1) / output.span;
  if (output.clipped_tiles == 0) return;
  const int along_q = tile.swapped() ? 1 : 0;
  map.extents[along_q] = output.span;
  map.extents[2] = output.clipped_tiles;
  map.strides[2] = output.span * map.strides[along_q];
  output.tile_map = encode_boxes(map);
}

/// The first blocks cover bands of tiles, so they share rows of P along a band, and rows of Q across it.
void share_prefetching(Params& params, const DerivedSizes& layout, int steps) {
  const int64_t band = params.schedule.band.value;
  const std::array sharers = {std::clamp<int64_t>(params.schedule.clusters / band, 1, layout.q_units), band};
  for (int operand = 0; operand < 2; ++operand) {
    OperandLoad& load = params.loads[operand];
    load.prefetch_stride = static_cast<int>(std::bit_floor(static_cast<uint64_t>(sharers.at(operand))));
    load.prefetch_steps = load.pixels ? 0 : steps;
  }
}

Im2colParams walk_of(const GemmProblem& problem, const DerivedSizes& layout) {
  if (!problem.is_conv) return {.tap_steps = FastDivmod::of(layout.tap_steps)};
  const ConvGeometry& conv = problem.conv;
  return {.tap_steps = FastDivmod::of(layout.tap_steps),
          .filter_width = FastDivmod::of(conv.filter_width),
          .out_width = FastDivmod::of(conv.out_width),
          .out_height = FastDivmod::of(conv.out_height),
          .pad_left = conv.pad_left,
          .pad_top = conv.pad_top,
          .stride_w = conv.stride_w,
          .stride_h = conv.stride_h,
          .dilation_w = conv.dilation_w,
          .dilation_h = conv.dilation_h};
}

}  // namespace

Params bind(const GemmProblem& problem, const ProblemKey& shape, const KernelConfig& choice, float* partials) {
  const DerivedSizes layout(shape, choice);
  const bool swapped = layout.tile.swapped();
  Params params{.schedule = schedule_of(choice, shape),
                .taps = walk_of(problem, layout),
                .p_extent = static_cast<int>(layout.p_extent),
                .q_extent = static_cast<int>(layout.q_extent),
                .width = layout.width,
                .stages = choice.stages,
                .stage_bytes = layout.stage_bytes,
                .pdl_trigger_distance = choice.lead,
                .type = shape.type,
                .format = shape.format};
  const LoadBinder p(params.loads[0], problem, layout, layout.tile.rows, choice.cluster_q);
  const LoadBinder q(params.loads[1], problem, layout, layout.width, choice.cluster_p);
  params.loads[0].offset = layout.q_bytes;
  bind_activations(swapped ? q : p, problem, shape);
  OperandLoad& weights = params.loads[swapped ? 0 : 1];
  bind_weights(swapped ? p : q, problem, shape, layout.uses_workspace_split_k);
  if (choice.streams == 1) {
    weights.policy = kEvictFirst;
    weights.prefetch_steps = choice.prefetch;
  } else {
    share_prefetching(params, layout, choice.prefetch);
  }
  if (shape.packed) {
    params.block_scales = {problem.packed.block_scales, static_cast<int>(ceil_div(problem.k, kScaleBlock))};
  }
  bind_output(params.output, problem, shape, layout, partials);
  return params;
}

}  // namespace tilewright::hopper
