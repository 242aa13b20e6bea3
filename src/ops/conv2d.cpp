// Validation of conv2d, and its statement as a matrix product with one batch entry for each group.
#include <algorithm>

#include "ops/gemm.hpp"

namespace tilewright {
namespace {

/// Keeps sums of a few coordinates within the 32 bits that kernels give them.
constexpr int64_t kMaxExtent = (1 << 30) - 1;

void require_range(std::string_view name, int64_t value, int64_t least) {
  require(value >= least && value <= kMaxExtent, name, " is ", value, " but must be from ", least, " to ", kMaxExtent);
}

int64_t output_extent(int axis, const TensorView& x, const TensorView& weight, const Conv2dGeometry& geometry) {
  const std::string_view name = axis == 0 ? "height" : "width";
  const int64_t before = geometry.padding[2 * static_cast<size_t>(axis)];
  const int64_t after = geometry.padding[(2 * axis) + 1];
  require_range("stride", geometry.stride[axis], 1);
  require_range("dilation", geometry.dilation[axis], 1);
  require_range("padding", before, 0);
  require_range("padding", after, 0);
  require_range(axis == 0 ? "the filter's height" : "the filter's width", weight.shape[2 + axis], 1);
  const int64_t padded = x.shape[2 + axis] + before + after;
  require_range("the padded image's extent", padded, 0);
  const int64_t reach = ((weight.shape[2 + axis] - 1) * geometry.dilation[axis]) + 1;
  require(reach <= padded, "the filter's ", name, " with dilation is ", reach, ", larger than the padded image's, ",
          padded);
  return ((padded - reach) / geometry.stride[axis]) + 1;
}

bool is_channels_last(const TensorView& view) { return view.strides[1] == 1 && view.shape[2] * view.shape[3] > 1; }

/// Splits `axis` into groups and their members, and puts the groups first.
TensorView grouped(const TensorView& view, int axis, int64_t groups) {
  TensorView result = unsqueezed(view, 0);
  result.shape[0] = groups;
  result.shape[axis + 1] /= groups;
  result.strides[0] = result.shape[axis + 1] * view.strides[axis];
  return result;
}

TensorView batched(const TensorView& image) { return image.rank == 3 ? unsqueezed(image, 0) : image; }

/// A row for each pixel.
Operand pixel_rows(const TensorView& image, int64_t groups) {
  return {.view = grouped(batched(image).permuted({0, 2, 3, 1}), 3, groups), .first_row = 1, .first_col = 4};
}

ConvGeometry describe(const TensorView& x, const TensorView& weight, const TensorView& out,
                      const Conv2dGeometry& geometry) {
  const auto narrow = [](int64_t value) { return static_cast<int32_t>(value); };
  return {.images = narrow(x.shape[0]),
          .height = narrow(x.shape[2]),
          .width = narrow(x.shape[3]),
          .channels = narrow(weight.shape[1]),
          .filter_height = narrow(weight.shape[2]),
          .filter_width = narrow(weight.shape[3]),
          .out_height = narrow(out.shape[2]),
          .out_width = narrow(out.shape[3]),
          .pad_top = narrow(geometry.padding[0]),
          .pad_left = narrow(geometry.padding[2]),
          .stride_h = narrow(geometry.stride[0]),
          .stride_w = narrow(geometry.stride[1]),
          .dilation_h = narrow(geometry.dilation[0]),
          .dilation_w = narrow(geometry.dilation[1])};
}

}  // namespace

Call conv2d(const TensorView& x, const TensorView& weight, const Output& out, const Conv2dGeometry& geometry,
            const Epilogue& epilogue, const Options& options) {
  Arguments arguments;
  arguments.read("x", x, kFloats);
  arguments.read("weight", weight, {x.dtype});
  if (x.rank != 3) require_rank("x", x, 4, "(B, C, H, W) or (C, H, W)");
  require_rank("weight", weight, 4, "(F, C / groups, R, S)");
  require(!is_gated(epilogue.activation), "activation is ", epilogue.activation, ", which only linear operations have");
  const TensorView image = batched(x);
  const int64_t groups = geometry.groups;
  const int64_t filters = weight.shape[0];
  require_range("groups", groups, 1);
  require_range("the number of images", image.shape[0], 0);
  require_range("the number of channels", image.shape[1], 0);
  require(image.shape[1] % groups == 0, "groups is ", groups, ", which does not divide x's ", image.shape[1],
          " channels");
  require(filters % groups == 0, "groups is ", groups, ", which does not divide weight's ", filters,
          " output channels");
  require(weight.shape[1] == image.shape[1] / groups, "weight has shape ", weight, " but must have ",
          image.shape[1] / groups, " input channels, for x's ", image.shape[1], " channels and groups = ", groups);

  const int64_t height = output_extent(0, image, weight, geometry);
  const int64_t width = output_extent(1, image, weight, geometry);
  const DType dtype = result_type(out, options.out_dtype, x.dtype);
  const TensorView layout =
      is_channels_last(image) || is_channels_last(weight)
          ? TensorView::dense(nullptr, dtype, {image.shape[0], height, width, filters}, x.device).permuted({0, 3, 1, 2})
          : TensorView::dense(nullptr, dtype, {image.shape[0], filters, height, width}, x.device);

  GemmCall call;
  GemmProblem& problem = call.problem;
  problem.batch = groups;
  problem.m = image.shape[0] * height * width;
  problem.n = filters / groups;
  const TensorView result =
      bind_epilogue(problem, arguments, epilogue, filters, out, x.rank == 3 ? layout.permuted({1, 2, 3}) : layout);
  call.operands[kOut] = pixel_rows(result, groups);
  if (epilogue.residual) call.operands[kResidual] = pixel_rows(*epilogue.residual, groups);

  const bool pointwise = weight.shape[2] * weight.shape[3] == 1 && geometry.stride[0] * geometry.stride[1] == 1 &&
                         std::ranges::count(geometry.padding, 0) == 4;
  TensorView filter = grouped(weight.permuted({0, 2, 3, 1}), 0, groups);
  if (image.elements() == 0) filter.shape[4] = 0;  // Only padding is left, so every output is its bias.
  problem.k = extent_of(filter, 2, 5);
  problem.is_conv = !pointwise && problem.k > 0;
  if (problem.is_conv) {
    problem.conv = describe(image, weight, layout, geometry);
    problem.a.dtype = x.dtype;
    call.operands[kA] = Operand{.view = image.permuted({0, 2, 3, 1})};
  } else {
    call.operands[kA] = pixel_rows(image, groups);
  }
  call.operands[kWeight] = Operand{.view = filter, .first_row = 1, .first_col = 2};
  return plan_gemm(call, x.device, options);
}

}  // namespace tilewright
