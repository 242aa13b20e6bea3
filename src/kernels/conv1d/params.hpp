// A causal conv1d call as kernels receive it: packed sequences (prefill) or a batch of equal ones (decode).
#pragma once

#include "kernels/common/operands.hpp"

namespace tilewright {

TW_CONSTANT int kMaxConv1dWidth = 8;

/// One integer for each sequence: i32, i64, or a one-byte flag. Absent when `data` is null.
struct IndexRef {
  const TW_GLOBAL void* data = nullptr;
  int64_t stride = 0;
  DType dtype = DType::i32;
};

TW_FN int64_t index_or(IndexRef indices, int64_t at, int64_t absent) {
  if (indices.data == nullptr) return absent;
  if (indices.dtype == DType::i32) return static_cast<const TW_GLOBAL int32_t*>(indices.data)[at * indices.stride];
  if (indices.dtype == DType::i64) return static_cast<const TW_GLOBAL int64_t*>(indices.data)[at * indices.stride];
  return static_cast<const TW_GLOBAL uint8_t*>(indices.data)[at * indices.stride];
}

/// Every matrix has channels for rows. Each of them and the bias has a float type of its own.
struct Conv1dParams {
  MatrixRef x, out;  ///< (sequence, channel, token); the batch stride is 0 when `offsets` is present
  MatrixRef weight;  ///< (-, channel, tap)
  MatrixRef states;  ///< (slot, channel, entry); absent when its data is null
  VectorRef bias;
  IndexRef offsets;            ///< sequences + 1 token positions; absent: every sequence has `tokens` tokens
  IndexRef read_slots;         ///< absent: sequence b uses slot b
  IndexRef write_slots;        ///< absent: the read slot
  IndexRef has_initial_state;  ///< absent: `resumes`
  IndexRef ring_positions;     ///< present: the states are circular, and this counts each sequence's earlier tokens
  int64_t sequences = 0, channels = 0, tokens = 0;
  int64_t slots = 0, pad_slot = -1;
  int32_t width = 0, state_length = 0;
  bool resumes = false;
  Activation activation = Activation::none;
};

/// The last `length` tokens of each packed sequence, right-aligned over zeros.
struct Conv1dStatesParams {
  MatrixRef x;    ///< (-, channel, token)
  MatrixRef out;  ///< (sequence, channel, entry)
  IndexRef offsets;
  int64_t sequences = 0, channels = 0, tokens = 0, length = 0;
};

}  // namespace tilewright
