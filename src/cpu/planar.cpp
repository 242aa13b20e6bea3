#include "cpu/planar.hpp"

#include "core/views.hpp"
#include "cpu/kernels.hpp"

namespace tilewright::cpu {
namespace {

constexpr int kHeight = Convolution::kHeight, kWidth = Convolution::kWidth;
constexpr int kMostHalo = 16;
constexpr int kMostCols = 256;
constexpr int kLeastCols = 16;

/// A patch of this size stays in L2. One of the least tile may be larger.
constexpr int64_t kUsualPatchWords = 48 * 1024;

PlanarConv::Axis axis_of(const Convolution& conv, int axis) {
  const auto& [stride, before, dilation] = conv.along(axis);
  const int64_t reach = (conv.weight.shape[axis] - 1) * dilation;
  return {.extent = conv.image.shape[axis],
          .outputs = conv.out.shape[axis],
          .stride = static_cast<int>(stride),
          .before = static_cast<int>(before),
          .phases = stride == 2 && reach > 0 && dilation % 2 == 1 ? 2 : 1,
          .halo = static_cast<int>(reach / stride)};
}

int64_t patch_words(const Convolution& conv, const PlanarConv::Axis& y, const PlanarConv::Axis& x) {
  return extent_of(conv.weight, 1, kHeight) * y.phases * x.phases * PlanarConv::plane_words(y, x);
}

/// A pointwise filter sees an image whose rows touch as one long row.
bool is_one_row(const Convolution& conv, const PlanarConv::Axis& y, const PlanarConv::Axis& x) {
  const auto is_plain = [](const PlanarConv::Axis& axis) {
    return axis.stride == 1 && axis.before == 0 && axis.halo == 0 && axis.extent == axis.outputs;
  };
  const auto rows_touch = [](const TensorView& view) {
    return view.strides[kHeight] == view.shape[kWidth] * view.strides[kWidth];
  };
  return is_plain(y) && is_plain(x) && rows_touch(conv.image) && rows_touch(conv.out) &&
         (!conv.residual || rows_touch(*conv.residual));
}

}  // namespace

std::string_view PlanarConv::why_unsupported(const Convolution& conv) {
  const int64_t taps = extent_of(conv.weight, 1, conv.weight.rank);
  if (taps == 0 || taps > kMostTaps) return "a filter must have from 1 to 2048 weights";
  if (!collapse(conv.weight, 1, conv.weight.rank)) return "a filter's weights must be evenly spaced, channels first";
  const Axis y = axis_of(conv, kHeight);
  Axis x = axis_of(conv, kWidth);
  if (greater(y.stride, x.stride) > 2 || greater(y.halo, x.halo) > kMostHalo) {
    return "it takes strides of 1 and 2, and filters that reach at most 16 strides";
  }
  x.tile = kLeastCols;
  return patch_words(conv, y, x) + kOverrun > kAccumulatorWords ? "the filter reaches too far for its channels" : "";
}

PlanarConv::PlanarConv(const Convolution& convolution)
    : conv(convolution), y(axis_of(conv, kHeight)), x(axis_of(conv, kWidth)) {
  const bool one_row = is_one_row(conv, y, x);
  if (one_row) {
    x.extent = x.outputs *= y.outputs;
    y.extent = y.outputs = 1;
  }
  // A tile is halved until it fits, so that the last one along an axis is never much smaller.
  const auto cut = [](Axis& axis, int64_t most) {
    axis.tile = static_cast<int>(ceil_div(axis.outputs, ceil_div(axis.outputs, most)));
  };
  cut(x, one_row ? kMostPixels : kMostCols);
  cut(y, kMostPixels / pitch());
  while (patch_words(conv, y, x) > kUsualPatchWords && (y.tile > 1 || x.tile > kLeastCols)) {
    const bool is_tall = y.tile > 1 && (y.tile > 4 * y.halo || x.tile <= 4 * kLeastCols);
    is_tall ? cut(y, ceil_div(y.tile, 2)) : cut(x, ceil_div(x.tile, 2));
  }
  if (one_row) x.tile = round_up(x.tile, kLeastCols);

  const int64_t planes = extent_of(conv.weight, 1, kHeight);
  for (int64_t channel = 0; channel < planes; ++channel) {
    for (int64_t r = 0; r < conv.weight.shape[kHeight]; ++r) {
      for (int64_t s = 0; s < conv.weight.shape[kWidth]; ++s) {
        const int64_t down = r * conv.along(kHeight).dilation;
        const int64_t right = s * conv.along(kWidth).dilation;
        const int64_t index = (((channel * y.phases) + (down % y.stride)) * x.phases) + (right % x.stride);
        offsets.push_back(static_cast<int>((index * plane()) + (down / y.stride * pitch()) + (right / x.stride)));
      }
    }
  }
  if (conv.along(kHeight).dilation == 1 && conv.weight.shape[kHeight] > y.stride) link_chains();
}

void PlanarConv::link_chains() {
  const auto height = static_cast<int>(conv.weight.shape[kHeight]);
  const auto width = static_cast<int>(conv.weight.shape[kWidth]);
  chain_step = y.stride * width;
  for (int start = 0; start < std::ssize(offsets); start += height * width) {
    for (int phase = 0; phase < y.stride; ++phase) {
      int first = start + (phase * width);
      for (int left = ceil_div(height - phase, y.stride); left > 0;) {
        const int length = chain_length(left);
        for (int tap = first; tap < first + width; ++tap) chains.push_back({offsets[tap], tap, length});
        first += length * chain_step;
        left -= length;
      }
    }
  }
}

int64_t PlanarConv::tiles() const {
  return conv.out.shape[0] * conv.problem.batch * conv.out.shape[Convolution::kDepth] * y.tiles() * x.tiles();
}

}  // namespace tilewright::cpu
