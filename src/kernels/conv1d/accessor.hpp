// The accessor through which every causal conv1d kernel finds its operands, with the rules for slots and offsets.
#pragma once

#include "kernels/common/numeric.hpp"
#include "kernels/conv1d/params.hpp"

namespace tilewright::conv1d {

enum class Status : unsigned char {
  live,
  padding,  ///< The outputs are zero, and no state is touched.
  invalid,  ///< A slot or an offset is out of range. The outputs are NaN, and no state is touched.
};

/// The value of every output of a sequence that is not live.
TW_FN float dead_output(Status status) { return status == Status::invalid ? quiet_nan() : 0.0F; }

/// Whatever the caller's indices hold, tokens [start, start + length) exist, and so do a live sequence's slots.
struct Sequence {
  int64_t index = 0;
  int64_t start = 0, length = 0;
  int64_t read_slot = 0, write_slot = 0;
  int32_t ring_start = 0;  ///< This is the state's oldest entry, which is 0 unless states are circular.
  bool resumes = false;    ///< If true, the history comes from the read slot. Otherwise it is zeros.
  Status status = Status::live;
};

/// Padding takes precedence, because a pad slot may lie outside the pool.
TW_FN Status status_of_slot(const TW_THREAD Conv1dParams& params, IndexRef slots, int64_t slot) {
  if (slots.data != nullptr && (slot < 0 || slot == params.pad_slot)) return Status::padding;
  return slot >= params.slots ? Status::invalid : Status::live;
}

/// What the caller's indices say of one sequence, before they are checked.
struct Indices {
  int64_t start, end;
  int64_t read_slot, write_slot;
  bool resumes;
};

TW_FN Sequence checked_sequence(const TW_THREAD Conv1dParams& params, int64_t index, Indices indices) {
  const int64_t start = indices.start;
  const int64_t end = indices.end;
  Sequence sequence;
  sequence.index = index;
  sequence.start = lesser(greater<int64_t>(start, 0), params.tokens);
  sequence.length = lesser(greater(end, sequence.start), params.tokens) - sequence.start;
  sequence.read_slot = indices.read_slot;
  sequence.write_slot = indices.write_slot;
  sequence.resumes = params.states.data != nullptr && indices.resumes;
  if (params.ring_positions.data != nullptr && params.state_length > 0) {
    const auto position = static_cast<int32_t>(index_or(params.ring_positions, index, 0) % params.state_length);
    sequence.ring_start = position < 0 ? position + params.state_length : position;
  }
  const Status read = status_of_slot(params, params.read_slots, sequence.read_slot);
  const Status write = status_of_slot(params, params.write_slots, sequence.write_slot);
  if (params.states.data != nullptr && (read == Status::invalid || write == Status::invalid)) {
    sequence.status = Status::invalid;
  }
  if (read == Status::padding || write == Status::padding) sequence.status = Status::padding;
  if (start < 0 || end < start || end > params.tokens) sequence.status = Status::invalid;
  return sequence;
}

TW_FN Sequence sequence_at(const TW_THREAD Conv1dParams& params, int64_t index) {
  Indices indices{};
  indices.start = index_or(params.offsets, index, 0);
  indices.end = index_or(params.offsets, index + 1, params.tokens);
  indices.read_slot = index_or(params.read_slots, index, index);
  indices.write_slot = index_or(params.write_slots, index, indices.read_slot);
  indices.resumes = index_or(params.has_initial_state, index, params.resumes ? 1 : 0) != 0;
  return checked_sequence(params, index, indices);
}

/// The packed sequence that holds a token; -1 before the first one, and `sequences` after the last.
TW_FN int64_t sequence_of_token(const TW_THREAD Conv1dParams& params, int64_t token) {
  int64_t low = 0;
  int64_t high = params.sequences + 1;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (index_or(params.offsets, middle, 0) <= token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low - 1;
}

/// The address of an element, for a kernel that knows its size.
template <class Element>
TW_FN TW_GLOBAL Element* element_at(const TW_THREAD MatrixRef& matrix, int64_t batch, int64_t channel, int64_t column) {
  return static_cast<TW_GLOBAL Element*>(matrix.data) + offset_of(matrix, batch, channel, column);
}

/// This equals size_of() for a float type, but needs no branch.
TW_FN int float_bytes(DType dtype) { return dtype == DType::f32 ? 4 : 2; }

/// A cursor over one channel's tokens, taps or state entries, of any float type. It counts in bytes because the tuned
/// kernels are limited by instructions: they work an address out once and then only add to it.
struct ChannelCursor {
  TW_GLOBAL char* data;
  int64_t step;
  DType dtype;

  [[nodiscard]] TW_FN ChannelCursor moved(int64_t bytes) const { return {data + bytes, step, dtype}; }
  [[nodiscard]] TW_FN float load() const { return load_float(data, dtype, 0); }
  TW_FN void store(float value) const { store_float(data, dtype, 0, value); }
};

TW_FN ChannelCursor cursor_at(const TW_THREAD MatrixRef& matrix, int64_t batch, int64_t channel, int64_t column) {
  const int shift = matrix.dtype == DType::f32 ? 2 : 1;
  return {static_cast<TW_GLOBAL char*>(matrix.data) + (offset_of(matrix, batch, channel, column) << shift),
          matrix.col_stride << shift, matrix.dtype};
}

TW_FN ChannelCursor tap_at(const TW_THREAD Conv1dParams& params, int64_t channel, int tap) {
  return cursor_at(params.weight, 0, channel, tap);
}

TW_FN ChannelCursor bias_at(const TW_THREAD Conv1dParams& params, int64_t channel) {
  MatrixRef bias;
  bias.data = const_cast<TW_GLOBAL void*>(params.bias.data);
  bias.row_stride = params.bias.stride;
  bias.dtype = params.bias.dtype;
  return cursor_at(bias, 0, channel, 0);
}

TW_FN ChannelCursor state_at(const TW_THREAD Conv1dParams& params, int64_t slot, int64_t channel, int64_t entry) {
  return cursor_at(params.states, slot, channel, entry);
}

TW_FN float load_bias(const TW_THREAD Conv1dParams& params, int64_t channel) {
  return params.bias.data == nullptr ? 0.0F : bias_at(params, channel).load();
}

/// The input at `time`, counted from the sequence's first token. Times from -state_length to -1 are its history.
TW_FN float load_input(const TW_THREAD Conv1dParams& params, const TW_THREAD Sequence& sequence, int64_t channel,
                       int64_t time) {
  if (time >= 0) return cursor_at(params.x, sequence.index, channel, sequence.start + time).load();
  if (!sequence.resumes) return 0.0F;
  const int64_t entry = sequence.ring_start + time;
  return state_at(params, sequence.read_slot, channel, entry < 0 ? entry + params.state_length : entry).load();
}

TW_FN void store_output(const TW_THREAD Conv1dParams& params, const TW_THREAD Sequence& sequence, int64_t channel,
                        int64_t time, float value) {
  cursor_at(params.out, sequence.index, channel, sequence.start + time).store(value);
}

/// Writes one channel's new state. Whatever else reads that channel's history must already have done so.
TW_FN void advance_state(const TW_THREAD Conv1dParams& params, const TW_THREAD Sequence& sequence, int64_t channel) {
  if (params.states.data == nullptr || sequence.status != Status::live || sequence.length == 0) return;
  const int64_t first = sequence.length - params.state_length;
  const bool circular = params.ring_positions.data != nullptr;
  for (int64_t time = circular ? greater<int64_t>(first, 0) : first; time < sequence.length; ++time) {
    const int64_t entry = circular ? (sequence.ring_start + time) % params.state_length : time - first;
    state_at(params, sequence.write_slot, channel, entry).store(load_input(params, sequence, channel, time));
  }
}

}  // namespace tilewright::conv1d
