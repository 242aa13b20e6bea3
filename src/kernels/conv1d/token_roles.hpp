// The `sliding` route first notes what each token is, so that the threads that stream the channels need no search.
#pragma once

#include "kernels/common/fast_divmod.hpp"
#include "kernels/conv1d/channels.hpp"
#include "kernels/conv1d/rollback.hpp"

namespace tilewright::conv1d {

enum class Role : unsigned char {
  head,  ///< Its filter reaches into the history. It is 0, so that a token beyond the row is not written either.
  plain,
  padding,
  invalid,
};

/// Both dead roles have this bit, so that a word of four roles, or their union, is tested at once.
TW_FN bool has_dead(uint32_t roles) { return (roles & 0x02020202U) != 0; }
TW_FN bool is_dead(Role role) { return has_dead(static_cast<uint32_t>(role)); }
TW_FN float dead_output(Role role) { return dead_output(role == Role::invalid ? Status::invalid : Status::padding); }

TW_FN Role role_of(const TW_THREAD Conv1dParams& conv, int64_t batch, int64_t token) {
  const int64_t owner = conv.offsets.data != nullptr ? sequence_of_token(conv, token) : batch;
  if (owner < 0 || owner >= conv.sequences) return Role::padding;
  const Sequence sequence = rolled_back_sequence_at(conv, owner);
  if (sequence.status != Status::live) return sequence.status == Status::invalid ? Role::invalid : Role::padding;
  return token - sequence.start < kSlidingHalo ? Role::head : Role::plain;
}

/// There is a byte for each token of each batch entry. Rows are padded to be aligned.
struct TokenRoles {
  TW_GLOBAL uint8_t* data;
  FastDivmod pitch;

  TW_STATIC int kAlignment = 8;

  [[nodiscard]] TW_FN TW_GLOBAL uint8_t* row(int batch) const { return data + (batch * pitch.value); }
};

struct FindRoles {
  Conv1dParams conv;
  TokenRoles roles;
  int32_t batch;

  [[nodiscard]] TW_FN int64_t count() const { return int64_t{batch} * roles.pitch.value; }

  TW_FN void operator()(int64_t index) const {
    int entry = static_cast<int>(index);
    const int token = roles.pitch.divmod(entry);
    roles.data[index] = static_cast<uint8_t>(token < conv.tokens ? role_of(conv, entry, token) : Role::head);
  }
};

}  // namespace tilewright::conv1d
