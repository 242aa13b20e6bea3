// The part of the `sliding` route that depends on sequences: the outputs that see a history, and the new states. It is
// the whole of a decoding step, and then also writes the outputs of tokens that no live sequence has.
#pragma once

#include "kernels/conv1d/token_roles.hpp"

namespace tilewright::conv1d {

/// This many threads share a token that is in no live sequence.
TW_CONSTANT int kThreadsPerDeadToken = 32;

/// `index` counts kThreadsPerDeadToken for each of the call's tokens, with neighbours along the output's dense axis.
TW_FN void fill_if_dead(const TW_THREAD Conv1dParams& conv, uint32_t index, uint32_t all_tokens) {
  const bool channel_last = conv.out.row_stride == 1;
  const uint32_t place = channel_last ? index / kThreadsPerDeadToken : index % all_tokens;
  const uint32_t batch = place / static_cast<uint32_t>(conv.tokens);
  const uint32_t token = place % static_cast<uint32_t>(conv.tokens);
  const Role role = role_of(conv, batch, token);
  if (!is_dead(role)) return;
  TW_NO_UNROLL
  for (int64_t channel = channel_last ? index % kThreadsPerDeadToken : index / all_tokens; channel < conv.channels;
       channel += kThreadsPerDeadToken) {
    cursor_at(conv.out, batch, channel, token).store(dead_output(role));
  }
}

/// A thread takes some channels of one sequence, so it alone reads their old state and writes their new one.
template <class Channels>
struct SequenceEdges {
  Conv1dParams conv;
  FastDivmod units;      ///< This many threads take neighbouring channels, before the next take the next sequence.
  FastDivmod sequences;  ///< Its value is at least 1.
  int32_t edge_threads;  ///< The threads after these look for dead tokens.
  int32_t all_tokens;    ///< It is 0 unless this job must look for any.

  /// So many entries of a state are loaded before any is stored.
  TW_STATIC int kEntries = 4;
  TW_STATIC int kMostRegisters = Channels::kCount > 1 ? 128 : 64;
  using Raw = typename Channels::Raw;

  /// Where the inputs of one sequence lie. Times from -state_length to -1 are its history.
  struct Inputs {
    ChannelCursor x, state;
    int32_t ring_start, state_length;
    bool resumes;

    [[nodiscard]] TW_FN Raw load(int time, bool wanted) const {
      const int entry = ring_start + time + (ring_start + time < 0 ? state_length : 0);
      const ChannelCursor at = time >= 0 ? x.moved(time * x.step) : state.moved(entry * state.step);
      Raw raw{};
      if (wanted && (time >= 0 || resumes)) raw = Channels::load(at);
      return raw;
    }

    [[nodiscard]] TW_FN typename Channels::Values widen(int time, Raw raw) const {
      return Channels::widen(raw, time >= 0 ? x.dtype : state.dtype);
    }
  };

  [[nodiscard]] TW_FN int64_t count() const { return edge_threads + (int64_t{all_tokens} * kThreadsPerDeadToken); }

  /// Entries move towards the start of a state, so each is read before it is overwritten.
  TW_FN void advance(Inputs inputs, ChannelCursor target, int length) const {
    const bool circular = conv.ring_positions.data != nullptr;
    int first = circular ? greater(length - conv.state_length, 0) : length - conv.state_length;
    if (rolls_back(conv)) first = first_kept_time(conv);
    int entry = circular ? (inputs.ring_start + first) % conv.state_length : 0;
    TW_NO_UNROLL
    for (int time = first; time < length; time += kEntries) {
      Array<Raw, kEntries> raws;
      TW_UNROLL
      for (int i = 0; i < kEntries; ++i) raws[i] = inputs.load(time + i, time + i < length);
      TW_UNROLL
      for (int i = 0; i < kEntries; ++i) {
        if (time + i < length) Channels::store(target.moved(entry * target.step), inputs.widen(time + i, raws[i]));
        entry = entry + 1 == conv.state_length ? 0 : entry + 1;
      }
    }
  }

  TW_FN void operator()(int64_t index) const {
    if (index >= edge_threads) return fill_if_dead(conv, static_cast<uint32_t>(index - edge_threads), all_tokens);
    finish_sequence(static_cast<int>(index));
  }

  TW_FN void finish_sequence(int index) const {
    int rest = index;
    const int unit = units.divmod(rest);
    const int owner = sequences.divmod(rest);
    const int channel = ((rest * static_cast<int>(units.value)) + unit) * Channels::kCount;
    if (channel >= conv.channels) return;
    const Sequence sequence = rolled_back_sequence_at(conv, owner);
    const auto length = static_cast<int>(sequence.length);
    if (sequence.status != Status::live || length == 0) return;

    const Inputs inputs{cursor_at(conv.x, owner, channel, sequence.start),
                        state_at(conv, sequence.read_slot, channel, 0), sequence.ring_start, conv.state_length,
                        sequence.resumes};
    Array<Raw, 2 * kSlidingHalo> raws;
    TW_UNROLL
    for (int time = -kSlidingHalo; time < kSlidingHalo; ++time) {
      raws[kSlidingHalo + time] = inputs.load(time, time > -conv.width && time < length);
    }
    Window<Channels> window(conv, channel);
    if (conv.states.data != nullptr) advance(inputs, state_at(conv, sequence.write_slot, channel, 0), length);
    const ChannelCursor target = cursor_at(conv.out, owner, channel, sequence.start);
    TW_UNROLL
    for (int time = -kSlidingHalo; time < kSlidingHalo; ++time) {
      window.push(inputs.widen(time, raws[kSlidingHalo + time]));
      if (time >= 0 && time < length) Channels::store(target.moved(time * target.step), window.output(conv));
    }
  }
};

}  // namespace tilewright::conv1d
