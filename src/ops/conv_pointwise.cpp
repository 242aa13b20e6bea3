// The route "pointwise", for 1 x 1 convolutions of several images whose channels come first. As one product their
// pixels have no single stride, and would be copied. As a batch, each image is a transposed matrix.
#include "core/alignment.hpp"
#include "ops/conv.hpp"
#include "ops/gemm_work.hpp"

namespace tilewright {
namespace {

GemmCall batch_of_images(const Convolution& conv) {
  GemmCall call = product_of(conv);
  call.problem.batch = conv.image.shape[0];
  call.problem.m /= call.problem.batch;
  for (const int role : {kA, kOut, kResidual}) {
    if (auto& operand = call.operands[role]) operand->first_row = 2;  // The only group and the images come before.
  }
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
    return collapse(conv.image, Convolution::kDepth, conv.image.rank) == 1 ? "" : "each channel's pixels must be dense";
  }

  /// Tiles would mostly overhang a small image, and TF32 cannot be transposed.
  [[nodiscard]] bool is_preferred(const Convolution& conv, const DeviceFacts& /*device*/) const override {
    constexpr int64_t kLeastPixels = 512;
    const TensorView& image = conv.image;
    const MatrixRef channels{image.data, image.strides[0], image.strides[1], 1, image.dtype};
    return image.shape[0] > 1 && extent_of(image, Convolution::kDepth, image.rank) >= kLeastPixels &&
           has_vector_rows(channels, image.shape[0], image.shape[1]) && !conv.problem.batch_invariant &&
           (image.dtype != DType::f32 || conv.problem.precision == Precision::full);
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
