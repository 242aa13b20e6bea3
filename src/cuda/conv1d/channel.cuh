// A thread's sliding window over one channel: its filter, its latest inputs and its state.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/predicated.cuh"
#include "cuda/ptx/shared.cuh"
#include "kernels/common/vec.hpp"
#include "kernels/conv1d/accessor.hpp"
#include "kernels/conv1d/filter.hpp"
#include "kernels/epilogue/params.hpp"

namespace tilewright::conv1d {

template <DType Type>
TW_FN float decode_one(Bits<size_of(Type)> bits) {
  return decode<Type, 4 / size_of(Type)>({bits})[0];
}

template <DType Type>
TW_FN Bits<size_of(Type)> encode_one(float value) {
  return static_cast<Bits<size_of(Type)>>(encode<Type, 4 / size_of(Type)>({value}).word[0]);
}

/// Starts to load `Count` values from a cursor, and zeroes the places before `first`. The bits are widened later,
/// because widening waits for the load.
template <int Count>
TW_DEVICE void load_bits(ChannelCursor cursor, uint32_t (&bits)[Count], int first) {
  TW_UNROLL
  for (int i = 0; i < Count; ++i, cursor.data += cursor.step)
    bits[i] = ptx::ld_global_if(cursor.data, i >= first, cursor.dtype == DType::f32);
}

TW_DEVICE float widen(uint32_t bits, DType dtype) {
  return dtype == DType::f16 ? from_f16(bits) : __uint_as_float(bits << (dtype == DType::bf16 ? 16 : 0));
}

template <int Count>
TW_DEVICE void load_values(const ChannelCursor& cursor, float (&values)[Count], int first) {
  uint32_t bits[Count];
  load_bits(cursor, bits, first);
  TW_UNROLL
  for (int i = 0; i < Count; ++i) values[i] = widen(bits[i], cursor.dtype);
}

template <int Count>
TW_DEVICE void store_values(ChannelCursor cursor, const float (&values)[Count], int first) {
  TW_UNROLL
  for (int i = 0; i < Count; ++i, cursor.data += cursor.step) {
    if (i >= first) cursor.store(values[i]);
  }
}

/// The segment of a sequence that lies in one tile. Its offsets are in bytes, and hold for every channel.
struct alignas(16) SeqSegment {
  int64_t read_offset, write_offset;  ///< These choose slots of the states.
  int64_t end_offset;                 ///< This lies in x, just past the sequence's last token.
  Status status;
  bool resumes;
  bool starts, ends;  ///< These say whether the sequence starts and ends in this segment.
  int16_t from, to;   ///< These count from the tile's first token.

  static TW_DEVICE SeqSegment of(const Conv1dParams& params, const Sequence& sequence) {
    const int64_t slot_bytes = params.states.batch_stride * float_bytes(params.states.dtype);
    return {sequence.read_slot * slot_bytes,
            sequence.write_slot * slot_bytes,
            offset_of(params.x, sequence.index, 0, sequence.start + sequence.length) * float_bytes(params.x.dtype),
            sequence.status,
            sequence.resumes,
            /*starts=*/true,
            /*ends=*/true,
            0,
            0};
  }
};

/// Most models have this filter, so the inner loops are compiled once more for it, with no tests.
template <int Taps>
TW_FN bool is_full_width_silu(const Conv1dParams& params) {
  return params.width == Taps && params.activation == Activation::silu;
}

/// One channel's filter, whose loads may be in flight.
template <int Taps>
class PendingFilter {
 public:
  TW_DEVICE PendingFilter(const Conv1dParams& params, int64_t channel)
      : params_(params), weights_(tap_at(params, channel, params.width - Taps)), bias_(bias_at(params, channel)) {}

  TW_DEVICE void prefetch() const {
    ptx::prefetch_l2(weights_.data + ((Taps - 1) * weights_.step));
    if (params_.bias.data != nullptr) ptx::prefetch_l2(bias_.data);
  }

  TW_DEVICE void request() {
    load_bits(bias_, bias_bits_, params_.bias.data != nullptr ? 0 : 1);
    load_bits(weights_, tap_bits_, Taps - params_.width);
  }

  [[nodiscard]] TW_DEVICE Filter<Taps> get() const {
    Filter<Taps> filter{.bias = widen(bias_bits_[0], bias_.dtype)};
    TW_UNROLL
    for (int i = 0; i < Taps; ++i) filter.taps[i] = widen(tap_bits_[i], weights_.dtype);
    return filter;
  }

 private:
  const Conv1dParams& params_;
  ChannelCursor weights_, bias_;
  uint32_t bias_bits_[1] = {}, tap_bits_[Taps] = {};
};

template <int Taps>
class SlidingWindow {
 public:
  TW_DEVICE SlidingWindow(const Conv1dParams& params, int64_t index, const Filter<Taps>& filter)
      : params_(params),
        index_(index),
        unused_(Taps - params.width),
        state_(state_at(params, 0, index, params.state_length - Taps)),
        filter_(filter) {}

  /// Takes the inputs before the sequence's first token from its state.
  TW_DEVICE void resume(const SeqSegment& segment, int64_t sequence_index) {
    if (params_.ring_positions.data == nullptr) {
      load_values(state_.moved(segment.read_offset), window_, segment.resumes ? Taps - params_.state_length : Taps);
      return;
    }
    const Sequence sequence = sequence_at(params_, sequence_index);
    TW_NO_UNROLL
    for (int time = 1 - params_.width; time < 0; ++time) push(load_input(params_, sequence, index_, time));
  }

  TW_DEVICE void push(float input) {
    TW_UNROLL
    for (int i = 1; i < Taps; ++i) window_[i - 1] = window_[i];
    window_[Taps - 1] = input;
  }

  /// Turns the next inputs into their outputs.
  template <bool FullWidthSilu = false, int Count>
  TW_DEVICE void filter(float (&values)[Count]) {
    TW_UNROLL
    for (float& value : values) {
      push(value);
      value = filter_.apply(window_, FullWidthSilu ? 0 : unused_);
    }
    if (!FullWidthSilu && params_.activation != Activation::silu) return;
    TW_UNROLL
    for (float& value : values) value = silu(value);
  }

  /// Filters a chunk of shared memory in place.
  template <DType Type, bool FullWidthSilu = false>
  TW_DEVICE void filter_chunk(uint32_t address) {
    Chunk& chunk = ptx::shared_at<Chunk>(address);
    auto values = decode<Type, kChunkBytes / size_of(Type)>(chunk);
    filter<FullWidthSilu>(values.items);
    chunk = encode<Type>(values);
  }

  /// The segment's tokens must have been pushed. Unless the sequence ends with them, it must have `Taps` tokens or
  /// more.
  TW_DEVICE void write_state(const SeqSegment& segment, int64_t sequence_index) {
    if (params_.states.data == nullptr) return;
    if (params_.state_length > Taps || params_.ring_positions.data != nullptr) {
      advance_state(params_, sequence_at(params_, sequence_index), index_);
      return;
    }
    if (!segment.ends)
      load_values(cursor_at(params_.x, 0, index_, -Taps).moved(segment.end_offset), window_,
                  Taps - params_.state_length);
    store_values(state_.moved(segment.write_offset), window_, Taps - params_.state_length);
  }

  /// Filters a segment in place, and reads and writes its state. `at(position)` is this channel's element.
  /// `fast_path(position)` may filter some tokens in a faster way, and move `position` past them.
  template <DType Type, class At, class FastPath>
  TW_DEVICE void process_segment(const SeqSegment& segment, int64_t sequence_index, At at, FastPath fast_path) {
    int position = segment.from;
    if (segment.status != Status::live) {
      TW_NO_UNROLL
      for (; position < segment.to; ++position) at(position) = encode_one<Type>(dead_output(segment.status));
      return;
    }
    if (segment.starts) {
      resume(segment, sequence_index);
    } else {
      TW_UNROLL
      for (int back = Taps - 1; back > 0; --back) push(decode_one<Type>(at(position - back)));
    }
    fast_path(position);
    filter_runs<Type, 4>(at, position, segment.to);
    filter_runs<Type, 1>(at, position, segment.to);
    if (segment.starts) write_state(segment, sequence_index);
  }

  /// Filters in place as many runs of `Count` tokens as there are before `end`.
  template <DType Type, int Count, class At>
  TW_DEVICE void filter_runs(At at, int& position, int end) {
    TW_NO_UNROLL
    for (; position + Count <= end; position += Count) {
      float values[Count];
      TW_UNROLL
      for (int i = 0; i < Count; ++i) values[i] = decode_one<Type>(at(position + i));
      filter(values);
      TW_UNROLL
      for (int i = 0; i < Count; ++i) at(position + i) = encode_one<Type>(values[i]);
    }
  }

 private:
  const Conv1dParams& params_;
  int64_t index_;
  int unused_;
  ChannelCursor state_;
  Filter<Taps> filter_;
  float window_[Taps] = {};
};

}  // namespace tilewright::conv1d
