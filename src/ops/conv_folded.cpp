// The route "folded", for convolutions whose channels fill only part of a k-tile. In a channels-last image, the taps of
// one row of the filter read neighbouring pixels, and so can count as the channels of a single tap. The pixels of that
// image overlap, so it needs no more memory than a copy with its padding written out.
#include <algorithm>
#include <utility>

#include "core/alignment.hpp"
#include "kernels/gemm/host/search.hpp"
#include "ops/conv.hpp"
#include "ops/gemm_sequence.hpp"

namespace tilewright {
namespace {

constexpr int kDepth = Convolution::kDepth, kHeight = Convolution::kHeight, kWidth = Convolution::kWidth;
constexpr int kKTileBytes = 128;

int64_t padded_channels(const Convolution& conv) {
  return round_up(conv.image.shape[1], kSectorBytes / size_of(conv.image.dtype));
}

/// Copies `source` to the start of `target`, which lies in the workspace, and fills the rest with zeros.
void copy_before(const TensorView& source, const TensorView& target, Intermediates& intermediates) {
  intermediates.before.emplace_back([source, target](const Backend& backend, const LaunchContext& context) {
    CopyProblem copy = copy_between(source, target);
    copy.target = Intermediates::resolve(target.data, context);
    backend.copy(copy, context);
  });
}

/// Lays out a copy with its channels last and padded, in lines of `width` pixels, after `lead` pixels of zeros.
/// The result starts at those zeros.
TensorView stage(Role role, const TensorView& view, int64_t channels, int64_t width, int64_t lead,
                 Intermediates& intermediates) {
  const TensorView source = view.permuted({0, kDepth, kHeight, kWidth, 1});
  TensorView target = TensorView::dense(
      nullptr, view.dtype, {view.shape[0], view.shape[kDepth], view.shape[kHeight], width, channels}, view.device);
  const int bytes = size_of(view.dtype);
  std::byte* const data = intermediates.add(role, (target.elements() + (lead * channels)) * bytes);
  target.data = data + (lead * channels * bytes);
  copy_before(source, target, intermediates);
  if (lead > 0) {
    copy_before(TensorView::dense(view.data, view.dtype, {0}, view.device),
                TensorView::dense(data, view.dtype, {lead * channels}, view.device), intermediates);
  }
  target.data = data;
  return target.permuted({0, 4, 1, 2, 3});
}

/// The zeros after a line also pad the start of the next.
std::shared_ptr<const Work> folded_work(Convolution conv) {
  const auto [stride, before, dilation] = std::exchange(conv.axes.back(), {});
  const int64_t channels = padded_channels(conv), taps = conv.weight.shape[kWidth], outputs = conv.out.shape[kWidth];
  const int64_t width = greater(conv.image.shape[kWidth] + before, ((outputs - 1) * stride) + taps - before);
  Intermediates intermediates;
  conv.weight = stage(kWeight, conv.weight, channels, taps, 0, intermediates);
  conv.image = stage(kA, conv.image, channels, width, before, intermediates);
  conv.weight.shape[1] = conv.image.shape[1] = taps * channels;
  conv.weight.shape[kWidth] = 1;
  conv.image = sliced(conv.image, kWidth, 0, outputs, stride);
  return sequence_work({product_of(conv)}, conv.image.device, "", std::move(intermediates));
}

/// With few filters, a convolution takes time with the rows of k-tiles that it loads. The constants are an H100's.
double saved_nanoseconds(const Convolution& conv, const DeviceFacts& device) {
  constexpr double kRowNs = 2.7, kSplitSectors = 1.5, kThinKernel = 1.3, kLaunchNs = 2000, kCopiedByteNs = 1e-3;
  const TensorView &image = conv.image, &weight = conv.weight;
  const int64_t filters = conv.problem.n, taps = weight.shape[kWidth];
  const int64_t bytes = image.shape[1] * size_of(image.dtype), padded_bytes = round_up(bytes, kSectorBytes);
  const bool is_half = size_of(image.dtype) == 2;
  // Kernels for thin convolutions are faster with the fewest channels or filters.
  if (bytes <= kChunkBytes || (is_half && filters * weight.shape[kHeight] * taps <= 80)) return 0;
  const double tiles = greater(real(filters) / 128, 1.0);
  double rows = real(taps * ceil_div(bytes, kKTileBytes)) * tiles;
  if (round_up(bytes, kChunkBytes) < padded_bytes) rows *= kSplitSectors;
  if (2 * bytes <= kKTileBytes && weight.shape[kDepth] == 1 && (is_half || conv.problem.precision == Precision::fast))
    rows = lesser(rows, kThinKernel * real(taps * bytes * ceil_div(filters, 32)) / kKTileBytes);
  rows -= real(ceil_div(taps * padded_bytes, kKTileBytes)) * tiles;
  const double filter_rows = real(conv.out.elements() / filters) * real(extent_of(weight, kDepth, kWidth));
  const bool needs_no_copy = image.strides[1] == 1 && bytes % kChunkBytes == 0;
  const double copying = (2 * kLaunchNs) + (kCopiedByteNs * real(image.elements() * size_of(image.dtype)));
  return (kRowNs * rows * filter_rows / device.processors) - kLaunchNs - (needs_no_copy ? copying : 0);
}

class FoldedRoute final : public Route<Convolution> {
 public:
  [[nodiscard]] std::string_view name() const override { return "folded"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs} | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const Convolution& conv,
                                                 const DeviceFacts& /*device*/) const override {
    constexpr int64_t kMostPixels = 8, kMostChannels = 1024;
    const auto& [stride, before, dilation] = conv.along(kWidth);
    const int64_t taps = conv.weight.shape[kWidth];
    if (conv.problem.batch > 1 || conv.image.elements() == 0 || conv.image.shape[1] > kMostChannels)
      return "it takes one group of up to 1024 channels";
    if (taps == 1 || dilation > 1 || conv.weight.shape[kHeight] == 1)
      return "the filter must have several rows, each of several neighbouring taps";
    const int64_t after = ((conv.out.shape[kWidth] - 1) * stride) + taps - before - conv.image.shape[kWidth];
    return std::max({taps / 2, before, after, stride}) > kMostPixels ? "the filter, stride or padding is too wide" : "";
  }

  [[nodiscard]] bool is_preferred(const Convolution& conv, const DeviceFacts& device) const override {
    return !conv.problem.batch_invariant && saved_nanoseconds(conv, device) > 0;
  }

  [[nodiscard]] Plan plan(const Convolution& conv, const DeviceFacts& /*device*/,
                          std::string_view variant) const override {
    if (!variant.empty()) throw std::invalid_argument("the route has no variants");
    const std::shared_ptr<const Work> work = folded_work(conv);
    return {work->workspace_bytes(), work};
  }

  void launch(const Convolution& /*conv*/, const Plan& plan, const LaunchContext& context) const override {
    plan.settings<std::shared_ptr<const Work>>()->launch(context);
  }
};

}  // namespace

const Route<Convolution>& folded_convolution_route() {
  static const FoldedRoute route;
  return route;
}

}  // namespace tilewright
