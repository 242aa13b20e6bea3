// The route "rows", for channel-first prefill. A block brings a kilobyte of each of 32 rows to shared memory, and a
// lane has one row. Warps filter their parts in place as if there were no sequences, and then mend what that got
// wrong: each sequence's first tokens (its head), and tokens of no live sequence.
#include "cuda/conv1d/lines.cuh"
#include "cuda/conv1d/prefetch.cuh"
#include "cuda/conv1d/sequences.cuh"
#include "cuda/ptx/grid.cuh"

namespace tilewright::conv1d {
namespace {

constexpr int kTaps = kShortFilter;
constexpr int kHead = kTaps - 1;
constexpr int kTileRows = 32;
constexpr int kWarps = kTileThreads / 32;
constexpr int kLongestRow = 1024;  // bytes
constexpr int kLine = 128;         // bytes
constexpr int kResidents = 5;
constexpr int kBatch = 4;  // of one warp's heads, whose loads are in flight together

struct RowsParams {
  Conv1dParams conv;
  Grid grid;
  const void* x_end;
  int absent;          ///< how many of four entries a state lacks
  int64_t entry_step;  ///< in bytes
  int part_chunks;     ///< of a row, for each warp
  int shared_pitch;    ///< in bytes
};

/// Positions count tokens from the tile's first.
template <DType Type>
class RowsJob {
 public:
  TW_DEVICE RowsJob(const RowsParams& params, uint32_t shared)
      : params_(params),
        conv_(params.conv),
        tile_(conv_, params.grid),
        present_(lane() < tile_.channels),
        channel_(tile_.channel + (present_ ? lane() : 0)),
        shared_(shared),
        corner_(static_cast<uint32_t>(address_of(element(conv_.x, tile_.channel, 0)))),
        mine_(place_of(lane(), 0)),
        state_(static_cast<char*>(conv_.states.data) + (channel_ * conv_.states.row_stride * kBytes) -
               (params.absent * params.entry_step)) {}

  TW_DEVICE void run(SequenceTable& table) {
    prefetch_own_tile<kBytes>(conv_, params_.grid);
    ptx::wait_for_predecessor();
    ptx::admit_successor();
    Sequences sequences(conv_, params_.grid, tile_, table);
    Channel<kTaps> filter(conv_, channel_);
    lines(conv_.x, tile_.token == 0 ? 0 : -kTaps, tile_.tokens).load(params_.x_end);
    sequences.list();
    filter.prepare();
    ptx::wait_for_async_copies<0>();
    __syncthreads();

    // All that is needed of other warps' parts is read before any is overwritten.
    const int part = (warp() * params_.part_chunks * kChunkBytes) - static_cast<int>(mine_.start % kChunkBytes);
    const Chunk before = ptx::shared_at<Chunk>(mine_.address(part - kChunkBytes));
    const Placed* next = sequences.begin() + warp();
    Head heads[kBatch];
    fetch(heads, next, sequences.end(), [&](int position) { return mine_.at<Element>(position); });
    __syncthreads();
    prefetch_later_tile<kBytes>(conv_, params_.grid);
    filter_part(filter, part, before);
    __syncthreads();

    int from = 0;
    if (sequences.begin() < sequences.end()) from = finish_front(*sequences.begin());
    int to = tile_.tokens;
    int covered = 0;
    for (bool more = true; more;) {
      finish(heads, next, sequences.end(), filter);
      next += kBatch * kWarps;
      if (next - warp() >= sequences.end()) {
        if (const Placed* last = sequences.end() - 1; last >= sequences.begin()) {
          to = leaves(*last) ? last->start : tile_.tokens;
          covered = last->stop;
        }
        more = sequences.list_more();
        next = sequences.begin() + warp();
      }
      if (more)
        fetch(heads, next, sequences.end(),
              [row = element(conv_.x, channel_, 0)](int position) { return row[position]; });
    }
    if (warp() == 1) fill(covered, tile_.tokens, 0.0F);
    __syncthreads();
    lines(conv_.out, from, to).store();
  }

 private:
  static constexpr int kBytes = size_of(Type);
  static constexpr int kCount = kChunkBytes / kBytes;
  using Element = Bits<kBytes>;

  /// What one sequence needs of a row: its old state, and its first and last inputs.
  struct Head {
    uint32_t old[kTaps], first[kHead], last[kTaps];
  };

  static TW_DEVICE int lane() { return static_cast<int>(threadIdx.x % 32); }
  static TW_DEVICE int warp() { return static_cast<int>(threadIdx.x / 32); }

  [[nodiscard]] TW_DEVICE Element* element(const MatrixRef& matrix, int channel, int position) const {
    return static_cast<Element*>(matrix.data) + offset_of(matrix, tile_.batch, channel, 0) + tile_.token + position;
  }

  /// A cache line of x must land in one line of shared memory, or cp.async asks for it twice. So rows cannot be padded,
  /// and are swizzled. Each has a chunk before position 0.
  [[nodiscard]] TW_DEVICE SharedLine place_of(int row, int position) const {
    const auto lead = (corner_ + (row * static_cast<uint32_t>(conv_.x.row_stride) * kBytes) - kChunkBytes) % kLine;
    return {shared_ + (row * params_.shared_pitch) + kChunkBytes + lead + (position * kBytes), row % 8U * kChunkBytes};
  }

  [[nodiscard]] TW_DEVICE auto lines(const MatrixRef& matrix, int from, int to) const {
    return lines_at(element(matrix, tile_.channel, from), matrix.row_stride, tile_.channels, greater(to - from, 0),
                    [this, from](int row) { return place_of(row, from); });
  }

  /// One thread must read a sequence's old state and write its new one, so a head is never cut: the next tile has it.
  [[nodiscard]] TW_DEVICE bool leaves(const Placed& placed) const {
    return placed.status == Status::live && placed.stop > tile_.tokens && placed.start > tile_.tokens - kTaps;
  }

  [[nodiscard]] TW_DEVICE bool owns(const Placed& placed) const {
    return placed.status == Status::live && placed.start > -kTaps && placed.stop > placed.start && !leaves(placed);
  }

  TW_DEVICE void filter_part(Channel<kTaps>& filter, int part, Chunk before) const {
    for (const float input : decode<Type, kCount>(before).items) filter.push(input);
    const int end = part + (params_.part_chunks * kChunkBytes);
    if (is_usual<kTaps>(conv_)) {
#pragma unroll 2
      for (; part < end; part += kChunkBytes) filter.template filter_chunk<Type, true>(mine_.address(part));
    }
    TW_NO_UNROLL
    for (; part < end; part += kChunkBytes) filter.template filter_chunk<Type>(mine_.address(part));
  }

  /// Entry `i` of a state that is padded in front to four.
  [[nodiscard]] TW_DEVICE Element& entry(int64_t slot_offset, int i) const {
    return *reinterpret_cast<Element*>(state_ + slot_offset + (i * params_.entry_step));
  }

  /// `input(position)` reads this lane's row, wherever that is still to be had.
  template <class Input>
  TW_DEVICE void fetch(Head (&heads)[kBatch], const Placed* next, const Placed* end, Input input) const {
    TW_UNROLL
    for (Head& head : heads) {
      head = {};
      if (const Placed placed = next < end ? *next : Placed{}; owns(placed)) {
        const int length = placed.stop - placed.start;
        TW_UNROLL
        for (int i = 0; i < kTaps; ++i) {
          if (placed.resumes && i >= params_.absent) head.old[i] = entry(placed.read_offset, i);
          if (i < lesser(length, kHead)) head.first[i % kHead] = input(placed.start + i);
          if (length >= kTaps && placed.stop <= tile_.tokens) head.last[i] = input(placed.stop - kTaps + i);
        }
        if (placed.stop > tile_.tokens) fetch_last(head, placed);
      }
      next += kWarps;
    }
  }

  TW_DEVICE void fetch_last(Head& head, const Placed& placed) const {
    const auto* const end =
        reinterpret_cast<const Element*>(static_cast<const char*>(conv_.x.data) + placed.end_offset);
    TW_UNROLL
    for (int i = 0; i < kTaps; ++i) {
      if (i >= params_.absent) head.last[i] = end[(channel_ * conv_.x.row_stride) - kTaps + i];
    }
  }

  TW_DEVICE void finish(Head (&heads)[kBatch], const Placed* next, const Placed* end, Channel<kTaps>& filter) const {
    TW_UNROLL
    for (Head& head : heads) {
      if (next >= end) return;
      const Placed placed = *next;
      if (owns(placed)) finish_head(head, placed, filter);
      if (placed.status != Status::live) fill(placed.start, placed.stop, dead_output(placed.status));
      next += kWarps;
    }
  }

  TW_DEVICE void finish_head(Head& head, const Placed& placed, Channel<kTaps>& filter) const {
    const int length = placed.stop - placed.start;
    float values[kHead];
    TW_UNROLL
    for (int i = 0; i < kHead; ++i) {
      filter.push(decode_one<Type>(head.old[i + 1]));
      values[i] = decode_one<Type>(head.first[i]);
    }
    filter.filter(values);
    TW_UNROLL
    for (int i = 0; i < kHead; ++i) {
      if (i < length) mine_.at<Element>(placed.start + i) = encode_one<Type>(values[i]);
    }
    if (length < kTaps) keep_history(head, length);
    TW_UNROLL
    for (int i = 0; i < kTaps; ++i) {
      if (present_ && i >= params_.absent) entry(placed.write_offset, i) = static_cast<Element>(head.last[i]);
    }
  }

  /// A short sequence ends with part of its old state.
  static TW_DEVICE void keep_history(Head& head, int length) {
    TW_UNROLL
    for (int count = 1; count < kTaps; ++count) {
      TW_UNROLL
      for (int i = 0; i < kTaps; ++i) {
        if (count == length)
          head.last[i] = i + count < kTaps ? head.old[(i + count) % kTaps] : head.first[(i + count) % kTaps];
      }
    }
  }

  /// Clears what precedes the tile's first sequence, and returns where the tile's outputs begin.
  [[nodiscard]] TW_DEVICE int finish_front(const Placed& first) const {
    if (warp() == 0) fill(0, first.start, 0.0F);
    return owns(first) ? lesser<int>(first.start, 0) : 0;
  }

  TW_DEVICE void fill(int from, int to, float value) const {
    TW_NO_UNROLL
    for (from = greater(from, 0); from < lesser(to, tile_.tokens); ++from)
      mine_.at<Element>(from) = encode_one<Type>(value);
  }

  const RowsParams& params_;
  const Conv1dParams& conv_;
  Tile tile_;
  bool present_;
  int channel_;
  uint32_t shared_;
  uint32_t corner_;  ///< the low bits of the tile's address in x
  SharedLine mine_;
  char* state_;
};

template <DType Type>
__global__ void __launch_bounds__(kTileThreads, kResidents) conv1d_rows(const __grid_constant__ RowsParams params) {
  extern __shared__ __align__(kLine) unsigned char memory[];
  __shared__ SequenceTable table;
  RowsJob<Type>(params, static_cast<uint32_t>(__cvta_generic_to_shared(memory))).run(table);
}

/// The bytes by which a row's first chunk may begin before it.
int slack_of(const Conv1dParams& conv) { return has_aligned_lines(conv, conv.x.row_stride) ? 0 : kChunkBytes; }

class RowsRoute final : public TileRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "rows"; }

  [[nodiscard]] std::string_view refusal(const Conv1dParams& conv, const DeviceFacts& /*device*/) const override {
    if (const std::string_view reason = filter_refusal(conv); !reason.empty()) return reason;
    if (conv.out.dtype != conv.x.dtype || (conv.states.data != nullptr && conv.states.dtype != conv.x.dtype)) {
      return "x, out and the states must have one type";
    }
    if (conv.x.col_stride != 1 || conv.out.col_stride != 1) return "the rows of x and out must be dense";
    return grid(conv, kShortest).refusal(conv);
  }

  /// Short rows leave most of a block idle.
  [[nodiscard]] bool volunteers(const Conv1dParams& conv, const DeviceFacts& /*device*/) const override {
    return conv.tokens * size_of(conv.x.dtype) >= kLongestRow / 8;
  }

  void launch(const Conv1dParams& conv, const Plan& plan, const LaunchContext& context) const override {
    const DType dtype = conv.x.dtype;
    const int chunks = ceil_div((plan.choices[0] * size_of(dtype)) + slack_of(conv), kWarps * kChunkBytes);
    const RowsParams params{.conv = conv,
                            .grid = grid(conv, plan.choices[0]).with_residents(kResidents, context.device),
                            .x_end = end_of_x(conv),
                            .absent = conv.states.data != nullptr ? kTaps - conv.state_length : kTaps,
                            .entry_step = conv.states.col_stride * size_of(dtype),
                            .part_chunks = chunks,
                            .shared_pitch = round_up(kWarps * chunks * kChunkBytes, kLine) + kLine};
    const auto kernel = dtype == DType::bf16  ? conv1d_rows<DType::bf16>
                        : dtype == DType::f16 ? conv1d_rows<DType::f16>
                                              : conv1d_rows<DType::f32>;
    cuda::launch(kernel, params.grid.launch_shape(kTileRows * params.shared_pitch), params, context);
  }

 protected:
  [[nodiscard]] int enough_tiles() const override { return 1; }
  [[nodiscard]] int longest(const Conv1dParams& conv) const override { return kLongestRow / size_of(conv.x.dtype); }

  /// Equal tiles, short enough that most have one batch of heads.
  [[nodiscard]] int usual_length(const Conv1dParams& conv, const DeviceFacts& /*device*/) const override {
    const int64_t tokens = greater<int64_t>(conv.tokens, 1);
    const int64_t each = conv.offsets.data != nullptr ? tokens / greater<int64_t>(conv.sequences, 1) : tokens;
    const int64_t most = std::clamp<int64_t>(each * (kBatch - 1) * kWarps, longest(conv) / 4, longest(conv));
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
