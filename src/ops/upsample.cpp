// A convolution of an upsampled image, as four of the small one with folded filters. Each writes every other pixel of
// every other line.
#include <algorithm>

#include "core/alignment.hpp"
#include "kernels/conv/fold_filter.hpp"
#include "ops/conv.hpp"
#include "ops/gemm_sequence.hpp"

namespace tilewright {
namespace {

constexpr int kDepth = Convolution::kDepth, kHeight = Convolution::kHeight, kWidth = Convolution::kWidth;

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

TensorView of_phase(const TensorView& out, int axis, int phase) {
  return sliced(out, axis, phase, (out.shape[axis] + 1 - phase) / 2, 2);
}

/// Keeps the residual of one phase along one axis, and moves that axis to the small image.
void select_phase(Convolution& conv, int axis, int phase) {
  if (conv.residual) conv.residual = of_phase(*conv.residual, axis, phase);
  auto& [stride, before, dilation] = conv.axes[axis - kDepth];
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

/// Copies the image's pixels, which `source` lists with their channels last, before the products. Further channels are
/// zeros.
std::byte* stage_image(const TensorView& source, int64_t channels, Intermediates& intermediates) {
  TensorView target = source;
  target.shape[target.rank - 1] = channels;
  target = dense_like(target, source.dtype);
  target.data = intermediates.add(kA, target.elements() * size_of(source.dtype));
  intermediates.before.emplace_back([source, target](const Backend& backend, const LaunchContext& context) {
    CopyProblem copy = copy_between(source, target);
    copy.target = Intermediates::resolve(target.data, context);
    backend.copy(copy, context);
  });
  return static_cast<std::byte*>(target.data);
}

/// Gives an image of the output's even lines, and one of its odd lines. There the pixels of a phase are evenly spaced,
/// so one copy after the products takes the place of four that would each write every other element.
std::array<TensorView, 2> stage_lines(const TensorView& out, Intermediates& intermediates) {
  const int64_t height = out.shape[kHeight] / 2, bytes = out.elements() * size_of(out.dtype);
  std::byte* const data = intermediates.add(kOut, bytes);
  const std::array lines{dense_channels_last(data, out, height, out.shape[kWidth]),
                         dense_channels_last(data + (bytes / 2), out, height, out.shape[kWidth])};
  // The axis of the depth, which is 1, counts the two images.
  TensorView source = lines[0], target = sliced(out, kHeight, 0, height, 2);
  source.shape[kDepth] = target.shape[kDepth] = 2;
  source.strides[kDepth] = out.elements() / 2;
  target.strides[kDepth] = out.strides[kHeight];
  intermediates.after.emplace_back([source, target](const Backend& backend, const LaunchContext& context) {
    CopyProblem copy = copy_between(source, target);
    copy.source = Intermediates::resolve(source.data, context);
    backend.copy(copy, context);
  });
  return lines;
}

/// A channels-last output can do without a copy, as a batch of lines, but many short ones leave the tiles mostly empty.
bool gains_from_staged_lines(const Convolution& conv) {
  const TensorView& out = conv.out;
  if (out.shape[1] == 1 || out.shape[kHeight] % 2 != 0 || out.shape[kWidth] % 2 != 0) return false;
  return out.strides[1] != 1 || (out.shape[kWidth] <= 32 && out.shape[0] * out.shape[kHeight] >= 128);
}

std::shared_ptr<const Work> plan_folded(Convolution conv, std::string_view algo) {
  TensorView& weight = conv.weight;
  FoldFilter fold{.source = matrix_of(leading(weight, 2)),
                  .down = folded_axis(conv, kHeight),
                  .across = folded_axis(conv, kWidth),
                  .filters = weight.shape[0],
                  .channels = weight.shape[1],
                  .padded_channels = conv.folded_channels()};
  weight.shape[1] = fold.padded_channels;
  const auto most_taps = [](const FoldedAxis& axis) { return greater(axis.folded_taps(0), axis.folded_taps(1)); };
  const int bytes = size_of(weight.dtype);
  fold.phase_pitch = round_up(fold.filters * fold.padded_channels * most_taps(fold.down) * most_taps(fold.across),
                              kWorkspaceAlignment / bytes);
  Intermediates intermediates;
  std::byte* const filters = intermediates.add(kWeight, 4 * fold.phase_pitch * bytes);
  intermediates.before.emplace_back([fold, filters](const Backend& backend, const LaunchContext& context) {
    FoldFilter job = fold;
    job.target = Intermediates::resolve(filters, context);
    backend.for_each(job, context);
  });
  if (TensorView& image = conv.image; fold.padded_channels > fold.channels ||
                                      (image.strides[1] != 1 && keeps_alignment(image.shape[1], 2, image.dtype))) {
    const TensorView source = image.permuted({0, kHeight, kWidth, 1});
    image.shape[1] += fold.padded_channels - fold.channels;
    image = dense_channels_last(stage_image(source, image.shape[1], intermediates), image, image.shape[kHeight],
                                image.shape[kWidth]);
  }
  const TensorView& out = conv.out;
  const auto lines = gains_from_staged_lines(conv) ? stage_lines(out, intermediates)
                                                   : std::array{of_phase(out, kHeight, 0), of_phase(out, kHeight, 1)};
  std::vector<GemmCall> calls;
  for (int phase = 0; phase < 4; ++phase) {
    Convolution part = conv;
    part.weight = dense_channels_last(filters + (phase * fold.phase_pitch * bytes), weight,
                                      fold.down.folded_taps(phase / 2), fold.across.folded_taps(phase % 2));
    select_phase(part, kHeight, phase / 2);
    select_phase(part, kWidth, phase % 2);
    part.out = of_phase(lines[phase / 2], kWidth, phase % 2);
    if (part.out.elements() > 0) calls.push_back(product_of(part));
  }
  return sequence_work(std::move(calls), weight.device, algo, std::move(intermediates));
}

std::shared_ptr<const Work> plan_with_stored_image(Convolution conv, std::string_view algo) {
  TensorView source = unsqueezed(unsqueezed(conv.image.permuted({0, kHeight, kWidth, 1}), 3), 2);
  source.shape[2] = source.shape[4] = 2;
  Intermediates intermediates;
  conv.image = dense_channels_last(stage_image(source, conv.image.shape[1], intermediates), conv.image,
                                   2 * source.shape[1], 2 * source.shape[3]);
  return sequence_work({product_of(conv)}, source.device, algo, std::move(intermediates));
}

}  // namespace

std::shared_ptr<const Work> upsampled_work(const Convolution& conv, std::string_view algo) {
  return can_fold(conv, kHeight) && can_fold(conv, kWidth) ? plan_folded(conv, algo)
                                                           : plan_with_stored_image(conv, algo);
}

}  // namespace tilewright
