// Causal conv1d's view of memory, in logical coordinates, and the rules for slots and offsets that all routes share.
#pragma once

#include "kernels/common/numeric.hpp"
#include "kernels/conv1d/params.hpp"

namespace tilewright::conv1d {

enum class Status : unsigned char {
  live,
  padding,  ///< outputs are zero, and no state is touched
  invalid,  ///< a slot or an offset is out of range: outputs are NaN, and no state is touched
};

/// Whatever the caller's indices hold, tokens [start, start + length) exist, and so do a live sequence's slots.
struct Sequence {
  int64_t index = 0;
  int64_t start = 0, length = 0;
  int64_t read_slot = 0, write_slot = 0;
  int32_t ring_start = 0;  ///< the state's oldest entry; 0 unless states are circular
  bool resumes = false;    ///< history comes from the read slot, and is otherwise zeros
  Status status = Status::live;
};

TW_FN bool is_padding(const TW_THREAD Conv1dParams& params, IndexRef slots, int64_t slot) {
  return slots.data != nullptr && (slot < 0 || slot == params.pad_slot);
}

/// What the caller's indices say of one sequence, unchecked.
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
  const bool has_states = params.states.data != nullptr;
  sequence.resumes = has_states && indices.resumes;
  if (params.ring_positions.data != nullptr && params.state_length > 0) {
    const auto position = static_cast<int32_t>(index_or(params.ring_positions, index, 0) % params.state_length);
    sequence.ring_start = position < 0 ? position + params.state_length : position;
  }
  const bool padding = is_padding(params, params.read_slots, sequence.read_slot) ||
                       is_padding(params, params.write_slots, sequence.write_slot);
  const bool outside_pool = has_states && greater(sequence.read_slot, sequence.write_slot) >= params.slots;
  if (start < 0 || end < start || end > params.tokens || (outside_pool && !padding)) {
    sequence.status = Status::invalid;
  } else if (padding) {
    sequence.status = Status::padding;
  }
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

TW_FN float load_tap(const TW_THREAD Conv1dParams& params, int64_t channel, int tap) {
  return load_float(params.weight.data, params.weight.dtype, offset_of(params.weight, 0, channel, tap));
}

TW_FN float load_bias(const TW_THREAD Conv1dParams& params, int64_t channel) {
  if (params.bias.data == nullptr) return 0.0F;
  return load_float(params.bias.data, params.bias.dtype, channel * params.bias.stride);
}

/// The input at `time`, counted from the sequence's first token. Times from -state_length to -1 are its history.
TW_FN float load_input(const TW_THREAD Conv1dParams& params, const TW_THREAD Sequence& sequence, int64_t channel,
                       int64_t time) {
  if (time >= 0) {
    return load_float(params.x.data, params.x.dtype,
                      offset_of(params.x, sequence.index, channel, sequence.start + time));
  }
  if (!sequence.resumes) return 0.0F;
  const int64_t entry = sequence.ring_start + time;
  return load_float(
      params.states.data, params.states.dtype,
      offset_of(params.states, sequence.read_slot, channel, entry < 0 ? entry + params.state_length : entry));
}

TW_FN void store_output(const TW_THREAD Conv1dParams& params, const TW_THREAD Sequence& sequence, int64_t channel,
                        int64_t time, float value) {
  store_float(params.out.data, params.out.dtype, offset_of(params.out, sequence.index, channel, sequence.start + time),
              value);
}

TW_FN void store_state(const TW_THREAD Conv1dParams& params, const TW_THREAD Sequence& sequence, int64_t channel,
                       int64_t entry, float value) {
  store_float(params.states.data, params.states.dtype, offset_of(params.states, sequence.write_slot, channel, entry),
              value);
}

/// Writes one channel's new state. Whatever else reads that channel's history must already have done so.
TW_FN void advance_state(const TW_THREAD Conv1dParams& params, const TW_THREAD Sequence& sequence, int64_t channel) {
  if (params.states.data == nullptr || sequence.status != Status::live || sequence.length == 0) return;
  const int64_t first = sequence.length - params.state_length;
  const bool circular = params.ring_positions.data != nullptr;
  for (int64_t time = circular ? greater<int64_t>(first, 0) : first; time < sequence.length; ++time) {
    const int64_t entry = circular ? (sequence.ring_start + time) % params.state_length : time - first;
    store_state(params, sequence, channel, entry, load_input(params, sequence, channel, time));
  }
}

}  // namespace tilewright::conv1d
