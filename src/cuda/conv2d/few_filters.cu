// The route "few_filters". Each pixel of a patch goes once, straight from memory, against every tap of every filter.
// The products meet in shared memory, where each output adds up those of its neighbours. A filter's frames count as
// further channels.
#include "cuda/conv2d/few_channels.hpp"
#include "cuda/conv2d/thin.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "kernels/common/visit_type.hpp"

namespace tilewright::conv2d_thin {
namespace {

constexpr int kThreads = 256;
constexpr int kPatchWidth = 32;
constexpr int kFewTiles = 4, kMostTiles = 10;  // A tile has 8 columns, and a column is one tap of one filter.

struct FewFilters {
  Layer layer;
  Tiling tiling;
  int patch_height;
  int steps;  ///< A frame has this many, and each takes 32 channels.
  int tiles;

  // Shared memory holds the filters, in the order that lanes read them, and then each column's products.
  [[nodiscard]] TW_FN int columns() const { return layer.taps() * layer.filters; }
  [[nodiscard]] TW_FN int filter_chunks() const { return layer.conv.filter_depth * steps * tiles * 32; }
  [[nodiscard]] TW_FN int column_pitch() const { return (patch_height * kPatchWidth) + 4; }
  [[nodiscard]] int shared_bytes() const { return (filter_chunks() * kChunkBytes) + (columns() * column_pitch() * 4); }
};

template <int Tiles>
TW_DEVICE void load_filters(const FewFilters& params, Chunk* filters) {
  const Layer& layer = params.layer;
  for (int i = static_cast<int>(threadIdx.x); i < params.filter_chunks(); i += kThreads) {
    const int column = (i / 32 % Tiles * 8) + (i % 32 / 4);
    const int step = i / 32 / Tiles;
    const int channel = (step % params.steps * 32) + (i % 4 * 8);
    const int tap = (step / params.steps * layer.taps()) + (column % layer.taps());
    const auto* const source = static_cast<const uint16_t*>(layer.w.data) +
                               (column / layer.taps() * layer.w.row_stride) + (tap * layer.conv.channels) + channel;
    const bool real = column < params.columns() && channel < layer.conv.channels;
    ptx::cp_async_16(static_cast<uint32_t>(__cvta_generic_to_shared(filters + i)), source, real ? kChunkBytes : 0);
  }
  ptx::cp_async_commit_group();
  ptx::cp_async_wait_group<0>();
}

/// A thread has two pixels of one frame. Its 8 channels of each are its share of k in two MMAs.
template <DType Type, int Tiles>
TW_DEVICE void multiply_frame(const FewFilters& params, const uint16_t* const (&sources)[2], const int (&channels)[2],
                              const Chunk* filters, float (&acc)[Tiles][4]) {
  constexpr int kInFlight = 4;
  const int lane = static_cast<int>(threadIdx.x % 32);
  for (int step = 0; step < params.steps; step += kInFlight) {
    Chunk pixels[kInFlight][2];
    TW_UNROLL
    for (int i = 0; i < 2 * kInFlight; ++i) {
      const int channel = ((step + (i / 2)) * 32) + (lane % 4 * 8);
      pixels[i / 2][i % 2] = channel < channels[i % 2] ? load_words<4>(sources[i % 2] + channel) : Chunk{};
    }
    TW_UNROLL
    for (int i = 0; i < kInFlight * Tiles; ++i) {
      if (step + (i / Tiles) >= params.steps) break;
      const Chunk filter = filters[(((step * Tiles) + i) * 32) + lane];
      const auto& [near, far] = pixels[i / Tiles];
      float* const sum = acc[i % Tiles];
      TW_UNROLL
      for (int k = 0; k < 4; k += 2) {
        ptx::MmaSync<Type>::run(sum[0], sum[1], sum[2], sum[3],
                                {near.word[k], far.word[k], near.word[k + 1], far.word[k + 1]},
                                {filter.word[k], filter.word[k + 1]});
      }
    }
  }
}

/// One warp's 16 pixels, from the patch's pixel `first`.
template <DType Type, int Tiles>
TW_DEVICE void multiply(const FewFilters& params, Tiling::Corner corner, int first, const Chunk* filters,
                        float* products) {
  const Layer& layer = params.layer;
  const ConvGeometry& conv = layer.conv;
  const int lane = static_cast<int>(threadIdx.x % 32);
  const int y = (corner.y * conv.stride_h) - conv.pad_top + (first / kPatchWidth);
  const int x = (corner.x * conv.stride_w) - conv.pad_left + (first % kPatchWidth) + (lane / 4);
  const uint16_t* const in_first_frame = layer.pixel<2>(corner.image / conv.out_depth, y, x);
  int frame = (corner.image % conv.out_depth * conv.stride_d) - conv.pad_front;
  float acc[Tiles][4] = {};
  TW_NO_UNROLL
  for (int tap = 0; tap < conv.filter_depth; ++tap, frame += conv.dilation_d, filters += params.steps * Tiles * 32) {
    const uint16_t* const near = in_first_frame + (frame * conv.frame_stride);
    const int channels = frame >= 0 && frame < conv.depth ? conv.channels : 0;
    multiply_frame<Type>(params, {near, near + (8 * conv.pixel_stride)},
                         {layer.holds(y, x) ? channels : 0, layer.holds(y, x + 8) ? channels : 0}, filters, acc);
  }
  TW_UNROLL
  for (int i = 0; i < 4 * Tiles; ++i) {
    const int column = (i / 4 * 8) + (lane % 4 * 2) + (i % 2);
    if (column >= params.columns()) continue;
    products[(column * params.column_pitch()) + first + (lane / 4) + (i % 4 / 2 * 8)] = acc[i / 4][i % 4];
  }
}

TW_DEVICE void finish(const FewFilters& params, Tiling::Corner corner, const float* products) {
  const Layer& layer = params.layer;
  const ConvGeometry& conv = layer.conv;
  const int x = static_cast<int>(threadIdx.x % 32);
  if (x >= lesser(params.tiling.width, conv.out_width - corner.x)) return;
  for (int y = static_cast<int>(threadIdx.x / 32); y < lesser(params.tiling.height, conv.out_height - corner.y);
       y += kThreads / 32) {
    const float* column = products + (y * conv.stride_h * kPatchWidth) + (x * conv.stride_w);
    for (int filter = 0; filter < layer.filters; ++filter) {
      float sum = 0.0F;
      TW_NO_UNROLL
      for (int r = 0; r < conv.filter_height; ++r) {
        TW_NO_UNROLL
        for (int s = 0; s < conv.filter_width; ++s, column += params.column_pitch()) {
          sum += column[(r * conv.dilation_h * kPatchWidth) + (s * conv.dilation_w)];
        }
      }
      finish_element(layer.epilogue, 0, layer.output_row(corner.image, corner.y + y, corner.x + x), filter, sum, 0.0F);
    }
  }
}

template <DType Type, int Tiles>
__global__ void __launch_bounds__(kThreads, Tiles == kFewTiles ? 3 : 2)
    conv2d_few_filters(const __grid_constant__ FewFilters params) {
  extern __shared__ Chunk memory[];
  auto* const products = reinterpret_cast<float*>(memory + params.filter_chunks());
  const Tiling::Corner corner = params.tiling.corner_by_frames(blockIdx.x, params.layer.conv.out_depth);
  const bool gated = is_gated(params.layer.epilogue.activation);
  __builtin_assume(!gated);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  load_filters<Tiles>(params, memory);
  __syncthreads();
  for (int first = static_cast<int>(threadIdx.x / 32 * 16); first < params.patch_height * kPatchWidth;
       first += kThreads / 2) {
    multiply<Type, Tiles>(params, corner, first, memory, products);
  }
  __syncthreads();
  finish(params, corner, products);
}

FewFilters describe(const GemmProblem& problem, int patch_height) {
  const ConvGeometry& conv = problem.conv;
  const auto outputs = [](int extent, int stride, int taps, int dilation) {
    return static_cast<int>((extent - reach(1, stride, taps, dilation)) / stride) + 1;
  };
  const Layer layer = Layer::of(problem);
  return {.layer = layer,
          .tiling = Tiling::of(conv, outputs(patch_height, conv.stride_h, conv.filter_height, conv.dilation_h),
                               outputs(kPatchWidth, conv.stride_w, conv.filter_width, conv.dilation_w)),
          .patch_height = patch_height,
          .steps = ceil_div(conv.channels, 32),
          .tiles = layer.taps() * layer.filters <= 8 * kFewTiles ? kFewTiles : kMostTiles};
}

class FewFiltersRoute final : public PlainRoute<GemmProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "few_filters"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::half_inputs, Feature::convolution, Feature::convolution_3d, Feature::dense_weight} |
           kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device) const override {
    const ConvGeometry& conv = problem.conv;
    if (problem.n * conv.filter_height * conv.filter_width > 8 * kMostTiles) {
      return "it takes filters that have at most 80 taps in all, for each frame";
    }
    if (!has_small_indices(problem)) return "its indices are 32-bit";
    if (!has_vector_pixels(problem) || !has_vector_rows(problem.w, 1, problem.n))
      return "pixels and filter taps must be aligned to 16 bytes";
    const bool fits = reach(1, 1, conv.filter_height, conv.dilation_h) <= kShortPatch &&
                      reach(1, 1, conv.filter_width, conv.dilation_w) <= kShortPatch &&
                      describe(problem, kShortPatch).shared_bytes() <= device.shared_bytes;
    return fits ? "" : "the filters and a patch do not fit in shared memory";
  }

  /// Every pixel of a patch is multiplied, whatever the stride. On Hopper, a small image is better served by split-K.
  /// `few_channels` is faster where it loads whole quads, unless the filters are very few.
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override {
    const ConvGeometry& conv = problem.conv;
    const bool suits_quads = conv.channels <= kMostChannels && conv.channels % 4 == 0 && !conv.is_3d();
    if (problem.n > (suits_quads ? 2 : 8)) return false;
    const int64_t pixels = problem.batch_invariant ? INT32_MAX : problem.m;
    return device.architecture != 90 ||
           (conv.stride_h * conv.stride_w == 1 && pixels >= 256 * lesser(conv.channels, 64));
  }

  /// A tall patch reads fewer pixels twice, but needs room for two blocks and enough tiles to fill the device.
  void launch(const GemmProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    FewFilters params = describe(problem, 2 * kShortPatch);
    if (2 * params.shared_bytes() > context.device.shared_bytes ||
        params.tiling.count(problem.conv) < int64_t{3} * context.device.processors) {
      params = describe(problem, kShortPatch);
    }
    const bool few = params.tiles == kFewTiles;
    const auto kernel = visit_type<DType::bf16, DType::f16>(problem.a.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      return few ? conv2d_few_filters<kType, kFewTiles> : conv2d_few_filters<kType, kMostTiles>;
    });
    cuda::launch(kernel,
                 {.grid = dim3(static_cast<unsigned>(params.tiling.count(problem.conv))),
                  .block = dim3(kThreads),
                  .shared_bytes = params.shared_bytes(),
                  .use_pdl = true},
                 params, context);
  }

 private:
  static constexpr int kShortPatch = 8;
};

}  // namespace
}  // namespace tilewright::conv2d_thin

const tilewright::GemmRoute& tilewright::cuda::few_filters_route() {
  static const conv2d_thin::FewFiltersRoute route;
  return route;
}
