// Validation of conv2d and conv3d, and their statement as a matrix product.
#include "ops/conv.hpp"

#include <algorithm>
#include <utility>

#include "ops/gemm_work.hpp"
#include "ops/whole_or_steps.hpp"

namespace tilewright {
namespace {

constexpr int kDepth = Convolution::kDepth;

/// Keeps sums of a few coordinates within the 32 bits that kernels give them.
constexpr int64_t kMaxExtent = (1 << 30) - 1;

void require_range(std::string_view name, int64_t value, int64_t least) {
  require(value >= least && value <= kMaxExtent, name, " is ", value, " but must be from ", least, " to ", kMaxExtent);
}

/// `axis` counts from the depth.
int64_t output_extent(size_t axis, int64_t extent, int64_t taps, const Conv3dGeometry& geometry) {
  constexpr std::array<std::string_view, 3> kNames = {"the filter's depth", "the filter's height",
                                                      "the filter's width"};
  const int64_t before = geometry.padding[2 * axis];
  const int64_t after = geometry.padding[(2 * axis) + 1];
  require_range("stride", geometry.stride[axis], 1);
  require_range("dilation", geometry.dilation[axis], 1);
  require_range("padding", before, 0);
  require_range("padding", after, 0);
  require_range(kNames[axis], taps, 1);
  const int64_t padded = extent + before + after;
  require_range("the padded image's extent", padded, 0);
  const int64_t reach = ((taps - 1) * geometry.dilation[axis]) + 1;
  require(reach <= padded, kNames[axis], " with dilation is ", reach, ", larger than the padded image's, ", padded);
  return ((padded - reach) / geometry.stride[axis]) + 1;
}

bool is_channels_last(const TensorView& view) { return view.strides[1] == 1 && extent_of(view, kDepth, 5) > 1; }

TensorView channels_last(const TensorView& view) { return view.permuted({0, 2, 3, 4, 1}); }

/// Splits `axis` into groups and their members, and puts the groups first.
TensorView grouped(const TensorView& view, int axis, int64_t groups) {
  TensorView result = unsqueezed(view, 0);
  result.shape[0] = groups;
  result.shape[axis + 1] /= groups;
  result.strides[0] = result.shape[axis + 1] * view.strides[axis];
  return result;
}

/// A row for each pixel.
Operand pixel_rows(const TensorView& image, int64_t groups) {
  return {.view = grouped(channels_last(image), 4, groups), .first_row = 1, .first_col = 5};
}

/// Frames that the filter takes one by one become images, for which there are more kernels.
TensorView with_frames_as_images(const Convolution& conv) {
  TensorView image = channels_last(conv.image);
  const auto stride = collapse(image, 0, 2);
  const bool keeps_frames = conv.weight.shape[kDepth] == 1 && conv.axes[0].stride == 1 && conv.axes[0].before == 0 &&
                            conv.out.shape[kDepth] == image.shape[1];
  if (keeps_frames && stride && extent_of(image, 0, 2) <= kMaxExtent) {
    image.shape[0] *= std::exchange(image.shape[1], 1);
    image.strides[0] = *stride;
  }
  return image;
}

/// The image is (B, D, H, W, C).
ConvGeometry describe(const Convolution& conv, const TensorView& image) {
  const auto narrow = [](int64_t value) { return static_cast<int32_t>(value); };
  const auto& [depth, height, width] = conv.axes;
  return {.images = narrow(image.shape[0]),
          .height = narrow(image.shape[2]),
          .width = narrow(image.shape[3]),
          .channels = narrow(conv.weight.shape[1]),
          .filter_height = narrow(conv.weight.shape[3]),
          .filter_width = narrow(conv.weight.shape[4]),
          .out_height = narrow(conv.out.shape[3]),
          .out_width = narrow(conv.out.shape[4]),
          .pad_top = narrow(height.before),
          .pad_left = narrow(width.before),
          .stride_h = narrow(height.stride),
          .stride_w = narrow(width.stride),
          .dilation_h = narrow(height.dilation),
          .dilation_w = narrow(width.dilation),
          .depth = narrow(image.shape[1]),
          .filter_depth = narrow(conv.weight.shape[kDepth]),
          .out_depth = narrow(conv.out.shape[0] * conv.out.shape[kDepth] / image.shape[0]),
          .pad_front = narrow(depth.before),
          .stride_d = narrow(depth.stride),
          .dilation_d = narrow(depth.dilation)};
}

/// Drops the filter's first and last frames where they meet only padding, as in a causal layer's first step.
void trim_depth(Convolution& conv) {
  auto& [stride, before, dilation] = conv.axes[0];
  const int64_t first = greater<int64_t>(before - ((conv.out.shape[kDepth] - 1) * stride), 0) / dilation;
  const int64_t end = lesser(ceil_div(before + conv.image.shape[kDepth], dilation), conv.weight.shape[kDepth]);
  if (first >= end) return;
  conv.weight = sliced(conv.weight, kDepth, first, end - first);
  before -= first * dilation;
}

/// The caller's tensors have `axes` spatial axes, and perhaps none for the batch.
struct Ranks {
  int axes;
  bool is_batched;

  [[nodiscard]] TensorView widened(TensorView view) const {
    if (view.rank == axes + 1) view = unsqueezed(view, 0);
    return axes == 2 ? unsqueezed(view, kDepth) : view;
  }

  [[nodiscard]] TensorView narrowed(TensorView view) const {
    if (axes == 2) view = view.permuted({0, 1, 3, 4});
    if (is_batched) return view;
    return axes == 2 ? view.permuted({1, 2, 3}) : view.permuted({1, 2, 3, 4});
  }
};

}  // namespace

Convolution read_convolution(Arguments& arguments, int axes, bool upsamples, const TensorView& x,
                             const TensorView& weight, const Output& out, const Conv3dGeometry& geometry,
                             const Epilogue& epilogue, const Options& options) {
  arguments.read("x", x, kFloats);
  arguments.read("weight", weight, {x.dtype});
  const Ranks ranks{.axes = axes, .is_batched = x.rank != axes + 1};
  if (ranks.is_batched) {
    require_rank("x", x, axes + 2, axes == 2 ? "(B, C, H, W) or (C, H, W)" : "(B, C, D, H, W) or (C, D, H, W)");
  }
  require_rank("weight", weight, axes + 2, axes == 2 ? "(F, C / groups, R, S)" : "(F, C / groups, T, R, S)");
  require(!is_gated(epilogue.activation), "activation is ", epilogue.activation, ", which only linear operations have");
  Convolution conv{
      .image = ranks.widened(x), .weight = ranks.widened(weight), .upsamples = upsamples && x.elements() > 0};
  const int64_t groups = geometry.groups;
  const int64_t channels = conv.image.shape[1];
  const int64_t filters = weight.shape[0];
  require_range("groups", groups, 1);
  require_range("the number of images", conv.image.shape[0], 0);
  require_range("the number of channels", channels, 0);
  require(channels % groups == 0, "groups is ", groups, ", which does not divide x's ", channels, " channels");
  require(filters % groups == 0, "groups is ", groups, ", which does not divide weight's ", filters,
          " output channels");
  require(weight.shape[1] == channels / groups, "weight has shape ", weight, " but must have ", channels / groups,
          " input channels, for x's ", channels, " channels and groups = ", groups);
  require_range("the number of the filter's taps", extent_of(conv.weight, kDepth, 5), 0);

  TensorView layout = conv.image;
  layout.shape[1] = filters;
  for (size_t axis = 0; axis < conv.axes.size(); ++axis) {
    int64_t& extent = layout.shape[kDepth + axis];
    extent =
        output_extent(axis, upsamples && axis > 0 ? 2 * extent : extent, conv.weight.shape[kDepth + axis], geometry);
    conv.axes[axis] = {geometry.stride[axis], geometry.padding[2 * axis], geometry.dilation[axis]};
  }
  const DType dtype = result_type(out, options.out_dtype, x.dtype);
  layout = is_channels_last(conv.image) || is_channels_last(conv.weight)
               ? dense_like(channels_last(layout), dtype).permuted({0, 4, 1, 2, 3})
               : dense_like(layout, dtype);

  conv.problem.batch = groups;
  conv.problem.n = filters / groups;
  conv.out = ranks.widened(bind_epilogue(conv.problem, arguments, epilogue, filters, out, ranks.narrowed(layout)));
  if (epilogue.residual) conv.residual = ranks.widened(*epilogue.residual);
  bind_options(conv.problem, "weight", options);
  return conv;
}

std::shared_ptr<const Work> convolution_work(const Convolution& conv, std::string_view algo) {
  const auto as_products = [](const Convolution& whole, std::string_view name) -> std::shared_ptr<const Work> {
    if (whole.upsamples) return upsampled_work(whole, name);
    return std::make_shared<GemmWork>(product_of(whole), Target::of(whole.image.device), name);
  };
  return std::make_shared<WholeOrSteps<Convolution>>(conv, Target::of(conv.image.device), algo, as_products);
}

bool is_pointwise(const Convolution& conv) {
  if (conv.problem.batch > 1 && conv.problem.n * conv.weight.shape[1] == 1) return false;
  for (int axis = kDepth; axis < 5; ++axis) {
    const Convolution::Axis& along = conv.axes[axis - kDepth];
    const bool keeps_extent = conv.out.shape[axis] == conv.image.shape[axis];
    if (conv.weight.shape[axis] > 1 || along.stride > 1 || along.before > 0 || !keeps_extent) return false;
  }
  return true;
}

Conv3dGeometry with_depth(const Conv2dGeometry& flat) {
  return {.stride = {1, flat.stride[0], flat.stride[1]},
          .padding = {0, 0, flat.padding[0], flat.padding[1], flat.padding[2], flat.padding[3]},
          .dilation = {1, flat.dilation[0], flat.dilation[1]},
          .groups = flat.groups};
}

GemmCall product_of(Convolution conv) {
  trim_depth(conv);
  GemmCall call{.problem = conv.problem};
  GemmProblem& problem = call.problem;
  const int64_t groups = problem.batch;
  problem.m = conv.out.shape[0] * extent_of(conv.out, kDepth, 5);
  call.operands[kOut] = pixel_rows(conv.out, groups);
  if (conv.residual) call.operands[kResidual] = pixel_rows(*conv.residual, groups);

  TensorView filter = grouped(channels_last(conv.weight), 0, groups);
  if (conv.image.elements() == 0) filter.shape[5] = 0;  // Only padding is left, so every output is its bias.
  call.operands[kWeight] = Operand{.view = filter, .first_row = 1, .first_col = 2};
  problem.k = extent_of(filter, 2, 6);
  problem.is_conv = !is_pointwise(conv) && problem.k > 0;
  if (problem.is_conv) {
    const TensorView image = with_frames_as_images(conv);
    problem.conv = describe(conv, image);
    problem.a.dtype = image.dtype;
    call.operands[kA] = Operand{.view = image};
  } else {
    call.operands[kA] = pixel_rows(conv.image, groups);
  }
  return call;
}

namespace {

Call plan_convolution(int axes, bool upsamples, const TensorView& x, const TensorView& weight, const Output& out,
                      const Conv3dGeometry& geometry, const Epilogue& epilogue, const Options& options) {
  Arguments arguments;
  const Convolution conv = read_convolution(arguments, axes, upsamples, x, weight, out, geometry, epilogue, options);
  return conv.out.elements() == 0 ? empty_call(x.device) : Call(convolution_work(conv, options.algo));
}

}  // namespace

Call conv2d(const TensorView& x, const TensorView& weight, const Output& out, const Conv2dGeometry& geometry,
            const Epilogue& epilogue, const Options& options) {
  return plan_convolution(2, /*upsamples=*/false, x, weight, out, with_depth(geometry), epilogue, options);
}

Call upsampled_conv2d(const TensorView& x, const TensorView& weight, const Output& out, const Conv2dGeometry& geometry,
                      const Epilogue& epilogue, const Options& options) {
  return plan_convolution(2, /*upsamples=*/true, x, weight, out, with_depth(geometry), epilogue, options);
}

Call conv3d(const TensorView& x, const TensorView& weight, const Output& out, const Conv3dGeometry& geometry,
            const Epilogue& epilogue, const Options& options) {
  return plan_convolution(3, /*upsamples=*/false, x, weight, out, geometry, epilogue, options);
}

}  // namespace tilewright
