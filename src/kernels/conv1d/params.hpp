// A causal conv1d call as kernels receive it: packed sequences (prefill) or a batch of equal ones (decode).
#pragma once

#include "kernels/common/operands.hpp"

namespace tilewright {

TW_CONSTANT int kMaxConv1dWidth = 8;

/// Every matrix has channels for rows. Each of them and the bias has a float type of its own.
struct Conv1dParams {
  MatrixRef x, out;  ///< These are (sequence, channel, token). The batch stride is 0 if there are offsets.
  MatrixRef weight;  ///< This is (-, channel, tap).
  MatrixRef states;  ///< This is (slot, channel, entry), and is absent when its data is null.
  VectorRef bias;
  IndexRef offsets;            ///< There are sequences + 1. Without them, each sequence has `tokens` tokens.
  IndexRef read_slots;         ///< Without these, sequence b uses slot b.
  IndexRef write_slots;        ///< Without these, the read slots are written.
  IndexRef has_initial_state;  ///< Without these, `resumes` holds for every sequence.
  IndexRef ring_positions;     ///< These count each sequence's earlier tokens, and make the states circular.
  IndexRef accepted;           ///< These count the tokens that each sequence keeps of its last call. See rollback.hpp.
  int64_t sequences = 0, channels = 0, tokens = 0;
  int64_t slots = 0, pad_slot = -1;
  int32_t width = 0, state_length = 0;
  bool resumes = false;
  Activation activation = Activation::none;
};

/// The last `length` tokens of each packed sequence, right-aligned over zeros.
struct Conv1dStatesParams {
  MatrixRef x;    ///< This is (-, channel, token).
  MatrixRef out;  ///< This is (sequence, channel, entry).
  IndexRef offsets;
  int64_t sequences = 0, channels = 0, tokens = 0, length = 0;
};

}  // namespace tilewright
