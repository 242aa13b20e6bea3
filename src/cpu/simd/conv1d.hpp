// Causal conv1d, with one schedule for each memory layout.
#pragma once

#include <algorithm>

#include "cpu/simd/conv1d_runs.hpp"
#include "cpu/simd/elementwise.hpp"
#include "cpu/simd/multiply.hpp"
#include "kernels/conv1d/accessor.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// The part of a tile that lies in one sequence, or between sequences, where outputs are zero.
struct Segment {
  conv1d::Sequence sequence;
  int64_t begin, end;  ///< These count from the sequence's first token.
};

inline Segment segment_at(const Conv1dParams& params, int64_t token, int64_t last) {
  if (params.offsets.data == nullptr) {
    const int64_t time = token % params.tokens;
    return {conv1d::sequence_at(params, token / params.tokens), time, lesser(params.tokens, time + last - token)};
  }
  const int64_t owner = conv1d::sequence_of_token(params, token);
  if (owner < 0 || owner >= params.sequences) {
    return {
        {.status = conv1d::Status::padding}, token, owner < 0 ? lesser(last, index_or(params.offsets, 0, 0)) : last};
  }
  const conv1d::Sequence sequence = conv1d::sequence_at(params, owner);
  return {sequence, token - sequence.start, lesser(sequence.length, last - sequence.start)};
}

TW_SIMD_INLINE uintptr_t input_address(const Conv1dParams& params, int64_t sequence, int64_t channel, int64_t token) {
  const MatrixRef& x = params.x;
  return reinterpret_cast<uintptr_t>(x.data) + (offset_of(x, sequence, channel, token) * size_of(x.dtype));
}

/// One token's channels, from x or from the state.
inline void load_token(const Conv1dParams& params, const conv1d::Sequence& sequence, int64_t channel, int count,
                       int64_t time, float* to) {
  if (time < 0 && !sequence.resumes) return fill(to, count, 0.0F);
  const int64_t entry = sequence.ring_start + time;
  const MatrixRef& from = time < 0 ? params.states : params.x;
  const int64_t offset =
      time < 0 ? offset_of(from, sequence.read_slot, channel, entry < 0 ? entry + params.state_length : entry)
               : offset_of(from, sequence.index, channel, sequence.start + time);
  widen(from.data, from.dtype, offset, from.row_stride, count, to);
}

/// At most this many tokens are loaded together.
inline constexpr int kTokensTogether = 4;

/// Tokens [time, time + tokens) into as many rows, and perhaps others into the rest of `kTokensTogether`. If a
/// channel's tokens are neighbours in x, its cache line is read only once.
inline void load_tokens(const Conv1dParams& params, const conv1d::Sequence& sequence, int64_t channel, int count,
                        int64_t time, int tokens, float* to) {
  const MatrixRef& x = params.x;
  if (time < 0 || tokens == 1 || x.col_stride != 1 || params.tokens < kLanes || count % kLanes != 0) {
    for (int i = 0; i < tokens; ++i) load_token(params, sequence, channel, count, time + i, to + (i * kTapPitch));
    return;
  }
  const int64_t first = lesser(sequence.start + time, params.tokens - kLanes);
  alignas(64) float lines[(kLanes + 1) * kLanes];
  store(splat(0.0F), lines + (kLanes * kLanes));
  visit_float_type(x.dtype, [&]<DType Type>(TypeTag<Type>) TW_TARGET_LAMBDA {
    const int64_t pitch = x.row_stride * size_of(Type);
    for (int i = 0; i < count; i += kLanes) {
      const uint8_t* const from = address(x.data, Type, offset_of(x, sequence.index, channel + i, first));
      TW_UNROLL_ALL
      for (int line = 0; line < kLanes; ++line) store(load_as<Type>(from + (line * pitch)), lines + (line * kLanes));
      pack_lines({lines + (sequence.start + time - first), kLanes}, kTokensTogether, to + i, kTapPitch);
    }
  });
}

/// A row for each tap.
inline void load_taps(const Conv1dParams& params, int64_t channel, int count, float* to, Scratch& scratch) {
  const MatrixRef& w = params.weight;
  const int width = params.width;
  const int whole = w.col_stride == 1 && w.row_stride == width ? count / kLanes * kLanes : 0;
  if (whole > 0) widen(w.data, w.dtype, offset_of(w, 0, channel, 0), 1, whole * width, scratch.packed);
  for (int i = 0; i < whole; i += kLanes) pack_lines({scratch.packed + (i * width), width}, width, to + i, kTapPitch);
  for (int tap = 0; tap < width && whole < count; ++tap) {
    widen(w.data, w.dtype, offset_of(w, 0, channel + whole, tap), w.row_stride, count - whole,
          to + (tap * kTapPitch) + whole);
  }
}

/// With `heads_only`, live outputs that need no history are left as they are.
inline void conv1d_along_channels(const Conv1dParams& params, const Conv1dTile& tile, bool heads_only,
                                  Scratch& scratch) {
  const int width = params.width;
  const int count = tile.channels;
  const MatrixRef& x = params.x;
  const MatrixRef& out = params.out;
  const bool pairs =
      !heads_only && has_pairs(params, &MatrixRef::row_stride) && count % kBundleLanes == 0 && params.tokens >= width;
  static_assert(((3 * kMaxConv1dWidth) + (3 * kTokensTogether)) * kTapPitch <= kAccumulatorWords);
  static_assert(kMaxConv1dWidth * kMaxConv1dChannels <= kPackedWords);
  float* const taps = scratch.acc + kTapPitch;
  float* const bias = taps + (width * kTapPitch);
  float* const split = bias + kTapPitch;
  float* window[kMaxConv1dWidth] = {};
  load_terms(params.bias, 0, tile.channel, count, 0.0F, bias);
  load_taps(params, tile.channel, count, taps, scratch);
  // Tokens are loaded into a ring of rows. Those that come together never wrap around its end.
  const int together = heads_only ? kTokensTogether : 1;
  const int ring = round_up(width - 1 + together, together);
  const auto row_of_token = [&](int64_t time) { return split + ((width + 1 + ((time + ring) % ring)) * kTapPitch); };
  for (int line = 0; pairs && line <= width; ++line) {
    split_pairs(taps + (line * kTapPitch), count, split + (line * kTapPitch));
  }

  for (int64_t token = tile.first; token < tile.last;) {
    const auto [sequence, begin, end] = segment_at(params, token, tile.last);
    token += end - begin;
    const auto run_at = [&, index = sequence.index, start = sequence.start](int64_t time, const float* terms) {
      return OutputRun{window,
                       terms,
                       terms + (width * kTapPitch),
                       count,
                       offset_of(out, index, tile.channel, start + time),
                       out.row_stride,
                       input_address(params, index, tile.channel, start + time + 1),
                       out.col_stride * size_of(out.dtype)};
    };
    if (sequence.status != conv1d::Status::live) {
      fill(scratch.acc, count, 0.0F);
      for (int64_t time = begin; time < end; ++time) {
        narrow(scratch.acc, count, out.data, out.dtype, run_at(time, taps).offset, out.row_stride);
      }
      continue;
    }
    const int64_t middle = pairs || heads_only ? lesser(end, greater<int64_t>(begin, width - 1)) : end;
    for (int64_t time = begin + 1 - width; begin < middle && time < middle; ++time) {
      std::copy(window + 1, window + width, window);
      window[width - 1] = row_of_token(time);
      if (const int64_t place = (time + ring) % together; place == 0 || time == begin + 1 - width) {
        load_tokens(params, sequence, tile.channel, count, time,
                    static_cast<int>(lesser(together - place, middle - time)), window[width - 1]);
      }
      if (time >= begin) convolve<true>(params, run_at(time, taps));
    }
    for (int64_t time = middle; pairs && time < end;) {
      const bool several = width == kUsualWidth && time + kTokensTogether <= end;
      const int64_t first = offset_of(x, sequence.index, tile.channel, sequence.start + time + 1 - width);
      (several
           ? convolve_channel_pairs<kUsualWidth, kTokensTogether>
           : convolve_channel_pairs<0, 1>)(params, static_cast<const int16_t*>(x.data) + first, run_at(time, split));
      time += several ? kTokensTogether : 1;
    }
  }
}

/// Takes one channel's tokens as a single sequence, and writes the outputs that then need no history.
inline void conv1d_along_tokens(const Conv1dParams& params, int64_t batch, int64_t channel, Scratch& scratch) {
  constexpr int kTokens = 2048;
  const int history = params.width - 1;
  const MatrixRef& x = params.x;
  const MatrixRef& out = params.out;
  const float* inputs[kMaxConv1dWidth] = {};
  float taps[kMaxConv1dWidth] = {};
  for (int tap = 0; tap <= history; ++tap) {
    inputs[tap] = scratch.acc + tap;
    taps[tap] = conv1d::tap_at(params, channel, tap).load();
  }
  const float bias = conv1d::load_bias(params, channel);
  const bool pairs = has_pairs(params, &MatrixRef::col_stride) && params.tokens - history >= kBundleLanes;
  for (int64_t token = history; token < params.tokens;) {
    if (pairs) token = lesser(token, params.tokens - kBundleLanes);  // The last bundle overlaps the one before.
    auto count = static_cast<int>(lesser<int64_t>(kTokens, params.tokens - token));
    if (pairs) count -= count % kBundleLanes;
    const int64_t first = offset_of(x, batch, channel, token - history);
    const OutputRun run{inputs,
                        taps,
                        &bias,
                        count,
                        offset_of(out, batch, channel, token),
                        out.col_stride,
                        input_address(params, batch, channel + 1, token),
                        out.row_stride * size_of(out.dtype)};
    if (pairs) {
      (params.width == kUsualWidth ? convolve_token_pairs<kUsualWidth>
                                   : convolve_token_pairs<0>)(params, static_cast<const int16_t*>(x.data) + first, run);
    } else {
      widen(x.data, x.dtype, first, x.col_stride, count + history, scratch.acc);
      convolve<false>(params, run);
    }
    token += count;
  }
}

/// conv1d::advance_state for every sequence, on up to kMaxConv1dChannels channels.
inline void conv1d_states(const Conv1dParams& params, int64_t channel, int count, Scratch& scratch) {
  const MatrixRef& states = params.states;
  const bool circular = params.ring_positions.data != nullptr;
  for (int64_t index = 0; states.data != nullptr && index < params.sequences; ++index) {
    const conv1d::Sequence sequence = conv1d::sequence_at(params, index);
    if (sequence.status != conv1d::Status::live || sequence.length == 0) continue;
    const int64_t first = sequence.length - params.state_length;
    const int64_t begin = circular ? greater<int64_t>(first, 0) : first;
    for (int64_t time = begin; time < sequence.length; ++time) {
      const int64_t entry = circular ? (sequence.ring_start + time) % params.state_length : time - first;
      const int64_t place = (time - begin) % kTokensTogether;
      if (place == 0) {
        load_tokens(params, sequence, channel, count, time,
                    static_cast<int>(lesser<int64_t>(kTokensTogether, sequence.length - time)), scratch.acc);
      }
      narrow(scratch.acc + (place * kTapPitch), count, states.data, states.dtype,
             offset_of(states, sequence.write_slot, channel, entry), states.row_stride);
    }
  }
}

inline void conv1d_tile(const Conv1dParams& params, const Conv1dTile& tile, Scratch& scratch) {
  const int64_t batches = params.offsets.data != nullptr ? 1 : params.sequences;
  for (int64_t batch = 0; !tile.along_channels && batch < batches; ++batch) {
    for (int i = 0; i < tile.channels; ++i) conv1d_along_tokens(params, batch, tile.channel + i, scratch);
  }
  conv1d_along_channels(params, tile, /*heads_only=*/!tile.along_channels, scratch);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
