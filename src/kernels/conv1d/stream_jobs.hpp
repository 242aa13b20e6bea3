// The pass of the `sliding` route that streams at the speed of memory. It filters all tokens as if they were one
// sequence with no history. SequenceEdges has the outputs for which that is wrong.
#pragma once

#include "kernels/conv1d/edge_job.hpp"

namespace tilewright::conv1d {

/// Neighbouring threads take neighbouring channels, and each slides along a run of tokens. SequenceEdges runs
/// afterwards.
template <class Channels>
struct StreamChannelLast {
  Conv1dParams conv;
  TokenRoles roles;
  FastDivmod units, runs;  ///< There are this many threads across the channels, and along the tokens.
  int32_t batch, run_tokens;

  /// With more, too few threads would be resident to keep memory busy.
  TW_STATIC int kMostRegisters = Channels::kCount > 1 ? 128 : 64;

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
    fill_dead(rest, channel, token);
  }

  /// Dead tokens are rare, so they are rewritten afterwards, and cost the loop above nothing.
  TW_FN void fill_dead(int entry, int channel, int first) const {
    const TW_GLOBAL uint8_t* const row = roles.row(entry);
    const int end = lesser(first + run_tokens, static_cast<int>(conv.tokens));
    uint32_t all = 0;
    for (int token = first; token < end; token += TokenRoles::kAlignment) {
      const Words<2> eight = load_words<2>(row + token);
      all |= eight.word[0] | eight.word[1];
    }
    if (!has_dead(all)) return;
    TW_NO_UNROLL
    for (int token = first; token < end; ++token) {
      const auto role = static_cast<Role>(row[token]);
      typename Channels::Values outputs;
      TW_UNROLL
      for (int c = 0; c < Channels::kCount; ++c) outputs[c] = dead_output(role);
      if (is_dead(role)) Channels::store(cursor_at(conv.out, entry, channel, token), outputs);
    }
  }
};

/// Tokens are dense, and x and the output have this type. A row is cut into the aligned chunks of its output, so it may
/// start anywhere. Neighbouring threads take neighbouring chunks.
///
/// In a pass of their own, the edges would each be a random access to memory. So every few rows are followed by the
/// threads for their edges, which find those lines in the cache. Neither kind writes what the other does.
template <DType Type>
struct StreamChannelFirst {
  SequenceEdges<OneChannel> edges;
  TokenRoles roles;
  FastDivmod threads, channels;  ///< A row has this many threads.
  FastDivmod group_threads;      ///< A group of rows has this many of both kinds, each padded to whole waves.
  int32_t first_edge_thread, group_edges;
  int32_t rows;

  TW_STATIC int kGroupRows = 16;
  TW_STATIC int kMostRegisters = 80;
  TW_STATIC int kBytes = size_of(Type);
  TW_STATIC int kCount = kChunkBytes / kBytes;
  TW_STATIC int kInFlight = 4;
  using Halo = Vec<Type, kSlidingTaps>;  ///< These are the tokens before a chunk. The first only aligns the load.

  using Roles = Words<kCount / 4>;

  [[nodiscard]] TW_FN int64_t count() const { return ceil_div(int64_t{rows}, kGroupRows) * group_threads.value; }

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
      sums[i] = filter.apply(inputs + i, kSlidingTaps - edges.conv.width);
    }
    return encode<Type>(activated(edges.conv.activation, sums));
  }

  /// Whether the chunk that starts at `token`, and its halo if it has one, lie inside the row.
  [[nodiscard]] TW_FN bool is_inside(int token) const {
    return (token == 0 || token >= kSlidingTaps) && token + kCount <= static_cast<int>(edges.conv.tokens);
  }

  static TW_FN void store(TW_GLOBAL Bits<kBytes>* target, Roles own, Chunk outputs) {
    constexpr uint32_t kAllPlain = 0x01010101U * static_cast<uint32_t>(Role::plain);
    if (own.word[0] == kAllPlain && own.word[(kCount / 4) - 1] == kAllPlain) return store_words(target, outputs);
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (static_cast<Role>(element_of<1>(own, i)) != Role::head) target[i] = element_of<kBytes>(outputs, i);
    }
    if (!has_dead(own.word[0] | own.word[(kCount / 4) - 1])) return;
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const auto role = static_cast<Role>(element_of<1>(own, i));
      if (is_dead(role)) store_float(target, Type, i, dead_output(role));
    }
  }

  TW_FN void operator()(int64_t index) const {
    int group = static_cast<int>(index);
    int within = group_threads.divmod(group);
    if (within >= first_edge_thread) {
      within -= first_edge_thread;
      const int edge = (group * group_edges) + within;
      if (within < group_edges && edge < edges.edge_threads) edges.finish_sequence(edge);
      return;
    }
    const int place = threads.divmod(within);
    if (within < kGroupRows && (group * kGroupRows) + within < rows) filter_row((group * kGroupRows) + within, place);
  }

  TW_FN void filter_row(int row, int place) const {
    const TW_THREAD Conv1dParams& conv = edges.conv;
    int rest = row;
    const int channel = channels.divmod(rest);
    const TW_GLOBAL uint8_t* const row_roles = roles.row(rest);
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
        if (!is_inside(token)) continue;
        const Roles own = load_elements<1, kCount / 4>(row_roles + token, 1, kCount);
        store(out + token, own, filtered(filter, halos[i], chunks[i]));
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
      store(out + token, gather_words<1, kCount / 4>(row_roles + token, 1, -token, tokens - token), outputs);
    }
  }
};

}  // namespace tilewright::conv1d
