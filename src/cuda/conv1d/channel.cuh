// One thread's channel: its filter, and its latest inputs.
// These kernels are limited by instructions, so addresses are worked out once, in bytes, and then only added.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/predicated.cuh"
#include "cuda/ptx/shared.cuh"
#include "kernels/common/vec.hpp"
#include "kernels/conv1d/accessor.hpp"
#include "kernels/epilogue/params.hpp"

namespace tilewright::conv1d {

/// The same as size_of() for a float type, but with no branch.
TW_FN int float_bytes(DType dtype) { return dtype == DType::f32 ? 4 : 2; }

template <DType Type>
TW_FN float decode_one(Bits<size_of(Type)> bits) {
  return decode<Type, 4 / size_of(Type)>({bits})[0];
}

template <DType Type>
TW_FN Bits<size_of(Type)> encode_one(float value) {
  return static_cast<Bits<size_of(Type)>>(encode<Type, 4 / size_of(Type)>({value}).word[0]);
}

/// Floats of any type along one axis. All loads are issued before any is widened, which waits for it.
struct StridedFloats {
  char* data;
  int64_t step;  ///< in bytes
  DType dtype;

  /// Row `row` of batch entry 0, from column `first`.
  static TW_FN StridedFloats of(const MatrixRef& matrix, int64_t row, int64_t first) {
    const int shift = matrix.dtype == DType::f32 ? 2 : 1;
    return {static_cast<char*>(matrix.data) + (offset_of(matrix, 0, row, first) << shift), matrix.col_stride << shift,
            matrix.dtype};
  }

  static TW_FN StridedFloats of(const VectorRef& vector, int64_t index) {
    return of({.data = const_cast<void*>(vector.data), .row_stride = vector.stride, .dtype = vector.dtype}, index, 0);
  }

  [[nodiscard]] TW_FN StridedFloats moved(int64_t bytes) const { return {data + bytes, step, dtype}; }

  /// Places before `first` become zero.
  template <int Count>
  TW_DEVICE void fetch(uint32_t (&bits)[Count], int first) const {
    const char* address = data;
    TW_UNROLL
    for (int i = 0; i < Count; ++i, address += step)
      bits[i] = ptx::ld_global_if(address, i >= first, dtype == DType::f32);
  }

  [[nodiscard]] TW_DEVICE float widen(uint32_t bits) const {
    return dtype == DType::f16 ? from_f16(bits) : __uint_as_float(bits << (dtype == DType::bf16 ? 16 : 0));
  }

  template <int Count>
  TW_DEVICE void load(float (&values)[Count], int first) const {
    uint32_t bits[Count];
    fetch(bits, first);
    TW_UNROLL
    for (int i = 0; i < Count; ++i) values[i] = widen(bits[i]);
  }

  template <int Count>
  TW_DEVICE void store(const float (&values)[Count], int first) const {
    char* address = data;
    TW_UNROLL
    for (int i = 0; i < Count; ++i, address += step) {
      if (i < first) continue;
      if (dtype == DType::f32) {
        *reinterpret_cast<float*>(address) = values[i];
      } else {
        *reinterpret_cast<uint16_t*>(address) = dtype == DType::bf16 ? to_bf16(values[i]) : to_f16(values[i]);
      }
    }
  }
};

/// A sequence, with its places in memory as byte offsets that hold for every channel, and the part that a tile has.
struct alignas(16) SeqSegment {
  int64_t read_offset, write_offset;  ///< within the states
  int64_t end_offset;                 ///< within x, just past the last token
  Status status;
  bool resumes;
  bool starts, ends;  ///< with this part
  int16_t from, to;   ///< counted from the tile's first token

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

TW_DEVICE float dead_output(Status status) { return status == Status::invalid ? quiet_nan() : 0.0F; }

/// Most models have this filter, so the inner loops are compiled once more for it, with no tests.
template <int Taps>
TW_FN bool is_full_width_silu(const Conv1dParams& params) {
  return params.width == Taps && params.activation == Activation::silu;
}

/// A filter narrower than `Taps` takes the last places.
template <int Taps>
struct Filter {
  float taps[Taps];
  float bias;
};

/// One channel's filter, whose loads may be in flight.
template <int Taps>
class PendingFilter {
 public:
  TW_DEVICE PendingFilter(const Conv1dParams& params, int64_t channel)
      : params_(params),
        weights_(StridedFloats::of(params.weight, channel, params.width - Taps)),
        bias_(StridedFloats::of(params.bias, channel)) {}

  TW_DEVICE void prefetch() const {
    ptx::prefetch_l2(weights_.data + ((Taps - 1) * weights_.step));
    if (params_.bias.data != nullptr) ptx::prefetch_l2(bias_.data);
  }

  TW_DEVICE void request() {
    bias_.fetch(bias_bits_, params_.bias.data != nullptr ? 0 : 1);
    weights_.fetch(tap_bits_, Taps - params_.width);
  }

  [[nodiscard]] TW_DEVICE Filter<Taps> get() const {
    Filter<Taps> filter{.bias = bias_.widen(bias_bits_[0])};
    TW_UNROLL
    for (int i = 0; i < Taps; ++i) filter.taps[i] = weights_.widen(tap_bits_[i]);
    return filter;
  }

 private:
  const Conv1dParams& params_;
  StridedFloats weights_, bias_;
  uint32_t bias_bits_[1] = {}, tap_bits_[Taps] = {};
};

/// Unused taps are skipped, since 0 * NaN is not 0.
template <int Taps>
class Channel {
 public:
  TW_DEVICE Channel(const Conv1dParams& params, int64_t index, const Filter<Taps>& filter)
      : params_(params),
        index_(index),
        unused_(Taps - params.width),
        state_(StridedFloats::of(params.states, index, params.state_length - Taps)),
        filter_(filter) {}

  /// Takes the inputs before the sequence's first token from its state.
  TW_DEVICE void resume(const SeqSegment& segment, int64_t sequence_index) {
    if (params_.ring_positions.data == nullptr) {
      state_.moved(segment.read_offset).load(window_, segment.resumes ? Taps - params_.state_length : Taps);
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
      value = filter_.bias;
      TW_UNROLL
      for (int i = 0; i < Taps; ++i) {
        if (FullWidthSilu || i == Taps - 1 || i >= unused_) value = fmaf(filter_.taps[i], window_[i], value);
      }
    }
    if (!FullWidthSilu && params_.activation != Activation::silu) return;
    TW_UNROLL
    for (float& value : values) value = silu(value);
  }

  /// The same for a chunk in shared memory.
  template <DType Type, bool FullWidthSilu = false>
  TW_DEVICE void filter_chunk(uint32_t address) {
    Chunk& chunk = ptx::shared_at<Chunk>(address);
    auto values = decode<Type, kChunkBytes / size_of(Type)>(chunk);
    filter<FullWidthSilu>(values.items);
    chunk = encode<Type>(values);
  }

  /// The part's tokens must have been pushed. Unless the sequence ends with them, it must have `Taps` tokens or more.
  TW_DEVICE void write_state(const SeqSegment& segment, int64_t sequence_index) {
    if (params_.states.data == nullptr) return;
    if (params_.state_length > Taps || params_.ring_positions.data != nullptr) {
      advance_state(params_, sequence_at(params_, sequence_index), index_);
      return;
    }
    if (!segment.ends)
      StridedFloats::of(params_.x, index_, -Taps).moved(segment.end_offset).load(window_, Taps - params_.state_length);
    state_.moved(segment.write_offset).store(window_, Taps - params_.state_length);
  }

  /// Filters a part in place, and deals with its states. `at(position)` is this channel's element. `hurry(position)`
  /// may filter some tokens in a faster way, and move `position` past them.
  template <DType Type, class At, class FastPath>
  TW_DEVICE void take_part(const SeqSegment& segment, int64_t sequence_index, At at, FastPath fast_path) {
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
  StridedFloats state_;
  Filter<Taps> filter_;
  float window_[Taps] = {};
};

}  // namespace tilewright::conv1d
