// Causal conv1d, one element at a time.
#pragma once

#include "kernels/conv1d/filter.hpp"
#include "kernels/conv1d/rollback.hpp"
#include "kernels/epilogue/params.hpp"

namespace tilewright {

struct Conv1dOutputs {
  Conv1dParams params;

  [[nodiscard]] TW_FN bool packed() const { return params.offsets.data != nullptr; }
  [[nodiscard]] TW_FN int64_t count() const {
    return (packed() ? 1 : params.sequences) * params.channels * params.tokens;
  }

  TW_FN void operator()(int64_t index) const {
    const bool channel_last = params.x.row_stride == 1;
    const int64_t channel = (channel_last ? index : index / params.tokens) % params.channels;
    const int64_t token = (channel_last ? index / params.channels : index) % params.tokens;
    const int64_t owner = packed() ? conv1d::sequence_of_token(params, token) : index / params.channels / params.tokens;
    if (owner < 0 || owner >= params.sequences) {
      conv1d::store_output(params, conv1d::Sequence{}, channel, token, 0.0F);
      return;
    }
    const conv1d::Sequence sequence = conv1d::rolled_back_sequence_at(params, owner);
    const int64_t time = token - sequence.start;
    float value = conv1d::dead_output(sequence.status);
    if (sequence.status == conv1d::Status::live) {
      const int unused = kMaxConv1dWidth - params.width;
      conv1d::Filter<kMaxConv1dWidth> filter{};
      float window[kMaxConv1dWidth] = {};
      filter.bias = conv1d::load_bias(params, channel);
      TW_UNROLL
      for (int i = 0; i < kMaxConv1dWidth; ++i) {
        if (i < unused) continue;
        filter.taps[i] = conv1d::tap_at(params, channel, i - unused).load();
        window[i] = conv1d::load_input(params, sequence, channel, time + i + 1 - kMaxConv1dWidth);
      }
      value = filter.apply(window, unused);
      if (params.activation == Activation::silu) value = silu(value);
    }
    conv1d::store_output(params, sequence, channel, time, value);
  }
};

/// Runs after Conv1dOutputs, which reads the old states.
struct Conv1dNewStates {
  Conv1dParams params;

  [[nodiscard]] TW_FN int64_t count() const {
    return params.states.data != nullptr ? params.sequences * params.channels : 0;
  }

  TW_FN void operator()(int64_t index) const {
    const conv1d::Sequence sequence = conv1d::rolled_back_sequence_at(params, index / params.channels);
    if (conv1d::rolls_back(params)) return conv1d::keep_drafts(params, sequence, index % params.channels);
    conv1d::advance_state(params, sequence, index % params.channels);
  }
};

struct Conv1dLastTokens {
  Conv1dStatesParams params;

  [[nodiscard]] TW_FN int64_t count() const { return params.sequences * params.length * params.channels; }

  TW_FN void operator()(int64_t index) const {
    const int64_t channel = index % params.channels;
    const int64_t entry = index / params.channels % params.length;
    const int64_t sequence = index / params.channels / params.length;
    const int64_t start = index_or(params.offsets, sequence, 0);
    const int64_t end = index_or(params.offsets, sequence + 1, 0);
    float value = quiet_nan();
    if (start >= 0 && start <= end && end <= params.tokens) {
      const int64_t token = end - params.length + entry;
      value = token < start ? 0.0F : conv1d::cursor_at(params.x, 0, channel, token).load();
    }
    conv1d::cursor_at(params.out, sequence, channel, entry).store(value);
  }
};

}  // namespace tilewright
