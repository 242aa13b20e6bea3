// The route "pointwise", for 1 x 1 convolutions of images whose channels come first. As one product their pixels have
// no single stride, and would be copied. As a batch, each image is a transposed matrix.
#include <utility>

#include "ops/conv.hpp"
#include "ops/gemm_work.hpp"

namespace tilewright {
namespace {

constexpr int kDepth = Convolution::kDepth;

/// With the filters as rows, the output needs no copy. An epilogue has no bias for rows, but the CPU's takes it as a
/// residual that repeats along them.
bool can_take_filters_as_rows(const Convolution& conv) {
  const EpilogueParams& epilogue = conv.problem.epilogue;
  const bool takes_bias =
      conv.image.device.kind == DeviceKind::cpu && !conv.residual && epilogue.activation == Activation::none;
  return collapse(conv.out, kDepth, conv.out.rank) == 1 &&
         (!conv.residual || collapse(*conv.residual, kDepth, conv.out.rank)) &&
         (epilogue.bias.data == nullptr || takes_bias);
}

/// The pixels become one axis, because a copy pads the last axis to align its rows.
Operand filter_rows(const TensorView& image) {
  TensorView view = leading(image, kDepth + 1);
  view.shape[kDepth] = extent_of(image, kDepth, image.rank);
  view.strides[kDepth] = collapse(image, kDepth, image.rank).value_or(0);
  return {.view = view, .first_row = 1, .first_col = kDepth};
}

/// Hopper transposes fp32 only at full precision. With few filters, that costs less than a copy for TF32.
bool is_faster_at_full_precision(const Convolution& conv) {
  const TensorView& image = conv.image;
  return image.dtype == DType::f32 && conv.problem.n <= 192 && image.shape[1] >= 32 &&
         keeps_alignment(image.strides[1], 2, image.dtype) && is_aligned(image.data, kChunkBytes);
}

GemmCall batch_of_images(const Convolution& conv) {
  GemmCall call = product_of(conv);
  GemmProblem& problem = call.problem;
  if (is_faster_at_full_precision(conv)) problem.precision = Precision::full;
  problem.batch = conv.image.shape[0];
  problem.m /= problem.batch;
  for (const int role : {kA, kOut, kResidual}) {
    if (auto& operand = call.operands[role]) operand->first_row = 2;  // The only group and the images come before.
  }
  if (!can_take_filters_as_rows(conv)) return call;
  std::swap(problem.m, problem.n);
  std::swap(call.operands[kA], call.operands[kWeight]);
  OptionalView residual = conv.residual;
  if (const VectorRef bias = std::exchange(problem.epilogue.bias, {}); bias.data != nullptr) {
    residual = conv.out;
    residual->data = const_cast<void*>(bias.data);
    residual->dtype = bias.dtype;
    residual->strides = {0, bias.stride};
  }
  call.operands[kOut] = filter_rows(conv.out);
  if (residual) call.operands[kResidual] = filter_rows(*residual);
  return call;
}

class PointwiseRoute final : public Route<Convolution> {
 public:
  [[nodiscard]] std::string_view name() const override { return "pointwise"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs} | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const Convolution& conv,
                                                 const DeviceFacts& /*device*/) const override {
    if (!is_pointwise(conv) || conv.problem.batch > 1 || conv.image.elements() == 0)
      return "it takes 1 x 1 filters in one group, with no stride or padding";
    return collapse(conv.image, kDepth, conv.image.rank) == 1 ? "" : "each channel's pixels must be dense";
  }

  /// Tiles would mostly overhang a small image. The CPU has better kernels for few channels and for 16-bit types.
  [[nodiscard]] bool is_preferred(const Convolution& conv, const DeviceFacts& device) const override {
    const TensorView& image = conv.image;
    const int64_t pixels = extent_of(image, kDepth, image.rank);
    if (conv.problem.batch_invariant) return false;
    if (device.kind == DeviceKind::cpu) {
      return pixels >= 128 && lesser(image.shape[1], conv.problem.n) >= 32 && image.dtype == DType::f32 &&
             can_take_filters_as_rows(conv);
    }
    return pixels >= 512 && (image.dtype != DType::f32 || conv.problem.precision == Precision::full ||
                             is_faster_at_full_precision(conv));
  }

  [[nodiscard]] Plan plan(const Convolution& conv, const DeviceFacts& /*device*/,
                          std::string_view variant) const override {
    if (!variant.empty()) throw std::invalid_argument("the route has no variants");
    auto work = std::make_shared<const GemmWork>(batch_of_images(conv), Target::of(conv.image.device), "");
    return {work->workspace_bytes(), work};
  }

  void launch(const Convolution& /*conv*/, const Plan& plan, const LaunchContext& context) const override {
    plan.settings<std::shared_ptr<const GemmWork>>()->launch(context);
  }
};

}  // namespace

const Route<Convolution>& pointwise_convolution_route() {
  static const PointwiseRoute route;
  return route;
}

}  // namespace tilewright
