// The route "tiled". A block brings 128 channels of up to 128 tokens to shared memory, each thread filters one channel
// in place, and the block writes the tile out. So both layouts run the same loop, and a warp meets boundaries together.
#include "cuda/conv1d/channel.cuh"
#include "cuda/conv1d/sequences.cuh"
#include "cuda/conv1d/tile_copy.cuh"
#include "cuda/launch.hpp"
#include "cuda/routes.hpp"
#include "kernels/common/vec.hpp"
#include "kernels/common/visit_type.hpp"

namespace tilewright::conv1d {
namespace {

constexpr int kTileChannels = kTileThreads;

TW_FN constexpr int blocks_per_sm(int taps) { return taps == 4 ? 6 : 4; }

template <DType Type>
constexpr int kPerChunk = kChunkBytes / size_of(Type);

struct GenericParams {
  Conv1dParams conv;
  Grid grid;
  const void* x_end;
  int shared_pitch;  ///< This is in bytes.
  bool aligned;      ///< If true, every row of the tile starts a chunk in x.
};

/// Rows are padded to whole chunks, and an odd number of chunks spreads the rows over the banks.
TW_FN constexpr int padded_row(int bytes, bool aligned) {
  return ((ceil_div(bytes, kChunkBytes) + (aligned ? 0 : 2)) | 1) * kChunkBytes;
}

/// Positions count tokens from the tile's first. The `Taps` tokens before it are loaded too.
template <DType Type, int Taps, bool ChannelLast>
class GenericBlock {
 public:
  TW_DEVICE GenericBlock(const GenericParams& params, uint32_t shared)
      : params_(params),
        conv_(params.conv),
        tile_(conv_, params.grid, ChannelLast),
        origin_(shared + round_up(Taps * token_pitch(), kChunkBytes) + kChunkBytes +
                (address_of(tile_.at<Element>(conv_.x, 0)) % kChunkBytes)),
        thread_smem_(origin_ + (threadIdx.x * (ChannelLast ? kBytes : params.shared_pitch))) {}

  TW_DEVICE void run(SequenceTable& table) {
    const Sequences<Taps> sequences(conv_, params_.grid, tile_, table, warp() == 0);
    const uint32_t index = tile_.channel + lesser(static_cast<int>(threadIdx.x), tile_.channels - 1);
    PendingFilter<Taps> filter(conv_, index);
    params_.grid.wait_and_stagger([&] {
      sequences.prefetch();
      filter.prefetch();
      tile_copy(conv_.x, 0, tile_.tokens).prefetch();
    });
    sequences.list([&] {
      filter.request();
      tile_copy(conv_.x, tile_.token == 0 ? 0 : -Taps, tile_.tokens).load(params_.x_end);
    });
    SlidingWindow<Taps> channel(conv_, index, filter.get());
    ptx::cp_async_wait_group<0>();
    __syncthreads();
    sequences.for_each(index, 0, 1, [&](const SeqSegment& segment, int sequence) {
      if (static_cast<int>(threadIdx.x) >= tile_.channels) return;
      channel.template process_segment<Type>(segment, sequence, elements(token_pitch()),
                                             [&](int& position) { fast_path(channel, position, segment.to); });
    });
    __syncthreads();
    tile_copy(conv_.out, table.begin, table.end).store();
  }

 private:
  static constexpr int kBytes = size_of(Type);
  using Element = Bits<kBytes>;

  [[nodiscard]] TW_DEVICE int token_pitch() const { return ChannelLast ? params_.shared_pitch : kBytes; }

  [[nodiscard]] TW_DEVICE auto tile_copy(const MatrixRef& matrix, int from, int to) const {
    return make_tile_copy<kTileChannels>(
        tile_.at<Element>(matrix, from), ChannelLast ? matrix.col_stride : matrix.row_stride,
        ChannelLast ? to - from : tile_.channels, ChannelLast ? tile_.channels : to - from,
        [this, from](int row) { return SharedRow{origin_ + (from * token_pitch()) + (row * params_.shared_pitch)}; });
  }

  /// This thread's elements by position. A constant `pitch` spares two instructions for each.
  [[nodiscard]] TW_DEVICE auto elements(int pitch) const {
    return [first = thread_smem_, pitch](int position) -> Element& {
      return ptx::shared_at<Element>(first + (position * pitch));
    };
  }

  TW_DEVICE void fast_path(SlidingWindow<Taps>& channel, int& position, int end) const {
    if (!params_.aligned) {
      channel.template filter_runs<Type, 16>(elements(token_pitch()), position, end);
    } else if constexpr (ChannelLast) {
      channel.template filter_runs<Type, 16>(elements(padded_row(kTileChannels * kBytes, true)), position, end);
    } else {
      const int boundary = lesser((position + kPerChunk<Type> - 1) & -kPerChunk<Type>, end);
      channel.template filter_runs<Type, 4>(elements(kBytes), position, boundary);
      channel.template filter_runs<Type, 1>(elements(kBytes), position, boundary);
#pragma unroll 2
      for (; position + kPerChunk<Type> <= end; position += kPerChunk<Type>)
        channel.template filter_chunk<Type>(thread_smem_ + (position * kBytes));
    }
  }

  const GenericParams& params_;
  const Conv1dParams& conv_;
  BlockTile tile_;
  uint32_t origin_, thread_smem_;  ///< These address position 0 of the tile's first channel and of this thread's.
};

template <DType Type, int Taps, bool ChannelLast>
__global__ void __launch_bounds__(kTileThreads, blocks_per_sm(Taps))
    conv1d_fwd_generic(const __grid_constant__ GenericParams params) {
  extern __shared__ __align__(128) unsigned char memory[];
  __shared__ SequenceTable table;
  GenericBlock<Type, Taps, ChannelLast>(params, static_cast<uint32_t>(__cvta_generic_to_shared(memory))).run(table);
}

template <DType Type>
auto kernel_for(int taps, bool channel_last) {
  if (taps == 4) return channel_last ? conv1d_fwd_generic<Type, 4, true> : conv1d_fwd_generic<Type, 4, false>;
  return channel_last ? conv1d_fwd_generic<Type, 8, true> : conv1d_fwd_generic<Type, 8, false>;
}

bool is_channel_last(const Conv1dParams& conv) {
  return conv.channels == 1 || (conv.x.row_stride == 1 && conv.out.row_stride == 1);
}

class TiledRoute final : public TileRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "tiled"; }
  [[nodiscard]] Features features() const override { return {Feature::packed_sequences, Feature::circular_states}; }

  [[nodiscard]] std::string_view why_unsupported(const Conv1dParams& conv,
                                                 const DeviceFacts& /*device*/) const override {
    if (conv.x.dtype != conv.out.dtype) return "x and out must have one type";
    if (!is_channel_last(conv) && (conv.x.col_stride != 1 || conv.out.col_stride != 1)) {
      return "x and out must be dense along the same axis";
    }
    return grid(conv, kShortest).why_unsupported(conv);
  }

  void launch(const Conv1dParams& conv, const Plan& plan, const LaunchContext& context) const override {
    const bool channel_last = is_channel_last(conv);
    const int tokens = plan.settings<int>();
    const int taps = conv.width <= 4 ? 4 : 8;
    const int bytes = size_of(conv.x.dtype);
    // What x's pitch leaves over a chunk must be left over in shared memory too.
    const int64_t pitch = channel_last ? conv.x.col_stride : conv.x.row_stride;
    const int left_over = static_cast<int>((pitch * bytes) & (kChunkBytes - 1));
    const bool aligned = alignment_of(conv.x, pitch) == kChunkBytes;
    const int shared_pitch = padded_row((channel_last ? kTileChannels : tokens + taps) * bytes, aligned) + left_over;
    const int shared_bytes = ((channel_last ? tokens + taps : kTileChannels) * shared_pitch) + (6 * kChunkBytes);
    const GenericParams params{.conv = conv,
                               .grid = grid(conv, tokens).on(context.device, blocks_per_sm(taps), shared_bytes, bytes),
                               .x_end = ragged_end_of_x(conv),
                               .shared_pitch = shared_pitch,
                               .aligned = aligned};
    const auto kernel = visit_float_type(
        conv.x.dtype, [&](auto type) { return kernel_for<decltype(type)::value>(taps, channel_last); });
    cuda::launch(kernel, params.grid.launch_shape(), params, context);
  }

 protected:
  [[nodiscard]] int enough_tiles() const override { return 4; }
  [[nodiscard]] int longest(const Conv1dParams& conv) const override { return 256 / size_of(conv.x.dtype); }
  [[nodiscard]] int usual_length(const Conv1dParams& conv, const DeviceFacts& /*device*/) const override {
    return longest(conv) / 2;
  }
  [[nodiscard]] Grid grid(const Conv1dParams& conv, int tile_tokens) const override {
    return {conv, kTileChannels, tile_tokens, is_channel_last(conv)};
  }
};

}  // namespace
}  // namespace tilewright::conv1d

const tilewright::Conv1dRoute& tilewright::cuda::tiled_conv1d_route() {
  static const conv1d::TiledRoute route;
  return route;
}
