// Speculative decoding's states, which keep the draft tokens so that those that were rejected can be skipped.
// It is apart from the accessor so that the kernels that do not take the feature pay nothing for it.
#pragma once

#include "kernels/conv1d/accessor.hpp"

namespace tilewright::conv1d {

TW_FN bool rolls_back(const TW_THREAD Conv1dParams& params) { return params.accepted.data != nullptr; }

/// A state has room for this many tokens of one call, and so no more can have been accepted.
TW_FN int64_t most_tokens(const TW_THREAD Conv1dParams& params) { return params.state_length - params.width + 2; }

/// The state's first entry receives the input of this time: the oldest that the second token needs.
TW_FN int first_kept_time(const TW_THREAD Conv1dParams& params) { return 2 - params.width; }

/// As sequence_at, but the history ends at the last token that was accepted.
TW_FN Sequence rolled_back_sequence_at(const TW_THREAD Conv1dParams& params, int64_t index) {
  Sequence sequence = sequence_at(params, index);
  if (!rolls_back(params) || sequence.status != Status::live || sequence.length == 0) return sequence;
  const int64_t accepted = index_or(params.accepted, index, 1);
  if (accepted < 1 || accepted > most_tokens(params) || sequence.length > most_tokens(params)) {
    sequence.status = Status::invalid;
  } else {
    sequence.ring_start = static_cast<int32_t>(accepted) + params.width - 2;
  }
  return sequence;
}

/// Entries move towards the start of the state, so each is read before it is overwritten.
TW_FN void keep_drafts(const TW_THREAD Conv1dParams& params, const TW_THREAD Sequence& sequence, int64_t channel) {
  if (sequence.status != Status::live || sequence.length == 0) return;
  for (int64_t time = first_kept_time(params), entry = 0; time < sequence.length; ++time, ++entry) {
    state_at(params, sequence.write_slot, channel, entry).store(load_input(params, sequence, channel, time));
  }
}

}  // namespace tilewright::conv1d
