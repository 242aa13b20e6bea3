#include "cuda/gemm/indexed/host/describe.hpp"

#include <algorithm>
#include <cstdlib>

#include "core/views.hpp"
#include "cuda/gemm/split_layout.hpp"
#include "kernels/gemm/host/search.hpp"

namespace tilewright::cuda::indexed {
namespace {

constexpr int kDepth = Convolution::kDepth, kHeight = Convolution::kHeight, kWidth = Convolution::kWidth;

/// This leaves room in 32 bits for a tile that overhangs an edge.
constexpr double kLimit = 1 << 30;

constexpr std::string_view kTooLarge = "its indices are 32-bit";

/// Rows this close share their cache lines well enough, and the k of a matrix with such rows is short.
constexpr int64_t kNearRows = 4;

int32_t narrow(int64_t value) { return static_cast<int32_t>(value); }

/// Every tile has at least 16 rows and columns.
bool has_few_blocks(int64_t batches, int64_t m, int64_t n) {
  return real(batches) * real(ceil_div(m, 16)) * real(ceil_div(n, 16)) <= kLimit;
}

int parts_of(DType dtype, Precision precision) {
  if (dtype != DType::f32) return 1;
  return precision == Precision::full ? split::kParts : 2;
}

std::string_view why_inaccurate(DType dtype, Precision precision, int64_t k) {
  return parts_of(dtype, precision) == split::kParts && k < split::kLeastK ? split::kTooShort : "";
}

bool lanes_along_cols(int64_t row_step, int64_t col_step) {
  return std::abs(row_step) > kNearRows && std::abs(col_step) < std::abs(row_step);
}

/// An axis that is never stepped along may have any stride.
Operand operand_of(const MatrixRef& matrix, int64_t outer_stride, int64_t rows, int64_t cols) {
  return {.data = matrix.data,
          .dtype = matrix.dtype,
          .outer_stride = outer_stride,
          .batch_stride = matrix.batch_stride,
          .row_stride = rows > 1 ? narrow(matrix.row_stride) : 0,
          .col_stride = cols > 1 ? narrow(matrix.col_stride) : 0,
          .lanes_along_cols = rows == 1 || (cols > 1 && lanes_along_cols(matrix.row_stride, matrix.col_stride))};
}

int32_t stride_of(const TensorView& view, int axis) { return view.shape[axis] > 1 ? narrow(view.strides[axis]) : 0; }

/// A group has `channels` of the image, whose rows of the product are `step` pixels apart.
Operand operand_of(const TensorView& image, int64_t channels, int64_t step) {
  int pixel_axis = kWidth;
  while (pixel_axis > 1 && image.shape[pixel_axis] == 1) --pixel_axis;
  const int64_t row_step = step * image.strides[pixel_axis > 1 ? pixel_axis : 0];
  return {.data = image.data,
          .dtype = image.dtype,
          .batch_stride = channels * image.strides[1],
          .row_stride = stride_of(image, 0),
          .col_stride = stride_of(image, 1),
          .lanes_along_cols = channels > 1 && lanes_along_cols(row_step, image.strides[1])};
}

bool is_upsampled(const Convolution& conv, int axis) { return conv.upsamples && axis != kDepth; }

Axis axis_of(const Convolution& conv, int axis) {
  const int upsamples = is_upsampled(conv, axis) ? 1 : 0;
  const auto& [stride, before, dilation] = conv.along(axis);
  return {.outputs = FastDivmod::of(ceil_div(conv.out.shape[axis], 1 + upsamples)),
          .taps = FastDivmod::of(conv.weight.shape[axis]),
          .extent = narrow(conv.image.shape[axis] << upsamples),
          .out_extent = narrow(conv.out.shape[axis]),
          .stride = narrow(stride),
          .before = narrow(before),
          .dilation = narrow(dilation),
          .upsamples = upsamples,
          .x_stride = stride_of(conv.image, axis),
          .w_stride = stride_of(conv.weight, axis),
          .out_stride = stride_of(conv.out, axis),
          .residual_stride = conv.residual ? stride_of(*conv.residual, axis) : 0};
}

/// This allows for one more index on each axis, which an odd phase of an upsampled output can have.
double reach_of(const TensorView& view) {
  double reach = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] > 1) reach += real(view.shape[axis]) * real(std::abs(view.strides[axis]));
  }
  return reach;
}

}  // namespace

std::string_view why_beyond_limits(const GemmProblem& problem) {
  const auto fits = [](const MatrixRef& matrix, int64_t rows, int64_t cols) {
    return (real(rows - 1) * real(std::abs(matrix.row_stride))) +
               (real(cols - 1) * real(std::abs(matrix.col_stride))) <=
           kLimit;
  };
  const int64_t m = problem.m, n = problem.n, k = problem.k;
  if (real(std::max({m, n, k})) > kLimit || !has_few_blocks(problem.outer.count * problem.batch, m, n) ||
      !fits(problem.a, m, k) || !fits(problem.w, n, k) || !fits(problem.epilogue.out, m, n) ||
      !fits(problem.epilogue.residual, m, n)) {
    return kTooLarge;
  }
  return why_inaccurate(problem.a.dtype, problem.precision, k);
}

std::string_view why_beyond_limits(const Convolution& conv) {
  const int64_t k = extent_of(conv.weight, 1, conv.weight.rank);
  if (conv.image.elements() == 0) return "there is nothing to multiply";
  if (conv.weight.shape[kDepth] + conv.weight.shape[kHeight] + conv.weight.shape[kWidth] > kMostTaps)
    return "the filter's extents must add up to at most 30";
  double padded_reach = reach_of(conv.image);
  for (int axis = kDepth; axis <= kWidth; ++axis) {
    const auto& [stride, before, dilation] = conv.along(axis);
    const double pixels =
        (real(conv.out.shape[axis] + 1) * real(stride)) + real(before + (conv.weight.shape[axis] * dilation));
    padded_reach +=
        pixels * real(conv.image.shape[axis] > 1 ? greater<int64_t>(std::abs(conv.image.strides[axis]), 1) : 1);
  }
  const double reach = std::max({padded_reach, real(k), reach_of(conv.weight), reach_of(conv.out),
                                 conv.residual ? reach_of(*conv.residual) : 0.0});
  const int64_t pixels = conv.out.shape[0] * extent_of(conv.out, kDepth, conv.out.rank);
  if (reach > kLimit || !has_few_blocks(conv.problem.batch * (conv.upsamples ? 4 : 1), pixels, conv.problem.n))
    return kTooLarge;
  return why_inaccurate(conv.image.dtype, conv.problem.precision, k);
}

Params describe(const GemmProblem& problem) {
  const EpilogueParams& epilogue = problem.epilogue;
  return {.x = operand_of(problem.a, problem.outer.a_stride, problem.m, problem.k),
          .w = operand_of(problem.w, problem.outer.w_stride, problem.n, problem.k),
          .out = operand_of(epilogue.out, problem.outer.out_stride, problem.m, problem.n),
          .residual = operand_of(epilogue.residual, 0, problem.m, problem.n),
          .bias = epilogue.bias,
          .activation = epilogue.activation,
          .parts = parts_of(problem.a.dtype, problem.precision),
          .m = narrow(problem.m),
          .n = narrow(problem.n),
          .k = narrow(problem.k),
          .batch = FastDivmod::of(problem.batch)};
}

Params describe(const Convolution& conv) {
  const TensorView& weight = conv.weight;
  const int64_t channels = weight.shape[1], filters = conv.problem.n;
  const int64_t k = extent_of(weight, 1, weight.rank);
  Params params{
      .x = operand_of(conv.image, channels, conv.along(kWidth).stride),
      .w = operand_of({weight.data, filters * weight.strides[0], weight.strides[0], 1, weight.dtype}, 0, filters, k),
      .out = operand_of(conv.out, filters, 1),
      .residual = conv.residual ? operand_of(*conv.residual, filters, 1) : Operand{},
      .bias = conv.problem.epilogue.bias,
      .activation = conv.problem.epilogue.activation,
      .parts = parts_of(conv.image.dtype, conv.problem.precision),
      .m = narrow(conv.out.shape[0]),
      .n = narrow(filters),
      .k = narrow(k),
      .phase_bits = conv.upsamples ? 2 : 0,
      .batch = FastDivmod::of(conv.problem.batch)};
  params.w.col_stride = stride_of(weight, 1);
  if (params.x.col_stride == 1 || params.w.col_stride == 1) params.inner_channels = FastDivmod::of(channels);
  for (int axis = kWidth; axis >= kDepth; --axis) {
    const bool is_flat =
        axis == kDepth && conv.out.shape[axis] * weight.shape[axis] == 1 && conv.along(axis).before == 0;
    if (is_flat) continue;
    params.axes[params.rank] = axis_of(conv, axis);
    params.m *= narrow(params.axes[params.rank++].outputs.value);
  }
  return params;
}

}  // namespace tilewright::cuda::indexed
