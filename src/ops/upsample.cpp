// A convolution of an upsampled image, as four of the small one with folded filters. Each writes every other pixel of
// every other line.
#include <algorithm>

#include "kernels/conv/fold_filter.hpp"
#include "ops/conv.hpp"
#include "ops/gemm_sequence.hpp"

namespace tilewright {
namespace {

constexpr int kHeight = Convolution::kHeight, kWidth = Convolution::kWidth;

/// With an odd dilation above 1, the taps meet pixels of the small image that are not evenly spaced.
bool can_fold(const Convolution& conv, int axis) {
  const int64_t dilation = conv.along(axis).dilation;
  return conv.weight.shape[axis] == 1 || dilation == 1 || dilation % 2 == 0;
}

FoldedAxis folded_axis(const Convolution& conv, int axis) {
  return {.tap_stride = conv.weight.strides[axis],
          .taps = static_cast<int32_t>(conv.weight.shape[axis]),
          .stride = static_cast<int32_t>(conv.along(axis).stride),
          .before = static_cast<int32_t>(conv.along(axis).before),
          .merges = conv.along(axis).dilation == 1};
}

/// Keeps the outputs of one phase along one axis, and moves that axis to the small image.
void select_phase(Convolution& conv, int axis, int phase) {
  const int64_t outputs = (conv.out.shape[axis] + 1 - phase) / 2;
  conv.out = sliced(conv.out, axis, phase, outputs, 2);
  if (conv.residual) conv.residual = sliced(*conv.residual, axis, phase, outputs, 2);
  auto& [stride, before, dilation] = conv.axes[axis - Convolution::kDepth];
  const int64_t first_pixel = ((phase * stride) - before) >> 1;
  const int64_t skipped = std::clamp<int64_t>(first_pixel, 0, conv.image.shape[axis]);
  conv.image = sliced(conv.image, axis, skipped, conv.image.shape[axis] - skipped);
  before = greater<int64_t>(-first_pixel, 0);
  dilation = greater<int64_t>(dilation / 2, 1);
}

TensorView dense_channels_last(std::byte* data, const TensorView& like, int64_t height, int64_t width) {
  return TensorView::dense(data, like.dtype, {like.shape[0], 1, height, width, like.shape[1]}, like.device)
      .permuted({0, 4, 1, 2, 3});
}

std::shared_ptr<const Work> plan_folded(const Convolution& conv, std::string_view algo) {
  const TensorView& weight = conv.weight;
  FoldFilter fold{.source = matrix_of(leading(weight, 2)),
                  .down = folded_axis(conv, kHeight),
                  .across = folded_axis(conv, kWidth),
                  .filters = weight.shape[0],
                  .channels = weight.shape[1]};
  const auto most_taps = [](const FoldedAxis& axis) { return greater(axis.folded_taps(0), axis.folded_taps(1)); };
  const int bytes = size_of(weight.dtype);
  fold.phase_pitch = round_up(fold.filters * fold.channels * most_taps(fold.down) * most_taps(fold.across),
                              kWorkspaceAlignment / bytes);
  std::vector<GemmCall> calls;
  for (int phase = 0; phase < 4; ++phase) {
    Convolution part = conv;
    part.weight = dense_channels_last(Prologue::placeholder() + (phase * fold.phase_pitch * bytes), weight,
                                      fold.down.folded_taps(phase / 2), fold.across.folded_taps(phase % 2));
    select_phase(part, kHeight, phase / 2);
    select_phase(part, kWidth, phase % 2);
    if (part.out.elements() > 0) calls.push_back(product_of(part));
  }
  const auto launch = [fold](const Backend& backend, const LaunchContext& context) {
    FoldFilter job = fold;
    job.target = context.workspace;
    backend.for_each(job, context);
  };
  return sequence_work(std::move(calls), weight.device, algo,
                       {.role = kWeight, .bytes = static_cast<size_t>(4 * fold.phase_pitch * bytes), .launch = launch});
}

std::shared_ptr<const Work> plan_with_stored_image(Convolution conv, std::string_view algo) {
  TensorView source = unsqueezed(unsqueezed(conv.image.permuted({0, kHeight, kWidth, 1}), 3), 2);
  source.shape[2] = source.shape[4] = 2;
  conv.image = dense_channels_last(Prologue::placeholder(), conv.image, 2 * source.shape[1], 2 * source.shape[3]);
  const auto launch = [source](const Backend& backend, const LaunchContext& context) {
    TensorView target = dense_like(source, source.dtype);
    target.data = context.workspace;
    backend.copy(copy_between(source, target), context);
  };
  const size_t bytes = round_up(static_cast<size_t>(source.elements()) * size_of(source.dtype), kWorkspaceAlignment);
  return sequence_work({product_of(conv)}, source.device, algo, {.role = kA, .bytes = bytes, .launch = launch});
}

}  // namespace

std::shared_ptr<const Work> upsampled_work(const Convolution& conv, std::string_view algo) {
  return can_fold(conv, kHeight) && can_fold(conv, kWidth) ? plan_folded(conv, algo)
                                                           : plan_with_stored_image(conv, algo);
}

}  // namespace tilewright
