// Finding the sequences of a tile. Loads return in order, so each one that depends on another waits behind whole tiles
// of x. A block therefore guesses where its sequences are, and asks for all their indices before anything else.
#pragma once

#include "cuda/conv1d/channel.cuh"
#include "cuda/conv1d/grid.cuh"
#include "cuda/ptx/async_copy.cuh"

namespace tilewright::conv1d {

/// An index whose load may be in flight. Each size has registers of its own, or one load would wait for another.
class PendingIndex {
 public:
  TW_DEVICE void request(const IndexColumn& column, uint32_t at) {
    const char* const address = column.data + (at * column.step);
    if (column.bytes == 1) byte_ = *reinterpret_cast<const uint8_t*>(address);
    if (column.bytes >= 4) low_ = reinterpret_cast<const int32_t*>(address)[0];
    if (column.bytes == 8) high_ = reinterpret_cast<const int32_t*>(address)[1];
  }

  [[nodiscard]] TW_DEVICE int64_t number_or(const IndexColumn& column, int64_t absent) const {
    if (column.bytes == 0) return absent;
    return bit_cast<int64_t>(int2{low_, column.bytes == 8 ? high_ : low_ >> 31});
  }

  [[nodiscard]] TW_DEVICE bool flag_or(const IndexColumn& column, bool absent) const {
    return column.bytes == 0 ? absent : (byte_ | low_ | high_) != 0;
  }

 private:
  int32_t byte_ = 0, low_ = 0, high_ = 0;
};

using SequenceTable = Placed[kTileThreads];

/// The sequences of a tile, as many at a time as the block has threads. Every thread takes part in each step.
class Sequences {
 public:
  /// Starts the loads; `list` must follow.
  TW_DEVICE Sequences(const Conv1dParams& conv, const Grid& grid, const Tile& tile, SequenceTable& table)
      : conv_(conv),
        grid_(grid),
        table_(table),
        token_(tile.token),
        tokens_(tile.tokens),
        first_(tile.batch),
        count_(tile.batch + 1) {
    if (grid.offsets.bytes != 0) {
      count_ = static_cast<int>(conv.sequences);
      const auto guess = static_cast<int>(static_cast<float>(tile.token) * grid.sequences_per_token);
      first_ = greater(lesser(guess - (kTileThreads / 2), count_ - kTileThreads), 0);
    }
    request();
  }

  TW_DEVICE void list() {
    const int started = fill();
    const bool missed = started == 0 ? first_ > 0 : started == kTileThreads && first_ + kTileThreads < count_;
    if (!missed) return;
    search();
    request();
    fill();
  }

  /// Lists the next sequences, if the tile has more.
  TW_DEVICE bool list_more() {
    if (end_ < kTileThreads || first_ + kTileThreads >= count_) return false;
    first_ += kTileThreads;
    request();
    __syncthreads();
    fill();
    begin_ = 0;
    return true;
  }

  [[nodiscard]] TW_DEVICE const Placed* begin() const { return table_ + begin_; }
  [[nodiscard]] TW_DEVICE const Placed* end() const { return table_ + end_; }
  /// The index of the sequence in the table's first place.
  [[nodiscard]] TW_DEVICE int first() const { return first_; }

  /// Brings to L2 the states of the first few sequences, for `Lines` runs of channels that lie `step` apart.
  template <int Lines = 1>
  TW_DEVICE void prefetch_states(int channel, int step = 0) const {
    const int lane = static_cast<int>(threadIdx.x % 32);
    channel += lane % Lines * step;
    if (begin_ + (lane / Lines) >= end_ || channel >= conv_.channels) return;
    const Placed& placed = begin()[lane / Lines];
    if (!placed.resumes || placed.status != Status::live || placed.start < -kMaxConv1dWidth) return;
    Strip strip = Strip::of(conv_.states, channel, conv_.state_length - 1).moved(placed.read_offset);
    TW_NO_UNROLL
    for (int tap = 1; tap < conv_.width; ++tap, strip.data -= strip.step) ptx::prefetch_to_l2(strip.data);
  }

 private:
  [[nodiscard]] TW_DEVICE int mine() const { return first_ + static_cast<int>(threadIdx.x); }

  TW_DEVICE void request() {
    start_ = stop_ = read_slot_ = write_slot_ = resumes_ = {};
    if (mine() >= count_) return;
    start_.request(grid_.offsets, mine());
    stop_.request(grid_.offsets, mine() + 1);
    read_slot_.request(grid_.read_slots, mine());
    write_slot_.request(grid_.write_slots, mine());
    resumes_.request(grid_.resumes, mine());
  }

  /// Returns how many of the listed sequences start at or before the tile's first token.
  TW_DEVICE int fill() {
    Indices indices{.start = start_.number_or(grid_.offsets, 0), .end = stop_.number_or(grid_.offsets, conv_.tokens)};
    const bool wanted = mine() < count_ && indices.start < token_ + tokens_;
    Placed placed{.stop = INT16_MIN, .status = Status::padding};
    if (wanted && indices.end > token_) {
      indices.read_slot = read_slot_.number_or(grid_.read_slots, mine());
      indices.write_slot = write_slot_.number_or(grid_.write_slots, indices.read_slot);
      indices.resumes = resumes_.flag_or(grid_.resumes, conv_.resumes);
      placed = Placed::of(conv_, checked_sequence(conv_, mine(), indices), token_, static_cast<int>(threadIdx.x));
    }
    table_[threadIdx.x] = placed;
    const int started = __syncthreads_count(wanted && indices.start <= token_);
    begin_ = greater(started - 1, 0);
    end_ = __syncthreads_count(wanted);
    return started;
  }

  /// Moves to a window that holds the last sequence to start at or before the tile. Wrong offsets give some window.
  TW_DEVICE void search() {
    first_ = 0;
    for (int count = count_; count > kTileThreads;) {
      const int stride = ceil_div(count, kTileThreads);
      const int probe = static_cast<int>(threadIdx.x) * stride;
      const int started = __syncthreads_count(probe < count && index_or(conv_.offsets, first_ + probe, 0) <= token_);
      const int skipped = greater(started - 1, 0) * stride;
      first_ += skipped;
      count = lesser(stride, count - skipped);
    }
  }

  const Conv1dParams& conv_;
  const Grid& grid_;
  SequenceTable& table_;
  int token_, tokens_;
  int first_, count_;
  int begin_ = 0, end_ = 0;
  PendingIndex start_, stop_, read_slot_, write_slot_, resumes_;
};

/// The outputs that a tile owns, and how far they are finished. Positions count tokens from the tile's first.
/// One thread must read a sequence's old state and write its new one, so a sequence that starts fewer than `Taps`
/// tokens before a tile boundary belongs wholly to the later tile.
template <int Taps>
struct Span {
  int begin = 0, done = 0, end = 0;

  /// In order, calls live(placed, from, to) for each part of a live sequence and dead(from, to, value) for the rest.
  template <class Live, class Dead>
  TW_DEVICE void run(Sequences& sequences, Live live, Dead dead) {
    do {
      TW_NO_UNROLL
      for (const Placed& placed : sequences) {
        const int start = placed.start;
        const int stop = placed.stop;
        if (greater(start, done) >= lesser(stop, end)) continue;
        if (done == 0 && start < 0 && start > -Taps) begin = done = start;
        const int from = greater(start, done);
        if (stop > end && start > end - Taps) end = from;
        dead(done, from, 0.0F);
        done = lesser(stop, end);
        if (from >= done) continue;
        placed.status == Status::live ? live(placed, from, done) : dead(from, done, dead_output(placed.status));
      }
    } while (sequences.list_more());
    dead(done, end, 0.0F);
  }
};

}  // namespace tilewright::conv1d
