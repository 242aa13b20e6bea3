// A convolution and the group norm of its result. The algo "moments" has the convolution write the norm's statistics,
// which saves a pass over the image. Any other names the convolution's route, and the norm then runs by itself.
#include <deque>

#include "kernels/group_norm/host/statistics.hpp"
#include "ops/conv.hpp"
#include "ops/gemm_work.hpp"
#include "ops/group_norm.hpp"

namespace tilewright {
namespace {

constexpr std::string_view kMomentsAlgo = "moments";

/// Each image is a product of its own, so that no part has pixels of two.
GemmCall product_of_image(Convolution conv, int64_t image, moments::Moments* parts) {
  conv.image = sliced(conv.image, 0, image, 1);
  conv.out = sliced(conv.out, 0, image, 1);
  conv.problem.output_moments = parts;
  return product_of(conv);
}

/// Planning needs only an address that is not null.
moments::Moments* any_parts() {
  static moments::Moments placeholder;
  return &placeholder;
}

bool can_write_moments(const Convolution& conv, const GroupNormProblem& norm, bool must_be_preferred) {
  if (conv.problem.batch > 1 || norm.group_channels % moments::kPartCols != 0 || conv.out.strides[1] != 1 ||
      !collapse(conv.out, Convolution::kDepth, conv.out.rank) ||
      conv.image.strides[0] * size_of(conv.image.dtype) % kChunkBytes != 0 ||
      conv.out.strides[0] * size_of(conv.out.dtype) % kChunkBytes != 0) {
    return false;
  }
  const GemmCall call = product_of_image(conv, 0, any_parts());
  const GemmProblem problem = lower(call, useful_stagings(call).front());
  const Planner<GemmProblem> planner = planner_for(problem, *Target::of(conv.image.device).facts);
  return std::ranges::any_of(planner.routes, [&](const GemmRoute* route) {
    return planner.first_form(*route, must_be_preferred).has_value();
  });
}

/// The convolution, and then the norm by itself.
class SeparateWork final : public Work {
 public:
  SeparateWork(const Convolution& conv, const GroupNormProblem& norm, std::string_view algo)
      : Work(Target::of(conv.image.device)),
        conv_(conv),
        norm_(norm),
        steps_{convolution_work(conv, algo), group_norm_work(norm, conv.out, conv.out, {})} {}

  [[nodiscard]] size_t workspace_bytes() const override {
    return std::max(steps_[0]->workspace_bytes(), steps_[1]->workspace_bytes());
  }

  [[nodiscard]] Explanation explain() const override {
    Explanation explanation = steps_[0]->explain();
    if (can_write_moments(conv_, norm_, /*must_be_preferred=*/false)) explanation.algos.emplace_back(kMomentsAlgo);
    explanation.workspace_bytes = workspace_bytes();
    return explanation;
  }

  void launch(const LaunchContext& context) const override {
    for (const auto& step : steps_) step->launch(context);
  }

 private:
  Convolution conv_;
  GroupNormProblem norm_;
  std::array<std::shared_ptr<const Work>, 2> steps_;
};

/// Each image's product writes its moments, and the norm then reads the images once.
class MomentsWork final : public Work {
 public:
  MomentsWork(const Convolution& conv, const GroupNormProblem& norm)
      : Work(Target::of(conv.image.device)), conv_(conv), norm_(norm) {
    const TensorView& out = conv.out;
    norm_.batch = out.shape[0];
    norm_.pixels = extent_of(out, Convolution::kDepth, out.rank);
    const int64_t pixel_stride = collapse(out, Convolution::kDepth, out.rank).value_or(0);
    norm_.x = norm_.out = {out.data, out.strides[0], pixel_stride, 1, out.dtype};
    for (int64_t image = 0; image < norm_.batch; ++image)
      products_.emplace_back(product_of_image(conv, image, any_parts()), target(), "");
  }

  [[nodiscard]] size_t workspace_bytes() const override {
    return statistics().workspace_bytes() + products_.front().workspace_bytes();
  }

  [[nodiscard]] Explanation explain() const override {
    std::vector<std::string> algos = convolution_work(conv_, {})->explain().algos;
    algos.emplace_back(kMomentsAlgo);
    return {std::string(kMomentsAlgo), algos, products_.front().explain().staged, workspace_bytes()};
  }

  void launch(const LaunchContext& context) const override {
    const moments::Statistics all = statistics();
    const int64_t image_parts = norm_.channels / moments::kPartCols * ceil_div(norm_.pixels, moments::kPartRows);
    for (int64_t image = 0; image < norm_.batch; ++image) {
      products_[image].launch(product_of_image(conv_, image, all.parts(context) + (image * image_parts)),
                              context.after(all.workspace_bytes()));
    }
    moments::normalize(norm_, all, context);
  }

 private:
  [[nodiscard]] moments::Statistics statistics() const {
    return {norm_, norm_.group_channels / moments::kPartCols * ceil_div(norm_.pixels, moments::kPartRows)};
  }

  Convolution conv_;
  GroupNormProblem norm_;
  std::deque<GemmWork> products_;
};

}  // namespace

Call conv2d_group_norm(const TensorView& x, const TensorView& weight, const OptionalView& bias, const GroupNorm& norm,
                       const Output& out, const Conv2dGeometry& geometry, const Options& options) {
  Arguments arguments;
  require_rank("x", x, 4, "(B, C, H, W)");
  require_rank("weight", weight, 4, "(F, C / groups, R, S)");
  const GroupNormProblem problem =
      read_group_norm(arguments, norm, weight.shape[0], {"norm_groups", "norm_weight", "norm_bias", "the convolution"});
  const Convolution conv = read_convolution(arguments, 2, /*upsamples=*/false, x, weight, out, with_depth(geometry),
                                            {.bias = bias}, options);
  if (conv.out.elements() == 0) return empty_call(x.device);
  const bool is_forced = options.algo == kMomentsAlgo;
  if ((is_forced || options.algo.empty()) && can_write_moments(conv, problem, !is_forced))
    return Call(std::make_shared<MomentsWork>(conv, problem));
  return Call(std::make_shared<SeparateWork>(conv, problem, options.algo));
}

}  // namespace tilewright
