// The route "vectors", for aligned channel-last prefill. A thread takes 16 bytes of channels along a range of tokens.
// They wait in shared memory, so that all are in flight at once and any may be read next.
#include "cuda/conv1d/prefetch.cuh"
#include "cuda/conv1d/sequences.cuh"
#include "cuda/ptx/grid.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/ptx/shared.cuh"
#include "kernels/epilogue_run.hpp"

namespace tilewright::conv1d {
namespace {

constexpr int kTaps = kShortFilter;
constexpr int kResidents = 4;
constexpr int kHalo = kTaps - 1;
constexpr int kTokenBytes = kTileThreads * kChunkBytes;

struct VectorParams {
  Conv1dParams conv;
  Grid grid;
  bool vector_filters, vector_states;
};

template <DType Type>
class VectorJob {
 public:
  TW_DEVICE VectorJob(const VectorParams& params, uint32_t shared)
      : params_(params),
        conv_(params.conv),
        tile_(conv_, params.grid),
        active_(static_cast<int>(threadIdx.x) * kCount < tile_.channels),
        channel_(tile_.channel + (active_ ? threadIdx.x * kCount : 0)),
        mine_(shared + (kHalo * kTokenBytes) + (threadIdx.x * kChunkBytes)) {}

  TW_DEVICE void run(SequenceTable& table) {
    prefetch_own_tile<kBytes>(conv_, params_.grid);
    ptx::wait_for_predecessor();
    ptx::admit_successor();
    Sequences sequences(conv_, params_.grid, tile_, table);
    const auto filters = fetch_filters();
    const int first = tile_.token == 0 ? 0 : -kHalo;
    if (active_) load(at(conv_.x, first), first, tile_.tokens);
    sequences.list();
    sequences.prefetch_states<4>(tile_.channel + (threadIdx.x / 32 * 32 * kCount), 8 * kCount);
    ptx::wait_for_async_copies<0>();
    prefetch_later_tile<kBytes>(conv_, params_.grid);
    prepare(filters);
    Span<kTaps> span{.end = tile_.tokens};
    span.run(
        sequences,
        [&](const Placed& placed, int from, int to) {
          if (active_) take_part(placed, from, to);
        },
        [&](int from, int to, float value) {
          Values values;
          for (float& each : values.items) each = value;
          TW_NO_UNROLL
          for (; active_ && from < to; ++from) store_words(at(conv_.out, from), encode<Type>(values));
        });
  }

 private:
  static constexpr int kBytes = size_of(Type);
  static constexpr int kCount = kChunkBytes / kBytes;
  using Values = Array<float, kCount>;

  [[nodiscard]] TW_DEVICE Bits<kBytes>* at(const MatrixRef& matrix, int position) const {
    return static_cast<Bits<kBytes>*>(matrix.data) + offset_of(matrix, tile_.batch, 0, tile_.token + position) +
           ptx::opaque(channel_);
  }

  [[nodiscard]] TW_DEVICE const Bits<kBytes>* at_sequence_end(const Placed& placed) const {
    return reinterpret_cast<const Bits<kBytes>*>(static_cast<const char*>(conv_.x.data) + placed.end_offset) +
           ptx::opaque(channel_);
  }

  TW_DEVICE void load(const Bits<kBytes>* source, int position, int end) const {
#pragma unroll 4
    for (; position < end; ++position, source += conv_.x.col_stride)
      ptx::copy_chunk_async(mine_ + (position * kTokenBytes), source, kChunkBytes);
    ptx::commit_async_copies();
  }

  /// Moves the window on by one token.
  TW_DEVICE void push(Values (&window)[kTaps], int position) const {
    TW_UNROLL
    for (int i = 1; i < kTaps; ++i) window[i - 1] = window[i];
    window[kTaps - 1] = decode<Type, kCount>(ptx::shared_at<Chunk>(mine_ + (position * kTokenBytes)));
  }

  /// Fills `rows` from strips that start at `first` and lie `stride` elements apart, one for each channel.
  static TW_DEVICE void load_strips(Strip first, int64_t stride, int skipped, Values (&rows)[kTaps]) {
    stride = ptx::opaque(stride);
    TW_UNROLL
    for (int c = 0; c < kCount; ++c) {
      float values[kTaps];
      first.moved(c * stride * float_bytes(first.dtype)).load(values, skipped);
      TW_UNROLL
      for (int i = 0; i < kTaps; ++i) rows[i][c] = values[i];
    }
  }

  static TW_DEVICE void load_chunks(Strip strip, int skipped, Values (&rows)[kTaps]) {
    Array<Chunk, kTaps> chunks{};
    TW_UNROLL
    for (int i = 0; i < kTaps; ++i) {
      if (i >= skipped) chunks[i] = load_words<4>(strip.data + (i * strip.step));
    }
    TW_UNROLL
    for (int i = 0; i < kTaps; ++i) rows[i] = decode<Type, kCount>(chunks[i]);
  }

  struct Filters {
    Words<4 * kTaps> taps;
    Chunk bias;
  };

  [[nodiscard]] TW_DEVICE Filters fetch_filters() const {
    Filters filters{};
    if (!params_.vector_filters) return filters;
    filters.taps =
        load_words<4 * kTaps>(static_cast<const Bits<kBytes>*>(conv_.weight.data) + (int64_t{channel_} * kTaps));
    if (conv_.bias.data != nullptr)
      filters.bias = load_words<4>(static_cast<const Bits<kBytes>*>(conv_.bias.data) + channel_);
    return filters;
  }

  TW_DEVICE void prepare(const Filters& filters) {
    if (!params_.vector_filters) {
      load_strips(Strip::of(conv_.weight, channel_, conv_.width - kTaps), conv_.weight.row_stride, kTaps - conv_.width,
                  taps_);
      bias_ = run_or<kCount>(conv_.bias, 0, channel_, kCount, 0.0F);
      return;
    }
    const auto values = decode<Type, kTaps * kCount>(filters.taps);
    TW_UNROLL
    for (int i = 0; i < kTaps * kCount; ++i) taps_[i % kTaps][i / kTaps] = values[i];
    bias_ = decode<Type, kCount>(filters.bias);
  }

  TW_DEVICE void take_part(const Placed& placed, int from, int to) {
    const int absent = kTaps - conv_.state_length;
    const auto state_at = [&](int64_t offset) {
      return Strip::of(conv_.states, ptx::opaque(channel_), -absent).moved(offset);
    };
    const bool writes = from == placed.start && conv_.states.data != nullptr;
    // The last tokens of a sequence that outlasts the tile land behind the tile's.
    const int tail = writes && to != placed.stop ? params_.grid.tile_tokens : 0;
    if (tail != 0) load(at_sequence_end(placed) - (kTaps * conv_.x.col_stride), tail, tail + kTaps);
    Values window[kTaps] = {};
    if (from != placed.start) {
      TW_UNROLL
      for (int back = kHalo; back > 0; --back) push(window, from - back);
    } else if (placed.resumes && params_.vector_states) {
      load_chunks(state_at(placed.read_offset), absent, window);
    } else if (placed.resumes) {
      load_strips(state_at(placed.read_offset), conv_.states.row_stride, absent, window);
    }
    walk(window, from, to);
    if (tail != 0) {
      ptx::wait_for_async_copies<0>();
      TW_UNROLL
      for (int i = 0; i < kTaps; ++i) push(window, tail + i);
    }
    if (writes) write_state(state_at(placed.write_offset), absent, window);
  }

  TW_DEVICE void write_state(Strip state, int absent, const Values (&window)[kTaps]) const {
    if (params_.vector_states) {
      TW_UNROLL
      for (int i = 0; i < kTaps; ++i) {
        if (i >= absent) store_words(state.data + (i * state.step), encode<Type>(window[i]));
      }
      return;
    }
    const int64_t stride = ptx::opaque(conv_.states.row_stride);
    TW_UNROLL
    for (int c = 0; c < kCount; ++c) {
      const float values[kTaps] = {window[0][c], window[1][c], window[2][c], window[3][c]};
      state.moved(c * stride * float_bytes(state.dtype)).store(values, absent);
    }
  }

  TW_DEVICE void walk(Values (&window)[kTaps], int from, int to) const {
    Bits<kBytes>* target = at(conv_.out, from);
    if (is_usual<kTaps>(conv_)) {
#pragma unroll 4
      for (; from < to; ++from, target += conv_.out.col_stride) store_words(target, filter<true>(window, from));
    }
    TW_NO_UNROLL
    for (; from < to; ++from, target += conv_.out.col_stride) store_words(target, filter<false>(window, from));
  }

  template <bool Usual>
  TW_DEVICE Chunk filter(Values (&window)[kTaps], int position) const {
    push(window, position);
    Values sums = bias_;
    TW_UNROLL
    for (int i = 0; i < kTaps * kCount; ++i) {
      const int tap = i / kCount;
      if (Usual || tap == kHalo || tap >= kTaps - conv_.width)
        sums[i % kCount] = fmaf(taps_[tap][i % kCount], window[tap][i % kCount], sums[i % kCount]);
    }
    if (Usual || conv_.activation == Activation::silu) {
      TW_UNROLL
      for (float& sum : sums.items) sum = silu(sum);
    }
    return encode<Type>(sums);
  }

  const VectorParams& params_;
  const Conv1dParams& conv_;
  Tile tile_;
  bool active_;
  uint32_t channel_;
  uint32_t mine_;  ///< this thread's chunk of position 0
  Values taps_[kTaps] = {}, bias_ = {};
};

template <DType Type>
__global__ void __launch_bounds__(kTileThreads, kResidents)
    conv1d_vectors(const __grid_constant__ VectorParams params) {
  extern __shared__ __align__(128) unsigned char memory[];
  __shared__ SequenceTable table;
  VectorJob<Type>(params, static_cast<uint32_t>(__cvta_generic_to_shared(memory))).run(table);
}

int chunk_channels(const Conv1dParams& conv) { return kChunkBytes / size_of(conv.x.dtype); }

bool is_vectors(const Conv1dParams& conv, const MatrixRef& matrix) {
  return matrix.dtype == conv.x.dtype && matrix.row_stride == 1 && is_aligned(matrix.data, kChunkBytes) &&
         (matrix.batch_stride | matrix.col_stride) % chunk_channels(conv) == 0;
}

class VectorsRoute final : public TileRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "vectors"; }

  [[nodiscard]] std::string_view refusal(const Conv1dParams& conv, const DeviceFacts& /*device*/) const override {
    if (const std::string_view reason = filter_refusal(conv); !reason.empty()) return reason;
    if (conv.channels % chunk_channels(conv) != 0 || !is_vectors(conv, conv.x) || !is_vectors(conv, conv.out)) {
      return "x and out must have one type, and channels in aligned runs of 16 bytes";
    }
    return grid(conv, kShortest).refusal(conv);
  }

  void launch(const Conv1dParams& conv, const Plan& plan, const LaunchContext& context) const override {
    const DType dtype = conv.x.dtype;
    const MatrixRef& weight = conv.weight;
    const VectorRef& bias = conv.bias;
    const VectorParams params{
        .conv = conv,
        .grid = grid(conv, plan.choices[0]).with_residents(kResidents, context.device),
        .vector_filters =
            conv.width == kTaps && weight.dtype == dtype && weight.row_stride == kTaps && weight.col_stride == 1 &&
            is_aligned(weight.data, kChunkBytes) &&
            (bias.data == nullptr || (bias.dtype == dtype && bias.stride == 1 && is_aligned(bias.data, kChunkBytes))),
        .vector_states = is_vectors(conv, conv.states)};
    const auto kernel = dtype == DType::bf16  ? conv1d_vectors<DType::bf16>
                        : dtype == DType::f16 ? conv1d_vectors<DType::f16>
                                              : conv1d_vectors<DType::f32>;
    cuda::launch(kernel, params.grid.launch_shape((kHalo + plan.choices[0] + kTaps) * kTokenBytes), params, context);
  }

 protected:
  [[nodiscard]] int enough_tiles() const override { return 16; }
  [[nodiscard]] int longest(const Conv1dParams& /*conv*/) const override { return 32; }

  /// Short tiles use memory best, but past some 30 bytes a nanosecond a multiprocessor cannot set up so many.
  [[nodiscard]] int usual_length(const Conv1dParams& /*conv*/, const DeviceFacts& device) const override {
    return device.memory_bandwidth > 30e9 * device.processors ? 2 * kShortest : kShortest;
  }

  [[nodiscard]] Grid grid(const Conv1dParams& conv, int tile_tokens) const override {
    return {conv, kTileThreads * chunk_channels(conv), tile_tokens, true};
  }
};

}  // namespace
}  // namespace tilewright::conv1d

const tilewright::Conv1dRoute& tilewright::cuda::vectors_conv1d_route() {
  static const conv1d::VectorsRoute route;
  return route;
}
