// Hopper's im2col loader and its tables, over TMA's im2col mode as the PTX manual describes it.
#include <gtest/gtest.h>

#include <map>

#include "cuda/gemm/host/tensor_map.hpp"
#include "cuda/gemm/host/tma_operand.hpp"
#include "cuda/gemm/loader/tma_im2col.cuh"
#include "kernels/conv/im2col.hpp"
#include "model/tensor.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kTileK = 64;
constexpr int kRowBytes = 128;
constexpr int64_t kZeros = -1;

/// A map's first word indexes these.
std::vector<std::pair<MapShape, ConvGeometry>> maps;

/// The offset in the image of each pixel that a load brings.
std::vector<int64_t> pixels_of(const model::Im2colLoad& load) {
  const auto& [shape, conv] = maps.at(static_cast<const TensorMap*>(load.map)->words[0]);
  const std::array lower{-conv.pad_left, -conv.pad_top, -conv.pad_front};
  const std::array steps{conv.stride_w, conv.stride_h, conv.stride_d};
  const std::array upper{upper_corner(conv.width, conv.out_width, conv.pad_left, conv.stride_w),
                         upper_corner(conv.height, conv.out_height, conv.pad_top, conv.stride_h),
                         upper_corner(conv.depth, conv.out_depth, conv.pad_front, conv.stride_d)};
  std::vector<int> at = load.start;
  const int last = shape.rank - 1;
  EXPECT_EQ(std::ssize(at), shape.rank);
  EXPECT_LT(at.back(), shape.extents[last]);
  std::vector<int64_t> pixels;
  while (std::ssize(pixels) < shape.box[1]) {
    int64_t offset = 0;
    bool is_inside = true;
    for (int axis = 0; axis <= last; ++axis) {
      const int place = at[axis] + (axis > 0 && axis < last ? load.tap_offsets[axis - 1] : 0);
      is_inside = is_inside && place >= 0 && place < shape.extents[axis];
      offset += place * shape.strides[axis];
    }
    pixels.push_back(is_inside ? offset : kZeros);
    int axis = 1;
    for (; axis < last; ++axis) {
      at[axis] += steps[axis - 1];
      if (at[axis] < shape.extents[axis] + upper[axis - 1]) break;
      at[axis] = lower[axis - 1];
    }
    if (axis == last) ++at[last];
  }
  return pixels;
}

GemmProblem random_problem(model::Random& random, bool has_depth, bool batches_lines) {
  const auto up_to = [&](int least, int most) { return static_cast<int32_t>(random.between(least, most)); };
  const int groups = batches_lines ? 1 : up_to(1, 2);
  ConvGeometry conv{.images = up_to(1, 3), .channels = groups > 1 ? kTileK : 32 * up_to(1, 5)};
  const auto draw = [&](int most, int32_t& extent, int32_t& taps, int32_t& outputs, int32_t& pad, int32_t& stride,
                        int32_t& dilation) {
    extent = up_to(5, most), taps = up_to(1, 3), pad = up_to(0, 2), stride = up_to(1, 2), dilation = up_to(1, 2);
    outputs = ((extent + pad + up_to(0, 2) - ((taps - 1) * dilation) - 1) / stride) + 1;
  };
  draw(batches_lines ? 150 : 9, conv.width, conv.filter_width, conv.out_width, conv.pad_left, conv.stride_w,
       conv.dilation_w);
  draw(6, conv.height, conv.filter_height, conv.out_height, conv.pad_top, conv.stride_h, conv.dilation_h);
  if (has_depth) draw(6, conv.depth, conv.filter_depth, conv.out_depth, conv.pad_front, conv.stride_d, conv.dilation_d);
  conv.pixel_stride = (groups * conv.channels) + 8;
  conv.row_stride = (conv.pixel_stride * conv.width) + 8;
  conv.frame_stride = (conv.row_stride * conv.height) + 8;
  conv.image_stride = (conv.frame_stride * conv.depth) + 8;
  const int64_t lines = int64_t{conv.images} * conv.out_depth * conv.out_height;
  return {.batch = batches_lines ? lines : groups,
          .m = (batches_lines ? 1 : lines) * conv.out_width,
          .a = {.dtype = DType::bf16},
          .conv = conv,
          .is_conv = true,
          .batches_lines = batches_lines};
}

int64_t expected_offset(const GemmProblem& problem, int64_t batch, int64_t row, int64_t k) {
  const ConvGeometry& conv = problem.conv;
  const im2col::Anchor anchor = im2col::anchor_of(conv, row + (problem.batches_lines ? batch * problem.m : 0));
  const im2col::Tap tap = im2col::tap_of(conv, k);
  if (!im2col::in_image(conv, anchor, tap)) return kZeros;
  return anchor.offset + im2col::offset_of(conv, tap) + (problem.batches_lines ? 0 : batch * conv.channels);
}

/// Some tiles lie past the edge, as in a cluster that overhangs it, and some start within k, as a split does.
template <int Axes>
void check_tiles(bool batches_lines, unsigned seed) {
  model::Random random(seed);
  const GemmProblem problem = random_problem(random, Axes == 3, batches_lines);
  const ConvGeometry& conv = problem.conv;
  const int parts = 1 << random.between(0, 2);
  const TmaTiling tiling{
      .rows = 32 * static_cast<int>(random.between(1, 4)), .parts = parts, .tile_k = kTileK, .k_atoms = 1};
  const int per_tap = ceil_div(conv.channels, kTileK);
  const int k_tiles = per_tap * conv.filter_depth * conv.filter_height * conv.filter_width;
  struct {
    LoaderParams loaders;
    ClusterShape cluster;
  } const params{{.b = im2col_operand(problem, tiling), .im2col = im2col_params(problem, per_tap)}, {.m = parts}};
  using Loader = TmaIm2colLoader<MmaOperand::b, Axes>;
  ASSERT_TRUE(Loader::applies(params));

  const int tiles = static_cast<int>(ceil_div(problem.m, tiling.rows)) + 1;
  for (int index = 0; index < problem.batch * tiles; ++index) {
    const WorkTile work{.n_tile = index % tiles,
                        .batch = index / tiles,
                        .k_tile_begin = static_cast<int>(random.between(0, k_tiles - 1))};
    std::vector<Loader> loaders;
    loaders.reserve(parts);
    for (int part = 0; part < parts; ++part) loaders.emplace_back(params, ClusterCoord{part, 0, 0}, work);
    for (int k_tile = work.k_tile_begin; k_tile < k_tiles; ++k_tile) {
      std::map<int64_t, int64_t> stage;
      for (Loader& loader : loaders) {
        loader.issue({});
        int64_t row = model::last_load.address / kRowBytes;
        for (const int64_t offset : pixels_of(model::last_load)) ASSERT_TRUE(stage.emplace(row++, offset).second);
      }
      ASSERT_EQ(std::ssize(stage) * kRowBytes, model::last_load.expected_bytes);
      ASSERT_LT(stage.rbegin()->first, tiling.rows);
      const int64_t first = int64_t{work.n_tile} * tiling.rows;
      const int64_t k = (int64_t{k_tile} / per_tap * conv.channels) + (int64_t{k_tile} % per_tap * kTileK);
      for (int64_t row = 0; row < lesser<int64_t>(tiling.rows, problem.m - first); ++row) {
        ASSERT_EQ(stage.at(row), expected_offset(problem, work.batch, first + row, k)) << "seed " << seed;
      }
    }
  }
}

TEST(TmaIm2col, GathersTheRowsOfTheIm2colMatrix) {
  for (unsigned seed = 0; seed < 60; ++seed) {
    check_tiles<2>(/*batches_lines=*/seed % 2 == 1, seed);
    check_tiles<3>(/*batches_lines=*/seed % 6 == 1, seed);
  }
}

}  // namespace

TensorMap encode_tiled(const MapShape& /*shape*/) { return {}; }

TensorMap encode_im2col(const MapShape& shape, const ConvGeometry& conv) {
  maps.emplace_back(shape, conv);
  return {{maps.size() - 1}};
}

}  // namespace tilewright::cuda
