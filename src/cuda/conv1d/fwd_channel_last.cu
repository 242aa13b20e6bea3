// The route "vectors", for channel-last prefill. A thread takes 16 bytes of channels along a range of tokens.
// The tokens are staged in shared memory, so that all loads are in flight at once and any token may be read next.
#include "cuda/conv1d/columns.cuh"
#include "cuda/conv1d/sequences.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/ptx/shared.cuh"
#include "kernels/common/visit_type.hpp"
#include "kernels/epilogue/stock.hpp"

namespace tilewright::conv1d {
namespace {

constexpr int kTaps = kShortFilter;
constexpr int kResidentWarps = 16;
constexpr int kHalo = kTaps - 1;
constexpr int kTokenBytes = kWarpLanes * kChunkBytes;  // A warp holds this much of each token.

/// The tokens that a warp keeps in shared memory: a tile, its halo, and the tail of a sequence that outlasts it.
TW_FN int places_for(int tile_tokens) { return kHalo + tile_tokens + kTaps; }

struct ChannelLastParams {
  Conv1dParams conv;
  Grid grid;
  Packing filters, states;  ///< The filters count as scattered if their bias is.
  int alignment;            ///< x is aligned to this many bytes: 16, 8 or 4.
  uint32_t ahead;           ///< A block prefetches the tile this many tokens on, unless it is 0.
};

template <DType Type>
class ChannelLastBlock {
 public:
  TW_DEVICE ChannelLastBlock(const ChannelLastParams& params, uint32_t shared)
      : params_(params),
        conv_(params.conv),
        tile_(conv_, params.grid, true),
        active_(static_cast<int>(threadIdx.x) * kCount < tile_.channels),
        row_(active_ ? threadIdx.x * kCount : 0),
        thread_smem_(shared + (((warp() * places_for(params.grid.tile_tokens)) + kHalo) * kTokenBytes) +
                     (lane() * kChunkBytes)) {}

  TW_DEVICE void run(SequenceTable& table) {
    const Sequences<kTaps> sequences(conv_, params_.grid, tile_, table, warp() == 0);
    params_.grid.wait_and_stagger([&] {
      sequences.prefetch();
      PendingFilter<kTaps>(conv_, channel()).prefetch();
      prefetch(0);
    });
    Filters filters{};
    sequences.list([&] {
      filters = fetch_filters();
      const int first = tile_.token == 0 ? 0 : -kHalo;
      if (active_) load(at(conv_.x, first), first, tile_.tokens);
    });
    prepare(filters);
    __syncthreads();
    ptx::cp_async_wait_group<0>();
    if (params_.ahead != 0) prefetch(params_.ahead);
    sequences.for_each(channel(), 0, 1, [&](const SeqSegment& segment, int /*sequence*/) {
      if (active_) segment.status == Status::live ? process_segment(segment) : fill(segment);
    });
  }

 private:
  static constexpr int kBytes = size_of(Type);
  static constexpr int kCount = kChunkBytes / kBytes;
  using Values = Columns<Type>::Values;

  [[nodiscard]] TW_DEVICE uint32_t channel() const { return tile_.channel + ptx::opaque(row_); }

  [[nodiscard]] TW_DEVICE Bits<kBytes>* at(const MatrixRef& matrix, int position) const {
    return element_at<Bits<kBytes>>(matrix, tile_.batch, 0, tile_.token + position) + channel();
  }

  [[nodiscard]] TW_DEVICE const Bits<kBytes>* at_sequence_end(const SeqSegment& segment) const {
    return reinterpret_cast<const Bits<kBytes>*>(static_cast<const char*>(conv_.x.data) + segment.end_offset) +
           channel();
  }

  /// Brings to L2 the tile that starts `ahead` tokens on. Lanes that share a cache line take different tokens.
  TW_DEVICE void prefetch(uint32_t ahead) const {
    constexpr int kSharers = kCacheLine / kChunkBytes;
    const uint32_t end = lesser<uint32_t>(ahead + tile_.tokens, conv_.tokens - tile_.token);
    TW_NO_UNROLL
    for (ahead += threadIdx.x % kSharers; ahead < end; ahead += kSharers) ptx::prefetch_l2(at(conv_.x, ahead));
  }

  TW_DEVICE void load(const Bits<kBytes>* source, int position, int end) const {
    if (params_.alignment == kChunkBytes) {
      load_chunks(source, position, end);
    } else {
      params_.alignment == 8 ? load_pieces<8>(source, position, end) : load_pieces<4>(source, position, end);
    }
    ptx::cp_async_commit_group();
  }

  template <int Alignment>
  TW_DEVICE void load_pieces(const Bits<kBytes>* source, int position, int end) const {
    TW_NO_UNROLL
    for (; position < end; ++position, source += conv_.x.col_stride) {
      TW_UNROLL
      for (int at = 0; at < kChunkBytes; at += Alignment)
        ptx::cp_async<Alignment>(thread_smem_ + (position * kTokenBytes) + at, source + (at / kBytes), true);
    }
  }

  TW_DEVICE void load_chunks(const Bits<kBytes>* source, int position, int end) const {
    constexpr int kUnrolled = 5;
    TW_NO_UNROLL
    for (; position < end; position += kUnrolled) {
      TW_UNROLL
      for (int i = 0; i < kUnrolled; ++i, source = ptx::opaque(source + conv_.x.col_stride)) {
        if (i == 0 || position + i < end)
          ptx::cp_async_16(thread_smem_ + ((position + i) * kTokenBytes), source, kChunkBytes);
      }
    }
  }

  TW_DEVICE void fill(const SeqSegment& segment) const {
    Values values;
    for (float& each : values.items) each = dead_output(segment.status);
    TW_NO_UNROLL
    for (int position = segment.from; position < segment.to; ++position)
      store_words(at(conv_.out, position), encode<Type>(values));
  }

  /// Moves the window on by one token.
  TW_DEVICE void push(Values (&window)[kTaps], int position) const {
    TW_UNROLL
    for (int i = 1; i < kTaps; ++i) window[i - 1] = window[i];
    window[kTaps - 1] = decode<Type, kCount>(ptx::shared_at<Chunk>(thread_smem_ + (position * kTokenBytes)));
  }

  [[nodiscard]] TW_DEVICE Columns<Type> weights() const {
    return {conv_.weight, params_.filters, conv_.width, channel()};
  }
  [[nodiscard]] TW_DEVICE Columns<Type> states() const {
    return {conv_.states, params_.states, conv_.state_length, channel()};
  }

  struct Filters {
    Columns<Type>::Chunks taps;
    Chunk bias;
  };

  [[nodiscard]] TW_DEVICE Filters fetch_filters() const {
    Filters filters{.taps = weights().request(0)};
    if (params_.filters != Packing::scattered && conv_.bias.data != nullptr)
      filters.bias = load_words<4>(static_cast<const Bits<kBytes>*>(conv_.bias.data) + channel());
    return filters;
  }

  TW_DEVICE void prepare(const Filters& filters) {
    weights().finish(0, filters.taps, taps_);
    bias_ = params_.filters == Packing::scattered ? load_vec_or<kCount>(conv_.bias, 0, channel(), kCount, 0.0F)
                                                  : decode<Type, kCount>(filters.bias);
  }

  TW_DEVICE void process_segment(const SeqSegment& segment) {
    const bool writes = segment.starts && conv_.states.data != nullptr;
    // The last tokens of a sequence that outlasts the tile land behind the tile's.
    const int tail = writes && !segment.ends ? params_.grid.tile_tokens : 0;
    if (tail != 0) load(at_sequence_end(segment) - (kTaps * conv_.x.col_stride), tail, tail + kTaps);
    Values window[kTaps] = {};
    if (!segment.starts) {
      TW_UNROLL
      for (int position = -kHalo; position < 0; ++position) push(window, position);
    } else if (segment.resumes) {
      states().finish(segment.read_offset, states().request(segment.read_offset), window);
    }
    filter_range(window, segment.from, segment.to);
    if (tail != 0) {
      ptx::cp_async_wait_group<0>();
      TW_UNROLL
      for (int i = 0; i < kTaps; ++i) push(window, tail + i);
    }
    if (writes) states().store(segment.write_offset, window);
  }

  TW_DEVICE void filter_range(Values (&window)[kTaps], int from, int to) const {
    Bits<kBytes>* target = at(conv_.out, from);
    if (is_full_width_silu<kTaps>(conv_)) {
      TW_NO_UNROLL
      for (; from + kTaps <= to; from += kTaps) {
        TW_UNROLL
        for (int i = 0; i < kTaps; ++i, target += conv_.out.col_stride)
          store_words(target, filter<true>(window, from + i));
      }
    }
    TW_NO_UNROLL
    for (; from < to; ++from, target += conv_.out.col_stride) store_words(target, filter<false>(window, from));
  }

  template <bool FullWidthSilu>
  TW_DEVICE Chunk filter(Values (&window)[kTaps], int position) const {
    push(window, position);
    Values acc;
    TW_UNROLL
    for (int c = 0; c < kCount; ++c) {
      const Filter<kTaps> filter{{taps_[0][c], taps_[1][c], taps_[2][c], taps_[3][c]}, bias_[c]};
      const float inputs[kTaps] = {window[0][c], window[1][c], window[2][c], window[3][c]};
      acc[c] = filter.apply(inputs, FullWidthSilu ? 0 : kTaps - conv_.width);
    }
    if (FullWidthSilu || conv_.activation == Activation::silu) {
      TW_UNROLL
      for (float& value : acc.items) value = silu(value);
    }
    return encode<Type>(acc);
  }

  const ChannelLastParams& params_;
  const Conv1dParams& conv_;
  BlockTile tile_;
  bool active_;
  uint32_t row_;          ///< This is the thread's first channel within the tile.
  uint32_t thread_smem_;  ///< This is the shared address of the thread's chunk at position 0.
  Values taps_[kTaps] = {}, bias_ = {};
};

template <DType Type>
__global__ void __launch_bounds__(kTileThreads, kResidentWarps / kTileWarps)
    conv1d_fwd_channel_last(const __grid_constant__ ChannelLastParams params) {
  extern __shared__ __align__(128) unsigned char memory[];
  __shared__ SequenceTable table;
  ChannelLastBlock<Type>(params, static_cast<uint32_t>(__cvta_generic_to_shared(memory))).run(table);
}

int chunk_channels(const Conv1dParams& conv) { return kChunkBytes / size_of(conv.x.dtype); }

/// The channels are split into equal blocks that are as wide as possible.
int warps_for(const Conv1dParams& conv) {
  const int64_t warps = greater<int64_t>(ceil_div(conv.channels, kWarpLanes * chunk_channels(conv)), 1);
  return static_cast<int>(ceil_div(warps, ceil_div(warps, kTileWarps)));
}

bool is_channel_last(const MatrixRef& matrix, int least_alignment) {
  return matrix.row_stride == 1 && alignment_of(matrix, matrix.col_stride) >= least_alignment;
}

class VectorsRoute final : public TileRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "vectors"; }
  [[nodiscard]] Features features() const override { return {Feature::packed_sequences}; }

  [[nodiscard]] std::string_view why_unsupported(const Conv1dParams& conv,
                                                 const DeviceFacts& /*device*/) const override {
    if (const std::string_view reason = filter_refusal(conv); !reason.empty()) return reason;
    if (conv.out.dtype != conv.x.dtype || conv.channels % chunk_channels(conv) != 0 || !is_channel_last(conv.x, 4) ||
        !is_channel_last(conv.out, kChunkBytes)) {
      return "x and out must have one type, and channels in runs of 16 bytes, aligned to 4 in x and to 16 in out";
    }
    return grid(conv, kShortest).why_unsupported(conv);
  }

  void launch(const Conv1dParams& conv, const Plan& plan, const LaunchContext& context) const override {
    const DType dtype = conv.x.dtype;
    const int warps = warps_for(conv);
    const VectorRef& bias = conv.bias;
    const bool vector_bias =
        bias.data == nullptr || (bias.dtype == dtype && bias.stride == 1 && is_aligned(bias.data, kChunkBytes));
    const int shared_bytes = warps * places_for(plan.settings<int>()) * kTokenBytes;
    const Grid tiles =
        grid(conv, plan.settings<int>()).on(context.device, kResidentWarps / warps, shared_bytes, size_of(dtype));
    // Blocks with the shortest tiles have too few bytes in flight. A whole wave more would not stay in L2.
    const bool looks_ahead = tiles.tile_tokens == kShortest;
    const ChannelLastParams params{
        .conv = conv,
        .grid = tiles,
        .filters = vector_bias ? packing_of(conv.weight, conv.width, dtype) : Packing::scattered,
        .states = packing_of(conv.states, conv.state_length, dtype),
        .alignment = alignment_of(conv.x, conv.x.col_stride),
        .ahead = looks_ahead ? tiles.wave * 3 / 4 / tiles.inner.value * kShortest : 0};
    const auto kernel =
        visit_float_type(dtype, [&](auto type) { return &conv1d_fwd_channel_last<decltype(type)::value>; });
    cuda::launch(kernel, params.grid.launch_shape(warps * kWarpLanes), params, context);
  }

 protected:
  [[nodiscard]] int enough_tiles() const override { return 6; }
  [[nodiscard]] int granule() const override { return kTaps; }
  [[nodiscard]] int longest(const Conv1dParams& /*conv*/) const override { return 32; }

  /// Short tiles use memory best, but past some 30 bytes a nanosecond a multiprocessor cannot set up so many.
  [[nodiscard]] int usual_length(const Conv1dParams& /*conv*/, const DeviceFacts& device) const override {
    return device.memory_bandwidth > 30e9 * device.processors ? kShortest + granule() : kShortest;
  }

  [[nodiscard]] Grid grid(const Conv1dParams& conv, int tile_tokens) const override {
    return {conv, warps_for(conv) * kWarpLanes * chunk_channels(conv), tile_tokens, true};
  }
};

}  // namespace
}  // namespace tilewright::conv1d

const tilewright::Conv1dRoute& tilewright::cuda::vectors_conv1d_route() {
  static const conv1d::VectorsRoute route;
  return route;
}
