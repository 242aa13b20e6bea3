// The route "few_channels". A block keeps up to 64 filters in shared memory, and brings in one patch at a time.
// Channels are padded to quads, and a thread's share of an MMA's k is one quad, so taps need no alignment.
// Filters take the MMA's rows, permuted so that a thread's accumulators at one pixel are neighbours.
// TF32's fragments lie in registers as 16-bit ones do, so the loaders take each fp32 channel for two of 16 bits.
#include "cuda/conv2d/few_channels.hpp"
#include "cuda/conv2d/thin.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "cuda/ptx/predicated.cuh"
#include "kernels/common/visit_type.hpp"

namespace tilewright::conv2d_thin {
namespace {

constexpr int kThreads = 128;
constexpr int kTileHeight = 8, kTileWidth = 16;  // Each warp takes two rows.

using Quad = Words<2>;

constexpr int resident_blocks(int filters) { return filters == 16 ? 6 : 4; }

/// Rows of the patch that a thread loads at once. `Quads` says that whole quads are aligned in global memory.
TW_FN constexpr int rows_at_once(bool quads) { return quads ? 5 : 11; }

struct FewChannels {
  Layer layer;
  Tiling tiling;
  int quads;        ///< A pixel has this many groups of four channels.
  int pixel_pitch;  ///< This is counted in quads.
  int steps;        ///< Each step takes four quads.
  int patch_height, patch_width;
  int block_filters;
  int filter_blocks;  ///< One group has this many blocks of filters.
  bool aligned_quads;

  // Shared memory holds the filters, their biases, the patch, and for each quad of k its offset from a pixel.
  [[nodiscard]] TW_FN int filter_chunks() const { return steps * 2 * block_filters; }
  [[nodiscard]] TW_FN int patch_quads() const {
    return round_up(patch_height, rows_at_once(aligned_quads)) * patch_width * pixel_pitch;
  }
  [[nodiscard]] int shared_bytes() const {
    return (filter_chunks() * kChunkBytes) + (block_filters * 4) + (patch_quads() * 8) + (steps * 16);
  }
};

/// Brings `Count` runs of `Elements` elements to shared memory, with zeros for those whose bit of `real` is clear.
/// Runs of several elements are left in flight.
template <int Elements, int Count, class Source, class Target>
TW_DEVICE void move(unsigned real, Source source, Target target) {
  uint32_t elements[Count];
  TW_UNROLL
  for (int i = 0; i < Count; ++i) {
    const bool wanted = ((real >> i) & 1U) != 0;
    if constexpr (Elements == 1) {
      elements[i] = ptx::ld_global_if(source(i), wanted, false);
    } else {
      ptx::cp_async<2 * Elements>(static_cast<uint32_t>(__cvta_generic_to_shared(target(i))), source(i), wanted);
    }
  }
  TW_UNROLL
  for (int i = 0; i < Count; ++i) {
    if constexpr (Elements == 1) *target(i) = static_cast<uint16_t>(elements[i]);
  }
}

/// The bits [from, to), which may reach outside [0, 31).
TW_DEVICE unsigned bits_between(int from, int to) {
  const auto below = [](int bit) { return (1U << lesser(greater(bit, 0), 31)) - 1; };
  return below(to) & ~below(from);
}

/// Stores filters as MMA fragments, by step, MMA and lane. Each warp loads a quarter of them.
template <int Filters, bool Quads>
TW_DEVICE void load_filters(const FewChannels& params, int group, int first_filter, Chunk* filters, int* offsets) {
  constexpr int kUnit = Quads ? 2 : 1;
  constexpr int kVec = Filters / 8;
  const Layer& layer = params.layer;
  const ConvGeometry& conv = layer.conv;
  const auto warp = static_cast<int>(threadIdx.x / 32);
  const int first = first_filter + (warp * 2 * kVec);
  for (int element = static_cast<int>(threadIdx.x % 32 * kUnit); element < params.steps * 16; element += 32 * kUnit) {
    const int k = element / 4;
    const int tap = k / params.quads;
    const int channel = element - (tap * params.quads * 4);
    if (warp == 0 && element % 4 == 0) {
      const int pixel = (tap / conv.filter_width * conv.dilation_h * params.patch_width) +
                        (tap % conv.filter_width * conv.dilation_w);
      offsets[k] = tap < layer.taps() ? (pixel * params.pixel_pitch) + (channel / 4) : -1;
    }
    const uint16_t* const source = static_cast<const uint16_t*>(layer.w.data) + (group * layer.w.batch_stride) +
                                   (first * layer.w.row_stride) + (tap * conv.channels) + channel;
    auto* const target = reinterpret_cast<uint16_t*>(filters + (k / 4 * 2 * Filters) + (warp * 8) + (k % 4)) +
                         (element % 4 / 2 * 4) + (element % 2);
    move<kUnit, 2 * kVec>(
        tap < layer.taps() && channel < conv.channels ? bits_between(0, layer.filters - first) : 0,
        [&](int i) { return source + (i * layer.w.row_stride); },
        [&](int i) { return target + (((i % kVec / 2 * 32) + (i / kVec * 4)) * 8) + (i % 2 * 2); });
  }
}

/// Threads keep their column, so that it is divided only once. The channels that pad a quad are left alone.
template <bool Quads>
TW_DEVICE void load_patch(const FewChannels& params, int group, Tiling::Corner corner, Quad* patch) {
  constexpr int kUnit = Quads ? 4 : 1;
  constexpr int kRows = rows_at_once(Quads);
  const Layer& layer = params.layer;
  const ConvGeometry& conv = layer.conv;
  const int top = (corner.y * conv.stride_h) - conv.pad_top;
  const int row_pitch = params.patch_width * params.pixel_pitch * 4;
  TW_NO_UNROLL
  for (unsigned column = threadIdx.x * kUnit; column < params.patch_width * conv.channels; column += kThreads * kUnit) {
    const auto right = static_cast<int>(column / conv.channels);
    const auto channel = static_cast<int>(column % conv.channels);
    const int x = (corner.x * conv.stride_w) - conv.pad_left + right;
    const int bottom = layer.holds(0, x) ? lesser(conv.height - top, params.patch_height) : 0;
    const uint16_t* source = layer.pixel<2>(corner.image, top, x) + (group * layer.x.batch_stride) + channel;
    uint16_t* target = reinterpret_cast<uint16_t*>(patch + (right * params.pixel_pitch)) + channel;
    TW_NO_UNROLL
    for (int row = 0; row < params.patch_height; row += kRows) {
      move<kUnit, kRows>(
          bits_between(-top - row, bottom - row), [&](int) { return (source += conv.row_stride) - conv.row_stride; },
          [&](int) { return (target += row_pitch) - row_pitch; });
    }
  }
}

/// A warp's pixels are four MMAs of eight: two rows, each in two halves.
template <DType Type, int Filters>
TW_DEVICE void multiply(const FewChannels& params, const Chunk* filters, const Quad* patch, const int* offsets,
                        float (&acc)[4][Filters / 16][4]) {
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const int right = params.layer.conv.stride_w * params.pixel_pitch;
  const int down = params.layer.conv.stride_h * params.patch_width * params.pixel_pitch;
  const Quad* const first = patch + (threadIdx.x / 32 * 2 * down) + (lane / 4 * right);
  const Quad* const firsts[4] = {first, first + (8 * right), first + down, first + down + (8 * right)};
  int offset = offsets[lane % 4];
  TW_NO_UNROLL
  for (int step = 0; step < params.steps; ++step) {
    Quad pixels[4];
    TW_UNROLL
    for (int i = 0; i < 4; ++i) pixels[i] = firsts[i][greater(offset, 0)];
    if (step == params.steps - 1) {  // Zero weights would not hide an infinity.
      TW_UNROLL
      for (Quad& quad : pixels) quad = offset < 0 ? Quad{} : quad;
    }
    offset = offsets[(lesser(step + 1, params.steps - 1) * 4) + (lane % 4)];
    TW_UNROLL
    for (int mma = 0; mma < Filters / 16; ++mma) {
      const Chunk fragment = filters[(step * 2 * Filters) + (mma * 32) + lane];
      TW_UNROLL
      for (int i = 0; i < 4; ++i) {
        float* const sum = acc[i][mma];
        ptx::MmaSync<Type>::run(sum[0], sum[1], sum[2], sum[3], fragment, pixels[i]);
      }
    }
  }
}

template <DType Type, int Filters>
TW_DEVICE void finish(const Layer& layer, int group, int first_filter, Tiling::Corner corner, const float* biases,
                      const float (&acc)[4][Filters / 16][4]) {
  constexpr int kVec = Filters / 8;
  const auto filter = static_cast<int>(threadIdx.x % 32 / 4 * kVec);
  if (first_filter + filter >= layer.filters) return;
  const auto bias = decode<DType::f32, kVec>(load_words<kVec>(biases + filter));
  const int x = corner.x + static_cast<int>(threadIdx.x % 4 * 2);
  TW_UNROLL
  for (int down = 0; down < 2; ++down) {
    const int y = corner.y + static_cast<int>(threadIdx.x / 32 * 2) + down;
    if (y >= layer.conv.out_height) return;
    Array<float, kVec> runs[4];
    TW_UNROLL
    for (int i = 0; i < 4 * kVec; ++i) {
      const int pixel = i / kVec;
      runs[pixel][i % kVec] = acc[(2 * down) + (pixel / 2)][i % kVec / 2][(i % 2 * 2) + (pixel % 2)] + bias[i % kVec];
    }
    const int row = layer.output_row(corner.image, y, x);
    finish_runs<Type>(layer, group, first_filter + filter, runs, [&](int pixel) {
      const int right = (pixel / 2 * 8) + (pixel % 2);
      return x + right < layer.conv.out_width ? row + right : -1;
    });
  }
}

/// Blocks along x take groups and filters, so that those which read one patch run together.
template <DType Type, int Filters, bool Quads>
__global__ void __launch_bounds__(kThreads, resident_blocks(Filters))
    conv2d_few_channels(const __grid_constant__ FewChannels params) {
  extern __shared__ Chunk memory[];
  const Layer& layer = params.layer;
  auto* const biases = reinterpret_cast<float*>(memory + params.filter_chunks());
  auto* const patch = reinterpret_cast<Quad*>(biases + Filters);
  auto* const offsets = reinterpret_cast<int*>(patch + params.patch_quads());
  const auto group = static_cast<int>(blockIdx.x / params.filter_blocks);
  const auto first_filter = static_cast<int>(blockIdx.x % params.filter_blocks * Filters);
  if constexpr (!Quads) {
    for (int i = static_cast<int>(threadIdx.x); i < params.patch_quads(); i += kThreads) patch[i] = {};
    __syncthreads();
  }
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  load_filters<Filters, Quads>(params, group, first_filter, memory, offsets);
  if (threadIdx.x < Filters) {
    biases[threadIdx.x] =
        element_or(layer.epilogue.bias, group, lesser<int>(first_filter + threadIdx.x, layer.filters - 1), 0.0F);
  }
  for (unsigned tile = blockIdx.y; tile < params.tiling.count(layer.conv); tile += gridDim.y) {
    const Tiling::Corner corner = params.tiling.corner(tile);
    load_patch<Quads>(params, group, corner, patch);
    ptx::cp_async_commit_group();
    ptx::cp_async_wait_group<0>();
    __syncthreads();
    float acc[4][Filters / 16][4] = {};
    multiply<Type, Filters>(params, memory, patch, offsets, acc);
    __syncthreads();
    finish<Type, Filters>(layer, group, first_filter, corner, biases, acc);
  }
}

template <DType Type, int Filters = (Type == DType::f32 ? 32 : 64)>
auto kernel_for(const FewChannels& params) {
  if constexpr (Filters > 16) {
    if (params.block_filters < Filters) return kernel_for<Type, Filters / 2>(params);
  }
  return params.aligned_quads ? conv2d_few_channels<Type, Filters, true> : conv2d_few_channels<Type, Filters, false>;
}

/// Counts the inputs' channels and strides in units of 16 bits.
void count_in_halves(Layer& layer) {
  const int halves = size_of(layer.x.dtype) / 2;
  layer.conv.channels *= halves;
  for (int64_t* stride : {&layer.conv.image_stride, &layer.conv.row_stride, &layer.conv.pixel_stride,
                          &layer.x.batch_stride, &layer.w.row_stride, &layer.w.batch_stride}) {
    *stride *= halves;
  }
}

FewChannels describe(const GemmProblem& problem) {
  const auto clamped = [](int64_t extent) {  // The limit exceeds shared memory, yet keeps sizes within 32 bits.
    return static_cast<int>(lesser<int64_t>(extent, 4096));
  };
  Layer layer = Layer::of(problem);
  layer.look_for_vectors(static_cast<int>(problem.batch));
  count_in_halves(layer);
  const ConvGeometry& conv = layer.conv;
  const int quads = ceil_div(conv.channels, 4);
  // A thread's outputs at one pixel must fit 16 bytes.
  const int most_filters = 8 * kChunkBytes / size_of(problem.a.dtype);
  const int block_filters = layer.filters > 16 ? (layer.filters > 32 ? most_filters : 32) : 16;
  const int64_t strides = conv.channels | conv.image_stride | conv.row_stride | conv.pixel_stride | layer.w.row_stride |
                          layer.w.batch_stride;
  return {.layer = layer,
          .tiling = Tiling::of(conv, kTileHeight, kTileWidth),
          .quads = quads,
          // Padding spreads neighbouring pixels over the banks.
          .pixel_pitch = quads % 8 == 0 ? quads + 4 : quads,
          .steps = clamped(ceil_div(int64_t{layer.taps()} * quads, 4)),
          .patch_height = clamped(reach(kTileHeight, conv.stride_h, conv.filter_height, conv.dilation_h)),
          .patch_width = clamped(reach(kTileWidth, conv.stride_w, conv.filter_width, conv.dilation_w)),
          .block_filters = block_filters,
          .filter_blocks = ceil_div(layer.filters, block_filters),
          .aligned_quads = is_aligned(problem.a.data, 8) && is_aligned(problem.w.data, 8) && strides % 4 == 0};
}

int64_t halves_of(const GemmProblem& problem) { return int64_t{problem.conv.channels} * size_of(problem.a.dtype) / 2; }

class FewChannelsRoute final : public PlainRoute<GemmProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "few_channels"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs} | kDenseConvolutions | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device) const override {
    if (problem.a.dtype == DType::f32 && problem.precision == Precision::full) return "it rounds fp32 to TF32";
    if (halves_of(problem) > kMostChannels) return "a group's channels may take at most 64 bytes";
    if (!has_small_indices(problem)) return "its indices are 32-bit";
    return describe(problem).shared_bytes() > device.shared_bytes
               ? "the filters and a patch do not fit in shared memory"
               : "";
  }

  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override {
    return suits_few_channels(problem.batch, halves_of(problem), problem.n, problem.k / problem.conv.channels,
                              device.architecture == 90);
  }

  void launch(const GemmProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const FewChannels params = describe(problem);
    const int64_t across = problem.batch * params.filter_blocks;
    const int residents =
        lesser(context.device.shared_bytes / (params.shared_bytes() + 1024), resident_blocks(params.block_filters));
    const int64_t deep = lesser(greater<int64_t>(context.device.processors * greater(residents, 1) / across, 1),
                                params.tiling.count(problem.conv));
    const auto kernel =
        visit_float_type(problem.a.dtype, [&](auto type) { return kernel_for<decltype(type)::value>(params); });
    cuda::launch(kernel,
                 {.grid = dim3(static_cast<unsigned>(across), static_cast<unsigned>(deep)),
                  .block = dim3(kThreads),
                  .shared_bytes = params.shared_bytes(),
                  .use_pdl = true},
                 params, context);
  }
};

}  // namespace
}  // namespace tilewright::conv2d_thin

const tilewright::GemmRoute& tilewright::cuda::few_channels_route() {
  static const conv2d_thin::FewChannelsRoute route;
  return route;
}
