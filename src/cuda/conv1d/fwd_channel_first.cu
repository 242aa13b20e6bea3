// The route "rows", for channel-first prefill. A block brings half a kilobyte of each of 32 rows to shared memory, and
// a lane has one row. Warps filter their quarters in place as if there were no sequences, and then fix the
// boundaries: they recompute each sequence's prefix, the first three tokens, from its state.
#include <bit>

#include "cuda/conv1d/sequences.cuh"
#include "cuda/conv1d/tile_copy.cuh"
#include "kernels/common/visit_type.hpp"

namespace tilewright::conv1d {
namespace {

constexpr int kTaps = kShortFilter;
constexpr int kPrefix = kTaps - 1;
constexpr int kTileRows = kWarpLanes;
constexpr int kUsualRow = 512;  // This is in bytes.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr int kBlocksPerSm = 6;  // Shared memory holds no more.
#else
constexpr int kBlocksPerSm = 8;
#endif

/// A warp can keep this many prefixes in registers.
constexpr TW_FN int batch_of(DType dtype) { return dtype == DType::f32 ? 2 : 4; }

struct ChannelFirstParams {
  Conv1dParams conv;
  Grid grid;
  const void* x_end;
  char* newest_entry;               ///< This belongs to the first state.
  int64_t state_pitch, entry_step;  ///< These are in bytes.
  int entries;                      ///< This is a state's length, or 0 without states.
  int slack;                        ///< A row's first chunk may begin this many bytes before the row.
  uint32_t same_alignment;  ///< This is all ones if the rows of out and x start at the same place within a chunk.
  int shared_pitch;         ///< This is in bytes.
  int swizzle_shift;        ///< The swizzle drops this many bits of a row's number.
};

struct ChannelFirstShared {
  SequenceTable table;
  Filter<kTaps> filters[kTileRows];
};

/// Positions count tokens from the tile's first.
template <DType Type, bool FullWidthSilu>
class ChannelFirstBlock {
 public:
  TW_DEVICE ChannelFirstBlock(const ChannelFirstParams& params, uint32_t memory, ChannelFirstShared& shared)
      : params_(params),
        conv_(params.conv),
        filters_(shared.filters),
        table_(shared.table),
        tile_(conv_, params.grid, false),
        sequences_(conv_, params.grid, tile_, shared.table, warp() == kListingWarp),
        memory_(memory),
        corner_(tile_.at<Element>(conv_.x, 0)),
        thread_smem_(place_of(lane(), 0)) {}

  TW_DEVICE void run() const {
    load();
    const int prefixes = table_.count - table_.first_prefix;
    if ((table_.dead | table_.disordered | table_.more) != 0 || prefixes > kBatch * kTileWarps) {
      process_segments();
    } else {
      filter_and_fix_boundaries(prefixes);
    }
    tile_copy(tile_.at<Element>(conv_.out, 0), conv_.out.row_stride, table_.begin, table_.end)
        .store({.front = rounds(table_.continues_from_left), .back = rounds(table_.continues_to_right)});
  }

 private:
  static constexpr int kBytes = size_of(Type);
  static constexpr int kCount = kChunkBytes / kBytes;
  static constexpr int kBatch = batch_of(Type);
  static constexpr int kListingWarp = 0, kFilterWarp = 1;
  using Element = Bits<kBytes>;

  /// What one sequence needs of a row: its old state, and its first and last inputs.
  struct SeqPrefix {
    uint32_t old[kPrefix];
    Vec<Type, kTaps> first, last;
  };

  /// Storing single elements is slow. So where a sequence runs over a tile's edge, the edge moves back in each row to
  /// the start of a chunk.
  [[nodiscard]] TW_DEVICE bool rounds(uint32_t continues) const { return (continues & params_.same_alignment) != 0; }

  /// Lanes past the last row repeat it.
  [[nodiscard]] TW_DEVICE uint32_t my_channel() const { return tile_.channel + lesser(lane(), tile_.channels - 1); }

  /// The newest entry of this lane's state in slot 0.
  [[nodiscard]] TW_DEVICE char* my_state() const {
    return ptx::opaque(params_.newest_entry + (my_channel() * params_.state_pitch));
  }

  /// A cache line of x must land in one line of shared memory, or cp.async asks for it twice. So rows cannot be padded,
  /// and are swizzled. Each has a chunk before position 0.
  [[nodiscard]] TW_DEVICE SharedRow place_of(uint32_t row, int position) const {
    const uint32_t lead = (address_of(corner_ + (row * conv_.x.row_stride)) - kChunkBytes) % kCacheLine;
    return {memory_ + (row * params_.shared_pitch) + kChunkBytes + lead + (position * kBytes),
            (row % 8 >> params_.swizzle_shift) * kChunkBytes};
  }

  [[nodiscard]] TW_DEVICE auto tile_copy(Element* corner, int64_t pitch, int from, int to) const {
    return make_tile_copy<kTileRows>(corner + from, pitch, tile_.channels, to - from,
                                     [this, from](uint32_t row) { return place_of(row, from); });
  }

  TW_DEVICE void load() const {
    params_.grid.wait_and_stagger([&] {
      sequences_.prefetch();
      if (warp() == kFilterWarp) PendingFilter<kTaps>(conv_, my_channel()).prefetch();
      if (blockIdx.x < params_.grid.wave / 2) tile_copy(corner_, conv_.x.row_stride, 0, tile_.tokens).prefetch();
    });
    sequences_.list([&] {
      tile_copy(corner_, conv_.x.row_stride, tile_.token == 0 ? 0 : -kCount, tile_.tokens).load(params_.x_end);
    });
    if (warp() == kFilterWarp) {
      PendingFilter<kTaps> filter(conv_, my_channel());
      filter.request();
      filters_[lane()] = filter.get();
    }
    ptx::cp_async_wait_group<0>();
    __syncthreads();
  }

  /// Warps take the prefixes in turn. Old states arrive while the rows are filtered, so nothing may touch their
  /// registers before `fix_boundary`: a move or a spill would wait for them.
  TW_DEVICE void filter_and_fix_boundaries(int all) const {
    SlidingWindow<kTaps> channel(conv_, 0, filters_[lane()]);
    const int count = all - warp();
    const auto mine = [&](int k) { return table_.segments[table_.first_prefix + warp() + (k * kTileWarps)]; };
    const auto has_tail = [&] { return warp() == kTileWarps - 1 && table_.outlasting >= 0; };
    SeqPrefix prefixes[kBatch];
    if (count > 0) {
      char* const state = my_state();
      TW_UNROLL
      for (int k = 0; k < kBatch && k * kTileWarps < count; ++k) prefixes[k] = load_prefix(mine(k), state);
    }
    uint32_t tail[kTaps];
    if (has_tail()) fetch_tail(tail);
    filter_quarter(channel);
    __syncthreads();
    if (all == 0) return;
    char* const state = my_state();
    // One copy of the code serves all prefixes, which move up in turn.
    TW_NO_UNROLL
    for (int k = 0; k * kTileWarps < count; ++k) {
      fix_boundary(prefixes[0], mine(k), state, channel);
      TW_UNROLL
      for (int i = 1; i < kBatch; ++i) prefixes[i - 1] = prefixes[i];
    }
    __syncthreads();
    if (has_tail()) write_state(tail, state + table_.segments[table_.outlasting].write_offset);
  }

  TW_DEVICE void filter_quarter(SlidingWindow<kTaps>& channel) const {
    const uint32_t bytes = (tile_.tokens * kBytes) + (rounds(table_.continues_to_right) ? 0 : params_.slack);
    const uint32_t chunks = (bytes + kChunkBytes - 1) / kChunkBytes;
    const uint32_t first = warp() * chunks / kTileWarps;
    int left = static_cast<int>(((warp() + 1) * chunks / kTileWarps) - first);
    SharedRow next{(thread_smem_.start / kChunkBytes * kChunkBytes) + (first * kChunkBytes), thread_smem_.swizzle};
    // All that is needed of other warps' quarters is read before any is overwritten.
    const Chunk before = ptx::shared_at<Chunk>(next.address(-kChunkBytes));
    __syncthreads();
    for (const float input : decode<Type, kCount>(before).items) channel.push(input);
    TW_NO_UNROLL
    for (; left >= 2; left -= 2, next.start += 2 * kChunkBytes) {
      channel.template filter_chunk<Type, FullWidthSilu>(next.address(0));
      channel.template filter_chunk<Type, FullWidthSilu>(next.address(kChunkBytes));
    }
    if (left > 0) channel.template filter_chunk<Type, FullWidthSilu>(next.address(0));
  }

  /// Calls visit(entry, i) for the last `count` entries of a state that is padded or cut in front to `Most`.
  template <int Most, class Visit>
  TW_DEVICE void for_each_entry(char* newest, int count, Visit visit) const {
    TW_UNROLL
    for (int back = 0; back < Most; ++back, newest -= params_.entry_step) {
      newest = ptx::opaque(newest);
      if (back < count) visit(*reinterpret_cast<Element*>(newest), Most - 1 - back);
    }
  }

  TW_DEVICE void write_state(const uint32_t (&entries)[kTaps], char* newest) const {
    for_each_entry<kTaps>(newest, lane() < tile_.channels ? params_.entries : 0,
                          [&](Element& entry, int i) { entry = static_cast<Element>(entries[i]); });
  }

  /// Starts to load a prefix's old state. A short sequence reads some of its neighbours' tokens, which go unused.
  [[nodiscard]] TW_DEVICE SeqPrefix load_prefix(const SeqSegment& segment, char* state) const {
    SeqPrefix prefix{};
    for_each_entry<kPrefix>(state + segment.read_offset, segment.resumes ? params_.entries : 0,
                            [&](Element& entry, int i) { prefix.old[i] = entry; });
    TW_UNROLL
    for (int i = 0; i < kTaps; ++i) {
      if (i < kPrefix) set_element<kBytes>(prefix.first, i, thread_smem_.at<Element>(segment.from + i));
      set_element<kBytes>(prefix.last, i, thread_smem_.at<Element>(segment.to - kTaps + i));
    }
    return prefix;
  }

  /// The new state is written only now, since L2 stalls on a store to a line that it is still fetching.
  TW_DEVICE void fix_boundary(const SeqPrefix& prefix, const SeqSegment segment, char* state,
                              SlidingWindow<kTaps>& channel) const {
    const int length = segment.to - segment.from;
    float values[kPrefix];
    TW_UNROLL
    for (int i = 0; i < kPrefix; ++i) {
      channel.push(decode_one<Type>(prefix.old[i]));
      values[i] = decode<Type, kTaps>(prefix.first)[i];
    }
    channel.template filter<FullWidthSilu>(values);
    uint32_t last[kTaps];
    TW_UNROLL
    for (int i = 0; i < kTaps; ++i) {
      if (i == 0 || (i < kPrefix && i < length))
        thread_smem_.at<Element>(segment.from + i) = encode_one<Type>(values[i % kPrefix]);
      last[i] = element_of<kBytes>(prefix.last, i);
    }
    if (length < kTaps) keep_history(last, prefix.old[0], prefix.old[1], prefix.old[2], length);
    if (segment.ends) write_state(last, state + segment.write_offset);
  }

  /// A short sequence ends with part of its old state.
  static TW_DEVICE void keep_history(uint32_t (&last)[kTaps], uint32_t oldest, uint32_t older, uint32_t old,
                                     int length) {
    last[0] = length == 1 ? oldest : length == 2 ? older : old;
    if (length < 3) last[1] = length == 1 ? older : old;
    if (length < 2) last[2] = old;
  }

  /// The last inputs of the sequence that starts in this tile and outlasts it.
  TW_DEVICE void fetch_tail(uint32_t (&tail)[kTaps]) const {
    const char* const end = static_cast<const char*>(conv_.x.data) + table_.segments[table_.outlasting].end_offset;
    const Element* const mine = reinterpret_cast<const Element*>(end) + (my_channel() * conv_.x.row_stride);
    TW_UNROLL
    for (int i = 0; i < kTaps; ++i) tail[i] = mine[i - kTaps];
  }

  /// Filters a live sequence that lies within the tile, in fewer instructions than the general way takes.
  TW_DEVICE void filter_short_sequence(const SeqSegment segment, SlidingWindow<kTaps>& channel) const {
    char* const state = my_state();
    uint32_t last[kTaps] = {};
    for_each_entry<kPrefix>(state + segment.read_offset, segment.resumes ? params_.entries : 0,
                            [&](Element& entry, int i) { last[i + 1] = entry; });
    TW_UNROLL
    for (int i = 1; i < kTaps; ++i) channel.push(decode_one<Type>(last[i]));
    TW_NO_UNROLL
    for (int position = segment.from; position < segment.to; ++position) {
      Element& element = thread_smem_.at<Element>(position);
      TW_UNROLL
      for (int i = 0; i < kTaps; ++i) last[i] = i < kPrefix ? last[(i + 1) % kTaps] : element;
      float value[1] = {decode_one<Type>(last[kPrefix])};
      channel.template filter<FullWidthSilu>(value);
      element = encode_one<Type>(value[0]);
    }
    write_state(last, state + segment.write_offset);
  }

  /// For a tile with padding, or with more prefixes than registers hold, each warp takes whole segments, token by
  /// token.
  TW_DEVICE void process_segments() const {
    SlidingWindow<kTaps> channel(conv_, my_channel(), filters_[lane()]);
    sequences_.for_each(my_channel(), warp(), kTileWarps, [&](SeqSegment segment, int sequence) {
      if (lane() >= tile_.channels) return;
      if (segment.starts && segment.ends && segment.status == Status::live)
        return filter_short_sequence(segment, channel);
      if (rounds(table_.continues_from_left) && !segment.starts)
        segment.from -= thread_smem_.start % kChunkBytes / kBytes;
      channel.template process_segment<Type>(
          segment, sequence, [&](int position) -> Element& { return thread_smem_.at<Element>(position); },
          [](int& /*position*/) {});
    });
    __syncthreads();
  }

  const ChannelFirstParams& params_;
  const Conv1dParams& conv_;
  Filter<kTaps>* filters_;
  const SequenceTable& table_;
  BlockTile tile_;
  Sequences<kTaps> sequences_;
  uint32_t memory_;
  Element* corner_;  ///< This is the tile's first element in x.
  SharedRow thread_smem_;
};

template <DType Type, bool FullWidthSilu>
__global__ void __launch_bounds__(kTileThreads, kBlocksPerSm)
    conv1d_fwd_channel_first(const __grid_constant__ ChannelFirstParams params) {
  extern __shared__ __align__(kCacheLine) unsigned char memory[];
  __shared__ ChannelFirstShared shared;
  ChannelFirstBlock<Type, FullWidthSilu>(params, static_cast<uint32_t>(__cvta_generic_to_shared(memory)), shared).run();
}

template <bool FullWidthSilu>
auto kernel_for(DType dtype) {
  return visit_float_type(dtype,
                          [](auto type) { return &conv1d_fwd_channel_first<decltype(type)::value, FullWidthSilu>; });
}

bool have_same_alignment(const Conv1dParams& conv) {
  const int64_t strides = (conv.x.row_stride - conv.out.row_stride) | (conv.x.batch_stride - conv.out.batch_stride);
  return (address_of(conv.x.data) - address_of(conv.out.data)) % kChunkBytes == 0 &&
         strides * size_of(conv.x.dtype) % kChunkBytes == 0;
}

/// Eight lanes read eight rows at once, from different banks if their chunks differ. The pitch makes the high bits of
/// that difference, and the swizzle must make the rest.
int swizzle_shift_of(const Conv1dParams& conv) {
  const auto pitch = static_cast<uint64_t>(conv.x.row_stride * size_of(conv.x.dtype));
  return 3 - std::countr_zero(((pitch + (kChunkBytes / 2)) / kChunkBytes) | 8);
}

class RowsRoute final : public TileRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "rows"; }
  [[nodiscard]] Features features() const override { return {Feature::packed_sequences}; }

  [[nodiscard]] std::string_view why_unsupported(const Conv1dParams& conv,
                                                 const DeviceFacts& /*device*/) const override {
    if (const std::string_view reason = filter_refusal(conv); !reason.empty()) return reason;
    if (conv.out.dtype != conv.x.dtype || (conv.states.data != nullptr && conv.states.dtype != conv.x.dtype)) {
      return "x, out and the states must have one type";
    }
    if (conv.x.col_stride != 1 || conv.out.col_stride != 1) return "the rows of x and out must be dense";
    return grid(conv, kShortest).why_unsupported(conv);
  }

  /// Short rows leave most of a block idle.
  [[nodiscard]] bool is_preferred(const Conv1dParams& conv, const DeviceFacts& /*device*/) const override {
    return conv.tokens * size_of(conv.x.dtype) >= kUsualRow / 4;
  }

  void launch(const Conv1dParams& conv, const Plan& plan, const LaunchContext& context) const override {
    const DType dtype = conv.x.dtype;
    const int bytes = size_of(dtype);
    const int slack = alignment_of(conv.x, conv.x.row_stride) == kChunkBytes ? 0 : kChunkBytes;
    const MatrixRef& states = conv.states;
    const int entries = states.data != nullptr ? conv.state_length : 0;
    const int shared_pitch = round_up((plan.settings<int>() * bytes) + slack, kCacheLine) + kCacheLine;
    const int shared_bytes = (kTileRows * shared_pitch) + kCacheLine;  // A prefix may read past its row.
    const ChannelFirstParams params{
        .conv = conv,
        .grid = grid(conv, plan.settings<int>()).on(context.device, kBlocksPerSm, shared_bytes, bytes),
        .x_end = ragged_end_of_x(conv),
        .newest_entry = state_at(conv, 0, 0, entries - 1).data,
        .state_pitch = states.row_stride * bytes,
        .entry_step = states.col_stride * bytes,
        .entries = entries,
        .slack = slack,
        .same_alignment = have_same_alignment(conv) ? ~0U : 0,
        .shared_pitch = shared_pitch,
        .swizzle_shift = swizzle_shift_of(conv)};
    const auto kernel = is_full_width_silu<kTaps>(conv) ? kernel_for<true>(dtype) : kernel_for<false>(dtype);
    cuda::launch(kernel, params.grid.launch_shape(), params, context);
  }

 protected:
  [[nodiscard]] int enough_tiles() const override { return 1; }
  [[nodiscard]] int longest(const Conv1dParams& conv) const override { return 2 * kUsualRow / size_of(conv.x.dtype); }

  /// The tiles are equal, and short enough that few have more prefixes than registers hold, unless most would anyway.
  [[nodiscard]] int usual_length(const Conv1dParams& conv, const DeviceFacts& /*device*/) const override {
    const int usual = kUsualRow / size_of(conv.x.dtype);
    const int64_t tokens = greater<int64_t>(conv.tokens, 1);
    const int64_t prefixes = int64_t{batch_of(conv.x.dtype)} * kTileWarps * 2 / 3;
    const int64_t sequences = conv.offsets.data != nullptr ? greater<int64_t>(conv.sequences, 1) : 1;
    const int64_t fitting = tokens * prefixes / sequences;
    const int64_t most = fitting < usual / 6 ? usual / 2 : std::clamp<int64_t>(fitting, usual / 4, usual);
    return static_cast<int>(round_up(ceil_div(tokens, ceil_div(tokens, most)), kShortest));
  }

  [[nodiscard]] Grid grid(const Conv1dParams& conv, int tile_tokens) const override {
    return {conv, kTileRows, tile_tokens, false};
  }
};

}  // namespace
}  // namespace tilewright::conv1d

const tilewright::Conv1dRoute& tilewright::cuda::rows_conv1d_route() {
  static const conv1d::RowsRoute route;
  return route;
}
