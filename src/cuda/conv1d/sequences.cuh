// Finds the sequences of a tile. One warp does it for the block, with a lane for each. Loads return in order, so each
// one that depends on another waits behind whole tiles of x. The warp therefore guesses where its sequences are, and
// asks for all their indices before anything else.
#pragma once

#include "cuda/conv1d/channel.cuh"
#include "cuda/conv1d/grid.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace tilewright::conv1d {

/// A tile's segments in order, up to as many as one warp can list.
struct SequenceTable {
  SeqSegment segments[kWarpLanes];
  int sequences[kWarpLanes];  ///< Each segment belongs to this sequence.
  alignas(16) int count;
  int first_prefix;  ///< This is 1 if the first segment continues a sequence, and otherwise 0.
  int outlasting;    ///< This segment starts its sequence and does not end it. It is -1 if none does.
  // These are nonzero if true: whole words are the cheapest to test.
  uint32_t dead;                 ///< Some segment is not live.
  uint32_t disordered;           ///< The offsets decrease, so segments may overlap.
  uint32_t more;                 ///< Another list follows.
  uint32_t continues_from_left;  ///< A sequence runs over the tile's first edge, well past its prefix.
  uint32_t continues_to_right;
  int next;        ///< The next list starts with this sequence.
  int begin, end;  ///< These bound the tile's outputs, and are final once all segments are listed.
};

/// Fills a tile's table. The tokens before the first packed sequence and after the last count as padding, with the
/// indices -1 and `sequences`.
///
/// One thread must read a sequence's old state and write its new one. So a sequence that starts fewer than `Taps`
/// tokens before a tile's end, and outlasts it, belongs wholly to the next tile.
template <int Taps>
class Sequences {
 public:
  TW_DEVICE Sequences(const Conv1dParams& conv, const Grid& grid, const BlockTile& tile, SequenceTable& table,
                      bool lists)
      : conv_(conv), grid_(grid), tile_(tile), table_(table), lists_(lists) {}

  TW_DEVICE void prefetch() const {
    const int index = guess() + lane();
    if (!lists_ || !exists(index)) return;
    for (const IndexColumn* column : {&grid_.offsets, &grid_.read_slots, &grid_.write_slots, &grid_.resumes}) {
      if (column->bytes != 0) ptx::prefetch_l2(column->at(index));
    }
  }

  /// Calls `meanwhile` between asking for the indices and using them. A barrier must follow.
  template <class Meanwhile>
  TW_DEVICE void list(Meanwhile meanwhile) const {
    const bool may_miss = is_packed() && segments() > kWarpLanes;
    int first = 0;
    Pending pending;
    PendingIndex probe;
    if (lists_) {
      first = guess();
      pending = request(first);
      if (may_miss) probe = request_probe(-1, segments());
    }
    meanwhile();
    if (!lists_) return;
    if (may_miss && is_missed(first, pending)) {
      first = search(probe);
      pending = request(first);
    }
    fill(first, pending, true);
  }

  /// Calls visit(segment, its sequence) for every `step`th segment from `first`. Before that it brings to L2 the
  /// history that they have for `channel`. Segments that may overlap all go to the callers that start from 0.
  /// Every thread must call it.
  template <class Visit>
  TW_DEVICE void for_each(uint32_t channel, int first, int step, Visit visit) const {
    do {
      if (table_.count > table_.first_prefix) prefetch_states(channel, first, step);
      if (table_.disordered != 0 && first != 0) continue;
      TW_NO_UNROLL
      for (int place = first; place < table_.count; place += table_.disordered != 0 ? 1 : step)
        visit(table_.segments[place], table_.sequences[place]);
    } while (list_more());
  }

 private:
  /// A list that starts this many places early still has room for a tile's usual sequences.
  static constexpr int kNearEnough = 20;

  /// A tile's edge may move only if the sequence began this long before it, which leaves room for a chunk and a window.
  static constexpr int kEdgeMargin = 8 + Taps;

  struct Pending {
    PendingIndex start, stop, read_slot, write_slot, resumes;
  };

  [[nodiscard]] TW_DEVICE bool list_more() const {
    if (table_.more == 0) return false;
    const int first = table_.next;
    __syncthreads();
    if (lists_) fill(first, request(first), false);
    __syncthreads();
    return true;
  }

  TW_DEVICE void prefetch_states(uint32_t channel, int first, int step) const {
    const ChannelCursor newest = state_at(conv_, 0, channel, conv_.state_length - 1);
    TW_NO_UNROLL
    for (int place = first; place < table_.count; place += step) {
      const SeqSegment& segment = table_.segments[place];
      if (!segment.starts || !segment.resumes || segment.status != Status::live) continue;
      TW_UNROLL
      for (int back = 0; back < Taps - 1; ++back) {
        if (back < conv_.width - 1) ptx::prefetch_l2(newest.data + segment.read_offset - (back * newest.step));
      }
    }
  }

  [[nodiscard]] TW_DEVICE bool is_packed() const { return grid_.offsets.bytes != 0; }
  [[nodiscard]] TW_DEVICE int count() const { return static_cast<int>(conv_.sequences); }
  [[nodiscard]] TW_DEVICE int segments() const { return count() + 2; }
  [[nodiscard]] TW_DEVICE bool exists(int index) const { return index >= 0 && index < count(); }
  /// The last index that may have tokens in this tile's batch entry.
  [[nodiscard]] TW_DEVICE int last() const { return is_packed() ? count() : static_cast<int>(tile_.batch); }

  [[nodiscard]] TW_DEVICE int guess() const {
    if (!is_packed()) return last();
    const uint32_t token = tile_.token + (tile_.tokens / 2);
    const auto middle = static_cast<int>(static_cast<float>(token) * grid_.sequences_per_token);
    return greater(lesser(middle - (kWarpLanes / 2), count() + 1 - kWarpLanes), -1);
  }

  [[nodiscard]] TW_DEVICE Pending request(int first) const {
    const int index = first + lane();
    Pending pending;
    if (index >= 0 && index <= count()) pending.start.request(grid_.offsets, index);
    if (index < count()) pending.stop.request(grid_.offsets, index + 1);
    if (!exists(index)) return pending;
    pending.read_slot.request(grid_.read_slots, index);
    pending.write_slot.request(grid_.write_slots, index);
    pending.resumes.request(grid_.resumes, index);
    return pending;
  }

  [[nodiscard]] TW_DEVICE Indices bounds(int index, const Pending& pending) const {
    return {.start = pending.start.number_or(grid_.offsets, 0),
            .end = index < count() ? pending.stop.number_or(grid_.offsets, conv_.tokens) : conv_.tokens};
  }

  [[nodiscard]] TW_DEVICE bool has_more(int index, const Indices& indices) const {
    return ballot(index < last() && indices.end < tile_.token + tile_.tokens) >> (kWarpLanes - 1) != 0;
  }

  [[nodiscard]] TW_DEVICE bool is_missed(int first, const Pending& pending) const {
    const int index = first + lane();
    const Indices indices = bounds(index, pending);
    const int started = __popc(ballot(index <= last() && indices.start <= tile_.token));
    return started == 0 || (has_more(index, indices) && started > 1);
  }

  /// Lanes spread evenly over `span` indices from `first`, which is known to start at or before the tile.
  [[nodiscard]] TW_DEVICE PendingIndex request_probe(int first, int span) const {
    PendingIndex probe;
    const int place = lane() * ceil_div(span, kWarpLanes);
    if (place > 0 && place < span) probe.request(grid_.offsets, first + place);
    return probe;
  }

  /// An index shortly before that of the last sequence to start at or before the tile. Wrong offsets give some index.
  [[nodiscard]] TW_DEVICE int search(PendingIndex probe) const {
    int first = -1;
    TW_NO_UNROLL
    for (int span = segments();; probe = request_probe(first, span)) {
      const int stride = ceil_div(span, kWarpLanes);
      const int started = __popc(ballot(lane() * stride < span && probe.number_or(grid_.offsets, 0) <= tile_.token));
      const int skipped = (started - 1) * stride;
      first += skipped;
      span = lesser(stride, span - skipped);
      if (span <= kNearEnough) return first;
    }
  }

  TW_DEVICE void fill(int first, const Pending& pending, bool is_first) const {
    const int index = first + lane();
    Indices indices = bounds(index, pending);
    indices.read_slot = pending.read_slot.number_or(grid_.read_slots, index);
    indices.write_slot = pending.write_slot.number_or(grid_.write_slots, indices.read_slot);
    indices.resumes = pending.resumes.flag_or(grid_.resumes, conv_.resumes);
    Sequence sequence = checked_sequence(conv_, index, indices);
    if (!exists(index)) sequence.status = Status::padding;

    const int start = static_cast<int>(sequence.start) - static_cast<int>(tile_.token);
    const int stop = start + static_cast<int>(sequence.length);
    const bool meets = index <= last() && greater(start, 0) < lesser(stop, tile_.tokens);
    const bool leaves = meets && stop > tile_.tokens && start > tile_.tokens - Taps;
    SeqSegment segment = SeqSegment::of(conv_, sequence);
    segment.starts = start > -Taps;
    segment.ends = stop <= tile_.tokens;
    const int from = segment.starts ? start : 0;
    segment.from = static_cast<int16_t>(from);
    segment.to = static_cast<int16_t>(lesser(stop, tile_.tokens));

    const bool listed = meets && !leaves;
    const uint32_t listed_lanes = ballot(listed);
    if (listed) {
      const int place = __popc(listed_lanes & ((1U << lane()) - 1));
      table_.segments[place] = segment;
      table_.sequences[place] = index;
    }
    const uint32_t continuing = ballot(!segment.starts) & listed_lanes;
    const uint32_t outlasting = ballot(segment.starts && !segment.ends) & listed_lanes;
    const uint32_t dead = ballot(listed && segment.status != Status::live);
    const uint32_t disordered = ballot(indices.end < indices.start);
    const uint32_t continues_from_left = ballot(listed && start <= -kEdgeMargin);
    const uint32_t continues_to_right = ballot(listed && !segment.ends && start <= tile_.tokens - kEdgeMargin);
    const bool more = has_more(index, indices);
    const int begin = __reduce_min_sync(kAllLanes, listed ? from : 0);
    const int end = __reduce_min_sync(kAllLanes, leaves ? start : tile_.tokens);
    if (lane() != 0) return;
    table_.count = __popc(listed_lanes);
    table_.first_prefix = continuing != 0 ? 1 : 0;
    table_.outlasting = outlasting != 0 ? __popc(listed_lanes & ~outlasting & (outlasting - 1)) : -1;
    table_.dead = dead;
    table_.disordered = disordered;
    table_.more = more;
    table_.continues_from_left = (is_first ? 0 : table_.continues_from_left) | continues_from_left;
    table_.continues_to_right = continues_to_right;
    table_.next = first + kWarpLanes;
    table_.begin = lesser(is_first ? 0 : table_.begin, begin);
    table_.end = end;
  }

  static constexpr uint32_t kAllLanes = ~0U;
  static TW_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(kAllLanes, vote); }

  const Conv1dParams& conv_;
  const Grid& grid_;
  BlockTile tile_;
  SequenceTable& table_;
  bool lists_;  ///< This is true in the warp that fills the table.
};

}  // namespace tilewright::conv1d
