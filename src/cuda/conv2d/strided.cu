// The route "strided", for convolutions with so little arithmetic that copying them into another layout would cost
// more than they do. It takes every tensor as it lies. A thread has one filter at a few outputs of one column, and
// neighbouring threads follow the output's dense axis.
#include "core/views.hpp"
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/predicated.cuh"
#include "cuda/routes.hpp"
#include "kernels/common/fast_divmod.hpp"
#include "kernels/common/visit_type.hpp"
#include "kernels/epilogue/stock.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kOutputs = 8;
constexpr int kHeight = Convolution::kHeight, kWidth = Convolution::kWidth;

/// Offsets within an image are 32-bit.
struct Images {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t image = 0;
  int channel = 0, row = 0, col = 0;

  static Images of(const TensorView& view) {
    const auto stride = [&](int axis) { return static_cast<int>(view.shape[axis] > 1 ? view.strides[axis] : 0); };
    return {view.data, view.dtype, view.strides[0], stride(1), stride(kHeight), stride(kWidth)};
  }

  [[nodiscard]] TW_DEVICE int64_t offset(int image_at, int channel_at, int y, int x) const {
    return (image_at * image) + (channel_at * channel) + (y * row) + (x * col);
  }
};

struct Axis {
  int extent, outputs, taps, stride, before, dilation;
};

struct Strided {
  Images x, w, out, residual;
  VectorRef bias;
  Activation activation;
  Axis down, across;
  FastDivmod filters, group_filters, columns, runs;
  int channels;  ///< A group has this many.
  int threads;
  bool channels_last;
};

/// `Span` taps of a column are taken together, which needs this `Stride` and no dilation. A span of 1 takes any
/// geometry.
template <DType Type, int Span, int Stride>
TW_DEVICE void add_taps(const Strided& params, const Bits<size_of(Type)>* column, int y,
                        const Bits<size_of(Type)>* weights, bool is_inside, Array<float, kOutputs>& acc) {
  constexpr int kInputs = ((kOutputs - 1) * Stride) + Span;
  const int spacing = Span == 1 ? params.down.stride : 1;
  const unsigned extent = is_inside ? params.down.extent : 0;
  const int64_t step = int64_t{spacing} * params.x.row;
  column += int64_t{y} * params.x.row;
  Bits<size_of(Type)> loaded[kInputs];
  TW_UNROLL
  for (int i = 0; i < kInputs; ++i, y += spacing, column += step)
    loaded[i] = ptx::ld_global_if(column, static_cast<unsigned>(y) < extent, size_of(Type) == 4);
  TW_UNROLL
  for (int tap = 0; tap < Span; ++tap) {
    const float weight = load_float(weights, Type, tap * params.w.row);
    TW_UNROLL
    for (int i = 0; i < kOutputs; ++i) acc[i] = fmaf(load_float(loaded, Type, (i * Stride) + tap), weight, acc[i]);
  }
}

template <DType Type, int Span, int Stride>
__global__ void __launch_bounds__(kThreads) conv2d_strided(const __grid_constant__ Strided params) {
  using Element = Bits<size_of(Type)>;
  auto image = static_cast<int>((blockIdx.x * kThreads) + threadIdx.x);
  const bool has_outputs = image < params.threads;
  int filter = params.channels_last ? params.filters.divmod(image) : 0;
  const int out_x = params.columns.divmod(image);
  const int out_y = params.runs.divmod(image) * kOutputs;
  if (!params.channels_last) filter = params.filters.divmod(image);
  int group = filter;
  params.group_filters.divmod(group);
  Gpu::pdl_wait();
  if (!has_outputs) return;

  const float bias = element_or(params.bias, 0, filter, 0.0F);
  const Element* source =
      static_cast<const Element*>(params.x.data) + params.x.offset(image, group * params.channels, 0, 0);
  const Element* weights = static_cast<const Element*>(params.w.data) + (filter * params.w.image);
  Array<float, kOutputs> acc{};
  TW_NO_UNROLL
  for (int channel = 0; channel < params.channels; ++channel, source += params.x.channel, weights += params.w.channel) {
    TW_NO_UNROLL
    for (int r = 0; r < (Span == 1 ? params.down.taps : 1); ++r) {
      const int y = (out_y * params.down.stride) - params.down.before + (r * params.down.dilation);
      int x = (out_x * params.across.stride) - params.across.before;
      TW_NO_UNROLL
      for (int s = 0; s < params.across.taps; ++s, x += params.across.dilation) {
        add_taps<Type, Span, Stride>(params, source + (int64_t{x} * params.x.col), y,
                                     weights + (r * params.w.row) + (s * params.w.col),
                                     static_cast<unsigned>(x) < static_cast<unsigned>(params.across.extent), acc);
      }
    }
  }

  TW_UNROLL
  for (float& sum : acc.items) sum += bias;
  visit(params.activation, ActivateAll<kOutputs, /*Gates=*/false>{acc.items});
  const int outputs = params.down.outputs - out_y;
  if (const Images& residual = params.residual; residual.data != nullptr) {
    const int64_t first = residual.offset(image, filter, out_y, out_x);
    const Array<float, kOutputs> terms =
        load_vec<kOutputs>(residual.data, residual.dtype, first, residual.row, lesser(outputs, kOutputs));
    TW_UNROLL
    for (int i = 0; i < kOutputs; ++i) acc[i] += terms[i];
  }
  const Images& out = params.out;
  store_vec({.data = out.data, .col_stride = out.row, .dtype = out.dtype}, out.offset(image, filter, out_y, out_x),
            lesser(outputs, kOutputs), acc);
}

template <DType Type>
auto kernel_for(const Axis& down) {
  const auto is = [&](int span, int stride) {
    return down.taps == span && down.stride == stride && down.dilation == 1;
  };
  if (is(3, 1)) return conv2d_strided<Type, 3, 1>;
  if (is(3, 2)) return conv2d_strided<Type, 3, 2>;
  if (is(5, 1)) return conv2d_strided<Type, 5, 1>;
  if (is(5, 2)) return conv2d_strided<Type, 5, 2>;
  if (is(7, 1)) return conv2d_strided<Type, 7, 1>;
  return is(7, 2) ? conv2d_strided<Type, 7, 2> : conv2d_strided<Type, 1, 1>;
}

Axis axis_of(const Convolution& conv, int axis) {
  const auto narrow = [](int64_t value) { return static_cast<int>(value); };
  const auto& [stride, before, dilation] = conv.along(axis);
  return {narrow(conv.image.shape[axis]),
          narrow(conv.out.shape[axis]),
          narrow(conv.weight.shape[axis]),
          narrow(stride),
          narrow(before),
          narrow(dilation)};
}

int64_t threads_of(const Convolution& conv) {
  return extent_of(conv.out, 0, kHeight) * ceil_div(conv.out.shape[kHeight], kOutputs) * conv.out.shape[kWidth];
}

bool has_small_images(const TensorView& view) {
  int64_t reach = 0;
  for (int axis = 1; axis < view.rank; ++axis) reach += (view.shape[axis] - 1) * std::abs(view.strides[axis]);
  return reach <= INT32_MAX;
}

class StridedRoute final : public PlainRoute<Convolution> {
 public:
  [[nodiscard]] std::string_view name() const override { return "strided"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs} | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const Convolution& conv,
                                                 const DeviceFacts& /*device*/) const override {
    constexpr int kDepth = Convolution::kDepth;
    if (conv.image.shape[kDepth] != 1 || conv.weight.shape[kDepth] != 1 || conv.out.shape[kDepth] != 1 ||
        conv.along(kDepth).before > 0) {
      return "it takes images of one frame";
    }
    const bool small = has_small_images(conv.image) && has_small_images(conv.weight) && has_small_images(conv.out) &&
                       (!conv.residual || has_small_images(*conv.residual));
    return small && threads_of(conv) < (1 << 30) && conv.along(kHeight).stride < (1 << 20) ? ""
                                                                                           : "its indices are 32-bit";
  }

  /// The other routes copy an image whose channels come first or are no whole chunks, and have no tuned kernel for
  /// narrow groups of full fp32. The limits on a filter's weights are where those routes overtake this one on an H100.
  [[nodiscard]] bool is_preferred(const Convolution& conv, const DeviceFacts& /*device*/) const override {
    const int64_t channels = conv.weight.shape[1];
    const int64_t weights = extent_of(conv.weight, 1, conv.weight.rank);
    const int bytes = size_of(conv.image.dtype);
    const bool channels_last = conv.image.strides[1] == 1 && conv.out.strides[1] == 1;
    const bool has_chunks = channels_last && conv.image.shape[1] * bytes % kChunkBytes == 0;
    if (conv.problem.batch > 1) {
      if (has_chunks && channels == conv.problem.n && (channels == 1 || (channels == 4 && weights > 4))) return false;
      if (has_chunks && weights == channels && channels >= 16) return false;
      const bool is_thin_tf32 = conv.problem.precision == Precision::fast && channels <= 16 && weights > channels &&
                                (channels_last || channels > 4);
      if (channels == 1 || weights <= 4 || (bytes == 4 && channels < 32 && !is_thin_tf32)) return true;
      if (!channels_last && channels <= 8) return weights <= 72;
    }
    return !has_chunks && weights <= (channels_last ? (bytes == 4 ? 27 : 4) : 18);
  }

  void launch(const Convolution& conv, const Plan& /*plan*/, const LaunchContext& context) const override {
    const Strided params{.x = Images::of(conv.image),
                         .w = Images::of(conv.weight),
                         .out = Images::of(conv.out),
                         .residual = conv.residual ? Images::of(*conv.residual) : Images{},
                         .bias = conv.problem.epilogue.bias,
                         .activation = conv.problem.epilogue.activation,
                         .down = axis_of(conv, kHeight),
                         .across = axis_of(conv, kWidth),
                         .filters = FastDivmod::of(conv.out.shape[1]),
                         .group_filters = FastDivmod::of(conv.problem.n),
                         .columns = FastDivmod::of(conv.out.shape[kWidth]),
                         .runs = FastDivmod::of(ceil_div(conv.out.shape[kHeight], kOutputs)),
                         .channels = static_cast<int>(conv.weight.shape[1]),
                         .threads = static_cast<int>(threads_of(conv)),
                         .channels_last = conv.out.strides[1] == 1};
    const auto kernel =
        visit_float_type(conv.image.dtype, [&](auto type) { return kernel_for<decltype(type)::value>(params.down); });
    const auto blocks = static_cast<unsigned>(ceil_div(params.threads, kThreads));
    cuda::launch(kernel, {.grid = blocks, .block = kThreads, .use_pdl = true}, params, context);
  }
};

}  // namespace

const Route<Convolution>& strided_convolution_route() {
  static const StridedRoute route;
  return route;
}

}  // namespace tilewright::cuda
