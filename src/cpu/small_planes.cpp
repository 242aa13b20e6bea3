#include "cpu/small_planes.hpp"

#include <utility>

#include "cpu/kernels.hpp"

namespace tilewright::cpu {
namespace {

constexpr int kDepth = Convolution::kDepth, kHeight = Convolution::kHeight, kWidth = Convolution::kWidth;
constexpr int64_t kLongestSide = 64;
static_assert(kLongestSide * kLongestSide * kMaxLanes <= kAccumulatorWords && SmallPlanes::kMostPixels <= kChunk);

int64_t padded_extent(const Convolution& conv, int axis) {
  const auto& [stride, before, dilation] = conv.along(axis);
  return greater(before + conv.image.shape[axis],
                 ((conv.out.shape[axis] - 1) * stride) + ((conv.weight.shape[axis] - 1) * dilation) + 1);
}

bool has_even_planes(const TensorView& view, int64_t most) {
  const int64_t elements = view.shape[kHeight] * view.shape[kWidth];
  return view.shape[kDepth] == 1 && elements > 0 && elements <= most &&
         (view.shape[kHeight] == 1 || view.strides[kHeight] == view.shape[kWidth] * view.strides[kWidth]);
}

MatrixRef planes_of(const TensorView& view) {
  MatrixRef matrix;
  matrix.data = view.data;
  matrix.dtype = view.dtype;
  matrix.batch_stride = view.strides[0];
  matrix.row_stride = view.strides[1];
  matrix.col_stride = view.strides[kWidth];
  return matrix;
}

/// The positions of a view's plane, whose neighbours lie `down` and `across` apart.
std::vector<int> grid(const TensorView& view, int64_t first, int64_t down, int64_t across) {
  std::vector<int> positions;
  positions.reserve(view.shape[kHeight] * view.shape[kWidth]);
  for (int64_t i = 0; i < view.shape[kHeight]; ++i) {
    for (int64_t j = 0; j < view.shape[kWidth]; ++j) {
      positions.push_back(static_cast<int>(first + (i * down) + (j * across)));
    }
  }
  return positions;
}

}  // namespace

bool SmallPlanes::takes(const Convolution& conv) {
  return conv.problem.n == 1 && conv.weight.shape[1] == 1 && conv.problem.batch >= kMaxLanes / 2 &&
         conv.along(kDepth).before == 0 && has_even_planes(conv.image, kMostPixels) &&
         has_even_planes(conv.out, kMostPixels) && has_even_planes(conv.weight, kMaxDepthwiseTaps) &&
         (!conv.residual || has_even_planes(*conv.residual, kMostPixels)) &&
         greater(padded_extent(conv, kHeight), padded_extent(conv, kWidth)) <= kLongestSide;
}

SmallPlanes::SmallPlanes(const Convolution& conv) : problem(conv.problem) {
  const Convolution::Axis& y = conv.along(kHeight);
  const Convolution::Axis& x = conv.along(kWidth);
  const int64_t pitch = padded_extent(conv, kWidth);
  positions = static_cast<int>(padded_extent(conv, kHeight) * pitch);
  inputs = grid(conv.image, (y.before * pitch) + x.before, pitch, 1);
  outputs = grid(conv.out, 0, y.stride * pitch, x.stride);
  taps = grid(conv.weight, 0, y.dilation * pitch, x.dilation);
  problem.is_conv = false;
  problem.batch = conv.image.shape[0];
  problem.m = conv.image.shape[1];
  problem.k = std::ssize(taps);
  problem.a = planes_of(conv.image);
  problem.w = planes_of(conv.weight);
  problem.w.row_stride = std::exchange(problem.w.batch_stride, 0);
  problem.epilogue.out = planes_of(conv.out);
  if (conv.residual) problem.epilogue.residual = planes_of(*conv.residual);
  problem.epilogue.bias.stride = problem.epilogue.bias.batch_stride;
}

}  // namespace tilewright::cpu
