// The routes for decoding. "step" moves whole vectors, for one token of the usual layouts.
// "short" takes a few tokens in any layout.
#include "cuda/conv1d/channel.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/routes.hpp"
#include "kernels/common/vec.hpp"
#include "kernels/common/visit_type.hpp"

namespace tilewright::conv1d {
namespace {

constexpr int kThreads = 128;
constexpr int kMostShortTokens = 8;

/// A grid has channels along x, and sequences along y and then z.
dim3 grid_for(int64_t threads_across, int64_t sequences) {
  constexpr int64_t kMostRows = 65535;
  return {static_cast<unsigned>(ceil_div(threads_across, kThreads)),
          static_cast<unsigned>(lesser(sequences, kMostRows)), static_cast<unsigned>(ceil_div(sequences, kMostRows))};
}

TW_DEVICE int64_t block_sequence() { return (int64_t{blockIdx.z} * gridDim.y) + blockIdx.y; }
TW_DEVICE int64_t thread_across() { return (int64_t{blockIdx.x} * kThreads) + threadIdx.x; }

template <int Taps>
__global__ void __launch_bounds__(kThreads) conv1d_short(const __grid_constant__ Conv1dParams params) {
  __shared__ SeqSegment segment;
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  const int64_t sequence = block_sequence();
  if (sequence >= params.sequences) return;
  const int64_t index = lesser(thread_across(), params.channels - 1);
  PendingFilter<Taps> filter(params, index);
  filter.request();
  if (threadIdx.x == 0) segment = SeqSegment::of(params, sequence_at(params, sequence));
  __syncthreads();
  if (index != thread_across()) return;
  const bool live = segment.status == Status::live;
  SlidingWindow<Taps> channel(params, index, filter.get());
  if (live) channel.resume(segment, sequence);
  ChannelCursor x = cursor_at(params.x, sequence, index, 0);
  ChannelCursor out = cursor_at(params.out, sequence, index, 0);
  TW_NO_UNROLL
  for (int64_t time = 0; time < params.tokens; ++time, x.data += x.step, out.data += out.step) {
    float value[1];
    load_values(x, value, 0);
    channel.filter(value);
    if (!live) value[0] = dead_output(segment.status);
    out.store(value[0]);
  }
  if (live) channel.write_state(segment, sequence);
}

/// The load bypasses L1, so a value that was read too early does not linger there.
TW_DEVICE int64_t slot_of(const IndexRef& slots, int64_t index) {
  if (slots.data == nullptr) return index;
  return slots.dtype == DType::i32 ? static_cast<const volatile int32_t*>(slots.data)[index * slots.stride]
                                   : static_cast<const volatile int64_t*>(slots.data)[index * slots.stride];
}

/// A thread takes 16 bytes of channels. Their states are `Entries` such vectors: one for each entry if `ChannelLast`,
/// and otherwise one run with the entries of a channel side by side, as the filters are.
template <DType Type, int Width, int Entries, bool ChannelLast>
__global__ void __launch_bounds__(kThreads) conv1d_step(const __grid_constant__ Conv1dParams params) {
  constexpr int kBytes = size_of(Type);
  constexpr int kCount = kChunkBytes / kBytes;
  const int64_t channel = thread_across() * kCount;
  const int64_t index = block_sequence();
  const auto chunks_at = [&](const MatrixRef& matrix, int64_t batch) {
    return reinterpret_cast<Chunk*>(element_at<Bits<kBytes>>(matrix, batch, channel, 0));
  };
  const int64_t pitch = ChannelLast ? params.states.col_stride / kCount : 1;
  const auto load_state = [&](int64_t slot) {
    Array<Chunk, Entries> chunks;
    TW_UNROLL
    for (int i = 0; i < Entries; ++i) chunks[i] = chunks_at(params.states, slot)[i * pitch];
    return chunks;
  };
  ptx::pdl_launch_dependents();
  if (channel >= params.channels || index >= params.sequences) return;

  // A step is mostly latency. The previous kernel may yet change the slot, so this one only guides prefetches.
  const int64_t guess = lesser(greater<int64_t>(slot_of(params.read_slots, index), 0), params.slots - 1);
  ptx::prefetch_l2(chunks_at(params.x, index));
  ptx::prefetch_l2(chunks_at(params.weight, 0));
  if (params.bias.data != nullptr) ptx::prefetch_l2(static_cast<const Bits<kBytes>*>(params.bias.data) + channel);
  TW_UNROLL
  for (int i = 0; i < (ChannelLast ? Entries : 1); ++i) ptx::prefetch_l2(chunks_at(params.states, guess) + (i * pitch));
  ptx::pdl_wait();

  Array<Chunk, Entries> chunks = load_state(guess);
  const Chunk x = *chunks_at(params.x, index);
  const auto filters = load_words<4 * Width>(chunks_at(params.weight, 0));
  const Chunk bias = params.bias.data == nullptr
                         ? Chunk{}
                         : load_words<4>(static_cast<const Bits<kBytes>*>(params.bias.data) + channel);
  const int64_t slot = slot_of(params.read_slots, index);
  Array<float, kCount> acc = decode<Type, kCount>(bias);

  if (const Status status = status_of_slot(params, params.read_slots, slot); status != Status::live) {
    for (float& value : acc.items) value = dead_output(status);
  } else {
    Chunk* const state = chunks_at(params.states, slot);
    const auto place = [](int c, int entry) { return ChannelLast ? (entry * kCount) + c : (c * Entries) + entry; };
    if (slot != guess) chunks = load_state(slot);
    const auto old_state = bit_cast<Array<Bits<kBytes>, Entries * kCount>>(chunks);
    const auto history = decode<Type, Entries * kCount>(bit_cast<Words<4 * Entries>>(chunks));
    const auto taps = decode<Type, Width * kCount>(filters);
    const auto input = decode<Type, kCount>(x);
    Array<Bits<kBytes>, Entries * kCount> new_state;
    TW_UNROLL
    for (int c = 0; c < kCount; ++c) {
      Filter<Width> filter{.bias = acc[c]};
      float window[Width];
      TW_UNROLL
      for (int tap = 0; tap < Width; ++tap) {
        filter.taps[tap] = taps[(c * Width) + tap];
        window[tap] = tap < Width - 1 ? history[place(c, Entries + 1 - Width + tap)] : input[c];
      }
      acc[c] = filter.apply(window, 0);
      if (params.activation == Activation::silu) acc[c] = silu(acc[c]);
      TW_UNROLL
      for (int entry = 0; entry < Entries; ++entry) {
        new_state[place(c, entry)] = entry < Entries - 1 ? old_state[place(c, entry + 1)] : element_of<kBytes>(x, c);
      }
    }
    chunks = bit_cast<Array<Chunk, Entries>>(new_state);
    TW_UNROLL
    for (int i = 0; i < Entries; ++i) store_words(state + (i * pitch), chunks[i]);
  }
  store_words(chunks_at(params.out, index), encode<Type>(acc));
}

template <DType Type, int Width>
auto step_kernel(const Conv1dParams& params) {
  const bool channel_last = params.states.row_stride == 1;
  if (params.state_length == Width) {
    return channel_last ? conv1d_step<Type, Width, Width, true> : conv1d_step<Type, Width, Width, false>;
  }
  return channel_last ? conv1d_step<Type, Width, Width - 1, true> : conv1d_step<Type, Width, Width - 1, false>;
}

template <DType Type>
auto step_kernel(const Conv1dParams& params) {
  return params.width == 4 ? step_kernel<Type, 4>(params) : step_kernel<Type, 3>(params);
}

class StepRoute final : public PlainRoute<Conv1dParams> {
 public:
  [[nodiscard]] std::string_view name() const override { return "step"; }
  [[nodiscard]] Features features() const override { return {}; }

  [[nodiscard]] std::string_view why_unsupported(const Conv1dParams& params,
                                                 const DeviceFacts& /*device*/) const override {
    if (params.tokens != 1 || params.states.data == nullptr || params.width < 3 || params.width > 4 ||
        params.state_length > params.width) {
      return "it takes one token, a width of 3 or 4, and states no longer than that";
    }
    const DType dtype = params.x.dtype;
    const int count = kChunkBytes / size_of(dtype);
    const auto is_vectors = [&](const MatrixRef& matrix, int entries, bool may_be_channel_last) {
      const bool channel_last =
          may_be_channel_last && matrix.row_stride == 1 && (entries == 1 || matrix.col_stride % count == 0);
      return matrix.dtype == dtype && is_aligned(matrix.data, kChunkBytes) && matrix.batch_stride % count == 0 &&
             (channel_last || (matrix.row_stride == entries && matrix.col_stride == 1));
    };
    const VectorRef& bias = params.bias;
    const bool fits =
        params.channels % count == 0 && is_vectors(params.x, 1, true) && is_vectors(params.out, 1, true) &&
        is_vectors(params.weight, params.width, false) && is_vectors(params.states, params.state_length, true) &&
        (bias.data == nullptr || (bias.dtype == dtype && bias.stride == 1 && is_aligned(bias.data, kChunkBytes)));
    return fits ? "" : "all tensors must have one type, and channels in aligned runs of 16 bytes";
  }

  void launch(const Conv1dParams& params, const Plan& /*plan*/, const LaunchContext& context) const override {
    const DType dtype = params.x.dtype;
    const auto kernel = visit_float_type(dtype, [&](auto type) { return step_kernel<decltype(type)::value>(params); });
    const dim3 grid = grid_for(params.channels * size_of(dtype) / kChunkBytes, params.sequences);
    cuda::launch(kernel, {.grid = grid, .block = dim3(kThreads), .use_pdl = true}, params, context);
  }
};

class ShortRoute final : public PlainRoute<Conv1dParams> {
 public:
  [[nodiscard]] std::string_view name() const override { return "short"; }
  [[nodiscard]] Features features() const override { return {Feature::circular_states}; }

  [[nodiscard]] bool is_preferred(const Conv1dParams& params, const DeviceFacts& /*device*/) const override {
    return params.tokens <= kMostShortTokens;
  }

  void launch(const Conv1dParams& params, const Plan& /*plan*/, const LaunchContext& context) const override {
    cuda::launch(params.width <= 4 ? conv1d_short<4> : conv1d_short<8>,
                 {.grid = grid_for(params.channels, params.sequences), .block = dim3(kThreads), .use_pdl = true},
                 params, context);
  }
};

}  // namespace
}  // namespace tilewright::conv1d

const tilewright::Conv1dRoute& tilewright::cuda::step_conv1d_route() {
  static const conv1d::StepRoute route;
  return route;
}

const tilewright::Conv1dRoute& tilewright::cuda::short_conv1d_route() {
  static const conv1d::ShortRoute route;
  return route;
}
