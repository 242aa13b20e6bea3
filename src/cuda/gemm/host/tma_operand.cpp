#include "cuda/gemm/host/tma_operand.hpp"

#include <bit>

#include "cuda/gemm/host/tensor_map.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kRowBytes = 128;

/// The rows of a grouped product have no batch stride.
int64_t batches_of(const GemmProblem& problem, const MatrixRef& matrix) {
  return matrix.batch_stride == 0 ? 1 : problem.weight_batch();
}

TmaOperand blank_operand(const TmaTiling& tiling) {
  const int part_bytes = tiling.rows / tiling.parts * kRowBytes;
  return {.part_pitch = part_bytes, .part_bytes = part_bytes};
}

/// This is for operands whose tiles run along y and whose k-tiles run along x. It fills in the box of `shape`.
template <class Encode>
TmaOperand row_major_operand(int64_t extent, const TmaTiling& tiling, MapShape shape, Encode encode) {
  TmaOperand operand = blank_operand(tiling);
  const int part_rows = tiling.rows / tiling.parts;
  operand.per_tile.y = tiling.rows;
  operand.per_part.y = part_rows;
  operand.per_k_tile.x = tiling.tile_k;
  operand.boxes = tiling.k_atoms;
  operand.per_box.x = tiling.tile_k / tiling.k_atoms;
  operand.box_pitch = tiling.rows * kRowBytes;
  operand.edge_y = static_cast<int>((extent - 1) / part_rows * part_rows);
  const int edge_rows = static_cast<int>(extent - operand.edge_y);
  operand.part_bytes = part_rows * kRowBytes * operand.boxes;
  operand.edge_bytes = edge_rows * kRowBytes * operand.boxes;
  shape.fetches_ahead = tiling.fetches_ahead;
  shape.box = {tiling.tile_k / tiling.k_atoms, edge_rows, 1, 1};
  operand.map = operand.edge_map = encode(shape);
  shape.box[1] = part_rows;
  if (operand.edge_y > 0 && edge_rows < part_rows) operand.map = encode(shape);
  return operand;
}

int block_lines(const PackedRef& packed) { return fragments::block_bytes(info_of(packed.format)) / kRowBytes; }

/// The map's axes are the byte in a line of 128, the line in a row block, the row block, and the expert.
TensorMap packed_map(const GemmProblem& problem, int box_lines, int box_row_blocks) {
  const PackedRef& packed = problem.packed;
  const int64_t row_lines = block_lines(packed) * ceil_div(packed.k, fragments::kBlock);
  return encode_tiled(
      {.data = packed.codes,
       .extents = {kRowBytes, row_lines, fragments::row_blocks(packed.n, packed.gated), problem.weight_batch()},
       .strides = {1, kRowBytes, row_lines * kRowBytes, packed.expert_bytes},
       .box = {kRowBytes, box_lines, box_row_blocks, 1},
       .swizzle_bytes = kNoSwizzle});
}

}  // namespace

TmaOperand k_major_operand(const GemmProblem& problem, const MatrixRef& matrix, int64_t extent,
                           const TmaTiling& tiling) {
  const int64_t batches = batches_of(problem, matrix);
  const MapShape shape{.data = matrix.data,
                       .dtype = matrix.dtype,
                       .extents = {problem.k, extent, batches, 1},
                       .strides = {1, matrix.row_stride, matrix.batch_stride, 0}};
  TmaOperand operand = row_major_operand(extent, tiling, shape, encode_tiled);
  operand.per_batch.z = batches > 1 ? 1 : 0;
  return operand;
}

TmaOperand grouped_rows_operand(const GemmProblem& problem, const TmaTiling& tiling) {
  TmaOperand operand = row_major_operand(tiling.rows, tiling,
                                         {.data = problem.a.data,
                                          .dtype = problem.a.dtype,
                                          .extents = {problem.k, problem.a_rows(), 1, 1},
                                          .strides = {1, problem.a.row_stride, 0, 0}},
                                         encode_tiled);
  operand.per_tile.y = 1;
  operand.edge_y = INT32_MAX;
  return operand;
}

TmaOperand transposed_operand(const GemmProblem& problem, const MatrixRef& matrix, int64_t extent,
                              const TmaTiling& tiling) {
  const int64_t batches = batches_of(problem, matrix);
  const int part_k = tiling.tile_k / tiling.parts;
  const int box_rows = kRowBytes / size_of(matrix.dtype);
  TmaOperand operand = blank_operand(tiling);
  operand.per_tile.x = tiling.rows;
  operand.per_part.y = part_k;
  operand.per_k_tile.y = tiling.tile_k;
  operand.per_batch.z = batches > 1 ? 1 : 0;
  // TMA is slow to fill a box past the edge, and no output needs it.
  operand.boxes = static_cast<int>(lesser<int64_t>(tiling.rows / box_rows, ceil_div(extent, box_rows)));
  operand.part_bytes = operand.boxes * part_k * kRowBytes;
  operand.per_box.x = box_rows;
  operand.box_pitch = box_rows * kRowBytes;
  operand.part_pitch = part_k * kRowBytes;
  operand.edge_map = operand.map = encode_tiled({.data = matrix.data,
                                                 .dtype = matrix.dtype,
                                                 .extents = {extent, problem.k, batches, 1},
                                                 .strides = {1, matrix.col_stride, matrix.batch_stride, 0},
                                                 .box = {box_rows, part_k, 1, 1}});
  return operand;
}

TmaOperand gated_operand(const GemmProblem& problem, const TmaTiling& tiling) {
  const MatrixRef& w = problem.w;
  const int64_t middle = problem.n / 2;
  TmaOperand operand = blank_operand(tiling);
  operand.per_tile.w = tiling.rows / gating::kPair;
  operand.per_part.w = operand.per_tile.w / tiling.parts;
  operand.per_k_tile.x = tiling.tile_k;
  // The map has no axis left for experts, so they follow each other along that of the runs.
  const int64_t batches = batches_of(problem, w);
  operand.per_batch.w = batches > 1 ? static_cast<int>(w.batch_stride / (gating::kRows * w.row_stride)) : 0;
  operand.edge_map = operand.map = encode_tiled(
      {.data = w.data,
       .dtype = w.dtype,
       .extents = {problem.k, gating::kRows, 2, ((batches - 1) * operand.per_batch.w) + (middle / gating::kRows)},
       .strides = {1, w.row_stride, middle * w.row_stride, gating::kRows * w.row_stride},
       .box = {tiling.tile_k, gating::kRows, 2, operand.per_part.w},
       .fetches_ahead = tiling.fetches_ahead});
  return operand;
}

TmaOperand packed_operand(const GemmProblem& problem, const TmaTiling& tiling) {
  const PackedRef& packed = problem.packed;
  TmaOperand operand;
  operand.per_batch.w = 1;
  operand.per_tile.z = tiling.rows / fragments::kBlock;
  operand.per_part.z = operand.per_tile.z / tiling.parts;
  operand.per_k_tile.y = block_lines(packed) * tiling.tile_k / fragments::kBlock;
  operand.part_bytes = operand.part_pitch = operand.per_part.z * operand.per_k_tile.y * kRowBytes;
  operand.edge_map = operand.map = packed_map(problem, operand.per_k_tile.y, operand.per_part.z);
  return operand;
}

TmaOperand packed_fp8_operand(const GemmProblem& problem, const TmaTiling& tiling) {
  const PackedRef& packed = problem.packed;
  TmaOperand operand = blank_operand(tiling);
  operand.per_batch.w = 1;
  operand.per_tile.z = tiling.rows / fragments::kBlock;
  operand.per_part.y = operand.per_box.y = block_lines(packed);
  operand.per_k_tile.y = 2 * block_lines(packed);
  operand.boxes = 2 / tiling.parts;
  operand.box_pitch = tiling.rows * fragments::kLineBytes;
  operand.edge_map = operand.map = packed_map(problem, block_lines(packed), operand.per_tile.z);
  return operand;
}

GroupWordsOperand group_words_operand(const GemmProblem& problem, const TmaTiling& tiling, int offset) {
  const PackedRef& packed = problem.packed;
  constexpr int kEntryBytes = 4 * fragments::kBlock;
  const int64_t entries = round_up(packed.k, kScaleBlock) / packed.group_span;
  const int per_k_tile = ceil_div(tiling.tile_k, packed.group_span);
  const int row_blocks = tiling.rows / fragments::kBlock;
  return {.map = encode_tiled(
              {.data = packed.group_words,
               .extents = {kEntryBytes, entries, fragments::row_blocks(packed.n, packed.gated), problem.weight_batch()},
               .strides = {1, kEntryBytes, entries * kEntryBytes, packed.expert_bytes},
               .box = {kEntryBytes, per_k_tile, row_blocks, 1},
               .swizzle_bytes = kNoSwizzle}),
          .bytes = kEntryBytes * per_k_tile * row_blocks,
          .offset = offset,
          .tile_k = tiling.tile_k,
          .span_shift = std::countr_zero(static_cast<unsigned>(packed.group_span))};
}

TmaOperand filter_operand(const GemmProblem& problem, const TmaTiling& tiling) {
  const MatrixRef& w = problem.w;
  const int64_t channels = problem.conv.channels;
  const int64_t batches = batches_of(problem, w);
  const MapShape shape{.data = w.data,
                       .dtype = w.dtype,
                       .extents = {channels, problem.n, problem.k / channels, batches},
                       .strides = {1, w.row_stride, channels, w.batch_stride}};
  TmaOperand operand = row_major_operand(problem.n, tiling, shape, encode_tiled);
  operand.z_per_tap = 1;
  operand.per_batch.w = batches > 1 ? 1 : 0;
  return operand;
}

TmaOperand split_parts_operand(const split::Shape& shape, const void* data, const TmaTiling& tiling) {
  constexpr int kLines = split::kGroupBytes / kRowBytes;
  TmaOperand operand;
  operand.per_batch.w = shape.batches > 1 ? 1 : 0;
  operand.per_tile.z = tiling.rows / split::kGroupRows;
  operand.per_part.z = operand.per_tile.z / tiling.parts;
  operand.per_k_tile.y = kLines;
  operand.part_bytes = operand.part_pitch = operand.per_part.z * split::kGroupBytes;
  operand.edge_map = operand.map =
      encode_tiled({.data = data,
                    .extents = {kRowBytes, kLines * shape.k_tiles(), shape.groups(), shape.batches},
                    .strides = {1, kRowBytes, shape.group_pitch(), shape.groups() * shape.group_pitch()},
                    .box = {kRowBytes, kLines, operand.per_part.z, 1},
                    .swizzle_bytes = kNoSwizzle});
  return operand;
}

TmaOperand im2col_operand(const GemmProblem& problem, const TmaTiling& tiling) {
  const ConvGeometry& conv = problem.conv;
  MapShape shape{.data = problem.a.data,
                 .dtype = problem.a.dtype,
                 .extents = {conv.channels * problem.conv_groups(), conv.width, conv.height, conv.depth},
                 .strides = {1, conv.pixel_stride, conv.row_stride, conv.frame_stride},
                 .rank = conv.is_3d() ? kMostMapAxes : kMapRank};
  shape.extents[shape.rank - 1] = conv.images;
  shape.strides[shape.rank - 1] = conv.image_stride;
  TmaOperand operand = row_major_operand(problem.batches_lines ? tiling.rows : problem.m, tiling, shape,
                                         [&](const MapShape& boxed) { return encode_im2col(boxed, conv); });
  if (problem.batches_lines) {
    // Every part is whole, and may read on into the next line. None starts past the last pixel.
    operand.per_batch.y = conv.out_width;
    operand.edge_y = static_cast<int>((problem.batch * problem.m) - 1);
  } else {
    operand.per_batch.x = conv.channels;
  }
  return operand;
}

Im2colParams im2col_params(const GemmProblem& problem, int64_t k_tiles_per_tap) {
  if (!problem.is_conv) return {.k_tiles_per_tap = FastDivmod::of(k_tiles_per_tap)};
  const ConvGeometry& conv = problem.conv;
  return {.k_tiles_per_tap = FastDivmod::of(k_tiles_per_tap),
          .filter_width = FastDivmod::of(conv.filter_width),
          .filter_height = FastDivmod::of(conv.filter_height),
          .out_width = FastDivmod::of(conv.out_width),
          .out_height = FastDivmod::of(conv.out_height),
          .out_depth = FastDivmod::of(conv.out_depth),
          .pad_left = conv.pad_left,
          .pad_top = conv.pad_top,
          .pad_front = conv.pad_front,
          .stride_w = conv.stride_w,
          .stride_h = conv.stride_h,
          .stride_d = conv.stride_d,
          .dilation_w = conv.dilation_w,
          .dilation_h = conv.dilation_h,
          .dilation_d = conv.dilation_d,
          .axes = conv.is_3d() ? 3 : 2};
}

}  // namespace tilewright::cuda
