// The first pass of the `sliding` route. It filters all tokens as if they were one sequence with no history, so it
// reads no index and streams at the speed of memory. SequenceEdges then rewrites the outputs for which that is wrong.
#pragma once

#include "kernels/common/fast_divmod.hpp"
#include "kernels/conv1d/channels.hpp"

namespace tilewright::conv1d {

/// Neighbouring threads take neighbouring channels, and each slides along a run of tokens.
template <class Channels>
struct StreamChannelLast {
  Conv1dParams conv;
  FastDivmod units, runs;  ///< There are this many threads across the channels, and along the tokens.
  int32_t batch, run_tokens;

  /// One step's loads are in flight while the step before is filtered.
  TW_STATIC int kStep = 4;
  using Raws = Array<typename Channels::Raw, kStep>;

  [[nodiscard]] TW_FN int64_t count() const { return int64_t{batch} * runs.value * units.value; }

  /// Loads places [first, last) of a step.
  static TW_FN Raws load_step(ChannelCursor at, int first, int last) {
    Raws raws{};
    TW_UNROLL
    for (int i = 0; i < kStep; ++i) {
      if (i >= first && i < last) raws[i] = Channels::load(at.moved(i * at.step));
    }
    return raws;
  }

  TW_FN void operator()(int64_t index) const {
    int rest = static_cast<int>(index);
    const int channel = units.divmod(rest) * Channels::kCount;
    const int token = runs.divmod(rest) * run_tokens;
    int left = lesser(run_tokens, static_cast<int>(conv.tokens) - token);
    ChannelCursor source = cursor_at(conv.x, rest, channel, token);
    ChannelCursor target = cursor_at(conv.out, rest, channel, token);

    const Raws halo = load_step(source.moved(-kStep * source.step), kStep - kSlidingHalo, token > 0 ? kStep : 0);
    Raws next = load_step(source, 0, left);
    Window<Channels> window(conv, channel);
    TW_UNROLL
    for (int i = kStep - kSlidingHalo; i < kStep; ++i) window.push(Channels::widen(halo[i], source.dtype));
    TW_NO_UNROLL
    for (; left > 0; left -= kStep) {
      const Raws current = next;
      source = source.moved(kStep * source.step);
      next = load_step(source, 0, left - kStep);
      TW_UNROLL
      for (int i = 0; i < kStep; ++i, target = target.moved(target.step)) {
        window.push(Channels::widen(current[i], source.dtype));
        const typename Channels::Values outputs = window.output(conv);
        if (i < left) Channels::store(target, outputs);
      }
    }
  }
};

/// Tokens are dense, and x and the output have this type. A row is cut into the aligned chunks of its output, so it may
/// start anywhere. Neighbouring threads take neighbouring chunks.
template <DType Type>
struct StreamChannelFirst {
  Conv1dParams conv;
  FastDivmod threads, channels;  ///< A row has this many threads.
  int32_t batch;

  TW_STATIC int kBytes = size_of(Type);
  TW_STATIC int kCount = kChunkBytes / kBytes;
  TW_STATIC int kInFlight = 4;
  using Halo = Vec<Type, kSlidingTaps>;  ///< These are the tokens before a chunk. The first only aligns the load.

  [[nodiscard]] TW_FN int64_t count() const { return int64_t{batch} * channels.value * threads.value; }

  [[nodiscard]] TW_FN Chunk filtered(Filter<kSlidingTaps> filter, Halo halo, Chunk chunk) const {
    const Array<float, kSlidingTaps> before = decode<Type, kSlidingTaps>(halo);
    const Array<float, kCount> own = decode<Type, kCount>(chunk);
    float inputs[kSlidingHalo + kCount];
    TW_UNROLL
    for (int i = 0; i < kSlidingHalo; ++i) inputs[i] = before[i + 1];
    Array<float, kCount> sums;
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      inputs[kSlidingHalo + i] = own[i];
      sums[i] = filter.apply(inputs + i, kSlidingTaps - conv.width);
    }
    return encode<Type>(activated(conv.activation, sums));
  }

  /// Whether the chunk that starts at `token`, and its halo if it has one, lie inside the row.
  [[nodiscard]] TW_FN bool is_inside(int token) const {
    return (token == 0 || token >= kSlidingTaps) && token + kCount <= static_cast<int>(conv.tokens);
  }

  TW_FN void operator()(int64_t index) const {
    int rest = static_cast<int>(index);
    const int place = threads.divmod(rest);
    const int channel = channels.divmod(rest);
    const TW_GLOBAL Bits<kBytes>* const x = element_at<Bits<kBytes>>(conv.x, rest, channel, 0);
    TW_GLOBAL Bits<kBytes>* const out = element_at<Bits<kBytes>>(conv.out, rest, channel, 0);
    const int first = (place * kCount) - static_cast<int>(address_of(out) % kChunkBytes / kBytes);
    const int stride = static_cast<int>(threads.value) * kCount;
    const auto tokens = static_cast<int>(conv.tokens);
    const bool aligned = is_aligned(x + first, kChunkBytes);

    TW_NO_UNROLL
    for (int start = first; aligned && start < tokens; start += kInFlight * stride) {
      Array<Chunk, kInFlight> chunks{};
      Array<Halo, kInFlight> halos{};
      TW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int token = start + (i * stride);
        if (is_inside(token)) chunks[i] = load_words<4>(x + token);
        if (is_inside(token) && token > 0) halos[i] = load_words<kBytes>(x + token - kSlidingTaps);
      }
      const Filter<kSlidingTaps> filter = load_filter(conv, channel);  // It comes second, so that x is not held up.
      TW_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int token = start + (i * stride);
        if (is_inside(token)) store_words(out + token, filtered(filter, halos[i], chunks[i]));
      }
    }

    // What is left is the ends of a ragged row, or a whole row whose x is aligned differently from its output.
    if (aligned && is_inside(first) && is_aligned(out + tokens, kChunkBytes)) return;
    const Filter<kSlidingTaps> filter = load_filter(conv, channel);
    TW_NO_UNROLL
    for (int token = first; token < tokens; token += stride) {
      if (aligned && is_inside(token)) continue;
      const Halo halo = gather_words<kBytes, kBytes>(x + token - kSlidingTaps, 1, kSlidingTaps - token, kSlidingTaps);
      const Chunk outputs = filtered(filter, halo, gather_words<kBytes, 4>(x + token, 1, -token, tokens - token));
      if (is_inside(token)) {
        store_words(out + token, outputs);
        continue;
      }
      TW_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (token + i >= 0 && token + i < tokens) out[token + i] = element_of<kBytes>(outputs, i);
      }
    }
  }
};

}  // namespace tilewright::conv1d
