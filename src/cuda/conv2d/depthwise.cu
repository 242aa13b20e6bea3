// The route "depthwise". A thread takes 16 bytes of channels at four neighbouring outputs, which share their inputs.
// Threads of a block take neighbouring rows, so that L1 serves the rest. A narrow group lies within a thread's
// channels.
#include "cuda/conv2d/thin.cuh"
#include "kernels/common/visit_type.hpp"

namespace tilewright::conv2d_thin {
namespace {

constexpr int kThreads = 128;
constexpr int kResidents = 4;
constexpr int kOutputs = 4;
constexpr int kMostLanes = 16;
constexpr int kNarrowGroup = 4;

struct Depthwise {
  Layer layer;  ///< It is described as one group with a filter for each channel.
  int lanes;    ///< A block has this many threads along the channels.
  unsigned runs_across, runs;

  [[nodiscard]] TW_DEVICE Tiling::Corner corner(unsigned run) const {
    const unsigned column = run / layer.conv.out_height;
    return {static_cast<int>(column / runs_across), static_cast<int>(run % layer.conv.out_height),
            static_cast<int>(column % runs_across * kOutputs)};
  }
};

/// Shared memory holds fp32 weights by (tap, channel of a group, half of a thread's filters, lane).
template <DType Type, int Group>
TW_DEVICE void load_filters(const Depthwise& params, float* filters) {
  constexpr int kCount = kChunkBytes / size_of(Type);
  const Layer& layer = params.layer;
  const int block_channels = params.lanes * kCount;
  const int k = layer.taps() * Group;
#pragma unroll 4
  for (int i = static_cast<int>(threadIdx.x); i < block_channels * k; i += kThreads) {
    const int local = i / k;
    const int tap = i % k;
    const int channel = lesser(static_cast<int>(blockIdx.x * block_channels) + local, layer.filters - 1);
    filters[(tap * block_channels) + (local % kCount / 4 * params.lanes * 4) + (local / kCount * 4) + (local % 4)] =
        load_float(layer.w.data, Type, offset_of(layer.w, channel / Group, channel % Group, tap));
  }
}

/// `Span` taps of a row are taken together, which needs this `Stride` and no dilation. A span of 1 takes any geometry.
template <DType Type, int Span, int Stride, int Group, int Count>
TW_DEVICE void add_taps(const Depthwise& params, const Bits<size_of(Type)>* source, int x, const float* filters,
                        Array<float, Count> (&acc)[kOutputs]) {
  constexpr int kInputs = ((kOutputs - 1) * Stride) + Span;
  const ConvGeometry& conv = params.layer.conv;
  const int spacing = Span == 1 ? conv.stride_w : 1;
  Chunk inputs[kInputs];
  TW_UNROLL
  for (int i = 0; i < kInputs; ++i, source += spacing * conv.pixel_stride) {
    const bool inside =
        static_cast<unsigned>(x) + (i * static_cast<unsigned>(spacing)) < static_cast<unsigned>(conv.width);
    inputs[i] = inside ? load_words<4>(source) : Chunk{};
  }
  TW_UNROLL
  for (int first = 0; first < Count; first += 4) {
    TW_UNROLL
    for (int k = 0; k < Span * Group; ++k) {
      const auto taps = decode<DType::f32, 4>(load_words<4>(filters + (((k * Count) + first) * params.lanes)));
      TW_UNROLL
      for (int i = 0; i < 4 * kOutputs; ++i) {
        const int filter = first + (i % 4);
        const float input =
            decode<Type, Count>(inputs[(i / 4 * Stride) + (k / Group)])[(filter / Group * Group) + (k % Group)];
        acc[i / 4][filter] = fmaf(input, taps[i % 4], acc[i / 4][filter]);
      }
    }
  }
}

template <DType Type, int Span, int Stride, int Group = 1>
__global__ void __launch_bounds__(kThreads, kResidents) conv2d_depthwise(const __grid_constant__ Depthwise params) {
  constexpr int kCount = kChunkBytes / size_of(Type);
  extern __shared__ Chunk memory[];
  const Layer& layer = params.layer;
  const ConvGeometry& conv = layer.conv;
  ptx::pdl_wait();
  load_filters<Type, Group>(params, reinterpret_cast<float*>(memory));
  __syncthreads();
  const unsigned lane = threadIdx.x % params.lanes;
  const unsigned block_runs = kThreads / params.lanes;
  const auto channel = static_cast<int>(((blockIdx.x * params.lanes) + lane) * kCount);
  if (channel >= layer.filters || threadIdx.x / params.lanes >= block_runs) return;
  const auto bias = load_vec_or<kCount>(layer.epilogue.bias, 0, channel, kCount, 0.0F);

  for (unsigned run = (blockIdx.y * block_runs) + (threadIdx.x / params.lanes); run < params.runs;
       run += gridDim.y * block_runs) {
    const auto [image, out_y, out_x] = params.corner(run);
    Array<float, kCount> acc[kOutputs] = {bias, bias, bias, bias};
    for (int r = 0; r < conv.filter_height; ++r) {
      const int y = (out_y * conv.stride_h) - conv.pad_top + (r * conv.dilation_h);
      if (!layer.holds(y, 0)) continue;
      TW_NO_UNROLL
      for (int s = 0; s < (Span == 1 ? conv.filter_width : 1); ++s) {
        const int x = (out_x * conv.stride_w) - conv.pad_left + (s * conv.dilation_w);
        const Chunk* const filters =
            memory + lane + (((r * conv.filter_width) + s) * Group * params.lanes * kCount / 4);
        add_taps<Type, Span, Stride, Group>(params, layer.pixel<size_of(Type)>(image, y, x) + channel, x,
                                            reinterpret_cast<const float*>(filters), acc);
      }
    }
    const int row = layer.output_row(image, out_y, out_x);
    const int outputs = conv.out_width - out_x;
    finish_runs<Type>(layer, 0, channel, acc, [&](int i) { return i < outputs ? row + i : -1; });
  }
}

template <DType Type>
auto kernel_for(const ConvGeometry& conv) {
  const auto is = [&](int span, int stride) {
    return conv.filter_width == span && conv.stride_w == stride && conv.dilation_w == 1;
  };
  if (conv.channels > 1)
    return is(3, 1) ? conv2d_depthwise<Type, 3, 1, kNarrowGroup> : conv2d_depthwise<Type, 1, 1, kNarrowGroup>;
  if (is(3, 1)) return conv2d_depthwise<Type, 3, 1>;
  if (is(3, 2)) return conv2d_depthwise<Type, 3, 2>;
  if (is(5, 1)) return conv2d_depthwise<Type, 5, 1>;
  return is(7, 1) ? conv2d_depthwise<Type, 7, 1> : conv2d_depthwise<Type, 1, 1>;
}

int chunk_channels(const GemmProblem& problem) { return kChunkBytes / size_of(problem.a.dtype); }

/// Large filters leave room for fewer lanes.
int64_t most_lanes(const GemmProblem& problem, const DeviceFacts& device) {
  return lesser<int64_t>(device.shared_bytes / 2 / (problem.k * chunk_channels(problem) * 4), kMostLanes);
}

bool has_even_channels(const MatrixRef& matrix, const GemmProblem& problem) {
  return problem.n == 1 || problem.batch == 1 || matrix.batch_stride == problem.n * matrix.col_stride;
}

class DepthwiseRoute final : public PlainRoute<GemmProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "depthwise"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs} | kDenseConvolutions | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device) const override {
    if (problem.conv.channels != problem.n || (problem.n != 1 && problem.n != kNarrowGroup))
      return "it takes groups of one or four channels, with a filter for each";
    if (!has_even_channels(problem.epilogue.out, problem) || !has_even_channels(problem.epilogue.residual, problem))
      return "the channels of the output and the residual must be evenly spaced";
    if (!has_small_indices(problem) || most_lanes(problem, device) == 0) return "the layer is too large";
    return problem.batch * problem.n % chunk_channels(problem) != 0 || !has_aligned_pixels(problem)
               ? "pixels must be aligned to 16 bytes"
               : "";
  }

  void launch(const GemmProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const ConvGeometry& conv = problem.conv;
    const int64_t chunks = problem.batch * problem.n / chunk_channels(problem);
    const int64_t across = ceil_div(chunks, most_lanes(problem, context.device));
    Depthwise params{.layer = Layer::of(problem),
                     .lanes = static_cast<int>(ceil_div(chunks, across)),
                     .runs_across = static_cast<unsigned>(ceil_div(conv.out_width, kOutputs))};
    params.runs = params.runs_across * conv.out_height * conv.images;
    EpilogueParams& epilogue = params.layer.epilogue;
    if (problem.n == 1) {
      epilogue.out.col_stride = epilogue.out.batch_stride;
      epilogue.residual.col_stride = epilogue.residual.batch_stride;
      epilogue.bias.stride = epilogue.bias.batch_stride;
    }
    params.layer.filters = static_cast<int>(problem.batch * problem.n);
    params.layer.look_for_vectors(1);
    const int64_t deep = lesser<int64_t>(greater<int64_t>(context.device.processors * kResidents / across, 1),
                                         ceil_div(params.runs, kThreads / params.lanes));
    const DType dtype = problem.a.dtype;
    const auto kernel = visit_float_type(dtype, [&](auto type) { return kernel_for<decltype(type)::value>(conv); });
    cuda::launch(kernel,
                 {.grid = dim3(static_cast<unsigned>(across), static_cast<unsigned>(deep)),
                  .block = dim3(kThreads),
                  .shared_bytes = static_cast<int>(problem.k) * params.lanes * chunk_channels(problem) * 4,
                  .use_pdl = true},
                 params, context);
  }
};

}  // namespace
}  // namespace tilewright::conv2d_thin

const tilewright::GemmRoute& tilewright::cuda::depthwise_route() {
  static const conv2d_thin::DepthwiseRoute route;
  return route;
}
