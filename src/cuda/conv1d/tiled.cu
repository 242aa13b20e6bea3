// The route "tiled". A block brings 128 channels of up to 128 tokens to shared memory, each thread filters one channel
// in place, and the block writes the tile out. So both layouts run the same loop, and a warp meets boundaries together.
#include "cuda/conv1d/channel.cuh"
#include "cuda/conv1d/lines.cuh"
#include "cuda/conv1d/sequences.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/grid.cuh"
#include "cuda/routes.hpp"
#include "kernels/run.hpp"

namespace tilewright::conv1d {
namespace {

constexpr int kTileChannels = kTileThreads;
constexpr int kResidents = 6;

template <DType Type>
constexpr int kPerChunk = kChunkBytes / size_of(Type);

struct TiledParams {
  Conv1dParams conv;
  Grid grid;
  const void* x_end;
  int shared_pitch;  ///< in bytes
  bool aligned;      ///< every line of x starts a chunk
};

/// Lines are padded for whole chunks, and an odd number of them spreads lines over the banks.
TW_FN constexpr int padded_line(int bytes, bool aligned) {
  return ((ceil_div(bytes, kChunkBytes) + (aligned ? 0 : 2)) | 1) * kChunkBytes;
}

/// Positions count tokens from the tile's first. The `Taps` tokens before it are loaded too.
template <DType Type, int Taps, bool ChannelLast>
class TileJob {
 public:
  TW_DEVICE TileJob(const TiledParams& params, uint32_t shared)
      : params_(params),
        conv_(params.conv),
        tile_(conv_, params.grid),
        origin_(shared + round_up(Taps * token_pitch(), kChunkBytes) + kChunkBytes +
                (address_of(corner(conv_.x, 0)) % kChunkBytes)),
        mine_(origin_ + (threadIdx.x * (ChannelLast ? kBytes : params.shared_pitch))) {}

  TW_DEVICE void run(SequenceTable& table) {
    ptx::wait_for_predecessor();
    ptx::admit_successor();
    Sequences sequences(conv_, params_.grid, tile_, table);
    Channel<Taps> channel(conv_, tile_.channel + lesser(static_cast<int>(threadIdx.x), tile_.channels - 1));
    lines(conv_.x, tile_.token == 0 ? 0 : -Taps, tile_.tokens).load(params_.x_end);
    sequences.list();
    sequences.prefetch_states(tile_.channel + (threadIdx.x / 32 * 32));
    channel.prepare();
    ptx::wait_for_async_copies<0>();
    __syncthreads();
    Span<Taps> span{.end = tile_.tokens};
    span.run(
        sequences,
        [&](const Placed& placed, int from, int to) { take_part(channel, placed, sequences.first(), from, to); },
        [&](int from, int to, float value) { fill(from, to, value); });
    __syncthreads();
    lines(conv_.out, span.begin, span.end).store();
  }

 private:
  static constexpr int kBytes = size_of(Type);
  using Element = Bits<kBytes>;

  [[nodiscard]] TW_DEVICE int token_pitch() const { return ChannelLast ? params_.shared_pitch : kBytes; }

  TW_DEVICE void take_part(Channel<Taps>& channel, const Placed& placed, int64_t first, int from, int to) const {
    if (static_cast<int>(threadIdx.x) >= tile_.channels) return;
    if (from == placed.start) {
      channel.resume(placed, first);
    } else {
      TW_UNROLL
      for (int i = 1 - Taps; i < 0; ++i) channel.push(read(mine_ + ((from + i) * token_pitch())));
    }
    walk(channel, from, to);
    if (from == placed.start) channel.write_state(placed, first, to == placed.stop);
  }

  [[nodiscard]] TW_DEVICE Element* corner(const MatrixRef& matrix, int at) const {
    return static_cast<Element*>(matrix.data) + offset_of(matrix, tile_.batch, tile_.channel, tile_.token + at);
  }

  [[nodiscard]] TW_DEVICE auto lines(const MatrixRef& matrix, int from, int to) const {
    return lines_at(corner(matrix, from), ChannelLast ? matrix.col_stride : matrix.row_stride,
                    ChannelLast ? to - from : tile_.channels, ChannelLast ? tile_.channels : to - from,
                    [this, from](int line) {
                      return SharedLine{origin_ + (from * token_pitch()) + (line * params_.shared_pitch)};
                    });
  }

  static TW_DEVICE float read(uint32_t address) { return decode_one<Type>(ptx::shared_at<Element>(address)); }

  static TW_DEVICE void write(uint32_t address, float value) {
    ptx::shared_at<Element>(address) = encode_one<Type>(value);
  }

  TW_DEVICE void fill(int from, int to, float value) const {
    TW_NO_UNROLL
    for (; from < to; ++from) write(mine_ + (from * token_pitch()), value);
  }

  /// A constant `pitch` spares two instructions for each element.
  template <int Count>
  TW_DEVICE void filter_runs(Channel<Taps>& channel, int& at, int to, int pitch) const {
    TW_NO_UNROLL
    for (; at + Count <= to; at += Count) {
      Element* const run = &ptx::shared_at<Element>(mine_ + (at * pitch));
      float values[Count];
      TW_UNROLL
      for (int i = 0; i < Count; ++i) values[i] = decode_one<Type>(run[i * (pitch / kBytes)]);
      channel.filter(values);
      TW_UNROLL
      for (int i = 0; i < Count; ++i) run[i * (pitch / kBytes)] = encode_one<Type>(values[i]);
    }
  }

  TW_DEVICE void filter_chunks(Channel<Taps>& channel, int& at, int to) const {
#pragma unroll 2
    for (; at + kPerChunk<Type> <= to; at += kPerChunk<Type>)
      channel.template filter_chunk<Type>(mine_ + (at * kBytes));
  }

  TW_DEVICE void walk(Channel<Taps>& channel, int at, int to) const {
    if (!params_.aligned) {
      filter_runs<16>(channel, at, to, token_pitch());
    } else if constexpr (ChannelLast) {
      filter_runs<16>(channel, at, to, padded_line(kTileChannels * kBytes, true));
    } else {
      const int boundary = lesser((at + kPerChunk<Type> - 1) & -kPerChunk<Type>, to);
      filter_runs<4>(channel, at, boundary, kBytes);
      filter_runs<1>(channel, at, boundary, kBytes);
      filter_chunks(channel, at, to);
    }
    filter_runs<4>(channel, at, to, token_pitch());
    filter_runs<1>(channel, at, to, token_pitch());
  }

  const TiledParams& params_;
  const Conv1dParams& conv_;
  Tile tile_;
  uint32_t origin_, mine_;  ///< of position 0: the tile's first channel, and this thread's
};

template <DType Type, int Taps, bool ChannelLast>
__global__ void __launch_bounds__(kTileThreads, Taps == 4 ? kResidents : 4)
    conv1d_tiled(const __grid_constant__ TiledParams params) {
  extern __shared__ __align__(128) unsigned char memory[];
  __shared__ SequenceTable table;
  TileJob<Type, Taps, ChannelLast>(params, static_cast<uint32_t>(__cvta_generic_to_shared(memory))).run(table);
}

template <DType Type>
auto kernel_for(int taps, bool channel_last) {
  if (taps == 4) return channel_last ? conv1d_tiled<Type, 4, true> : conv1d_tiled<Type, 4, false>;
  return channel_last ? conv1d_tiled<Type, 8, true> : conv1d_tiled<Type, 8, false>;
}

bool is_channel_last(const Conv1dParams& conv) {
  return conv.channels == 1 || (conv.x.row_stride == 1 && conv.out.row_stride == 1);
}

class TiledRoute final : public TileRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "tiled"; }

  [[nodiscard]] std::string_view refusal(const Conv1dParams& conv, const DeviceFacts& /*device*/) const override {
    if (conv.x.dtype != conv.out.dtype) return "x and out must have one type";
    if (!is_channel_last(conv) && (conv.x.col_stride != 1 || conv.out.col_stride != 1)) {
      return "x and out must be dense along the same axis";
    }
    return grid(conv, kShortest).refusal(conv);
  }

  void launch(const Conv1dParams& conv, const Plan& plan, const LaunchContext& context) const override {
    const bool channel_last = is_channel_last(conv);
    const int tokens = plan.choices[0];
    const int taps = conv.width <= 4 ? 4 : 8;
    const int bytes = size_of(conv.x.dtype);
    // What x's pitch leaves over a chunk must be left over in shared memory too.
    const int64_t pitch = channel_last ? conv.x.col_stride : conv.x.row_stride;
    const int left_over = static_cast<int>((pitch * bytes) & (kChunkBytes - 1));
    const bool aligned = has_aligned_lines(conv, pitch);
    const TiledParams params{
        .conv = conv,
        .grid = grid(conv, tokens),
        .x_end = end_of_x(conv),
        .shared_pitch = padded_line((channel_last ? kTileChannels : tokens + taps) * bytes, aligned) + left_over,
        .aligned = aligned};
    const auto kernel = conv.x.dtype == DType::bf16  ? kernel_for<DType::bf16>(taps, channel_last)
                        : conv.x.dtype == DType::f16 ? kernel_for<DType::f16>(taps, channel_last)
                                                     : kernel_for<DType::f32>(taps, channel_last);
    const int shared_bytes = ((channel_last ? tokens + taps : kTileChannels) * params.shared_pitch) + (6 * kChunkBytes);
    cuda::launch(kernel, params.grid.launch_shape(shared_bytes), params, context);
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
