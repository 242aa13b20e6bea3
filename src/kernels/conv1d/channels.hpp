// The channels that one thread of the `sliding` route filters: one of any type, or 16 bytes of one type.
//
// A load gives bits, which are widened only when they are used, so that several loads can be in flight at once.
#pragma once

#include "kernels/common/vec.hpp"
#include "kernels/conv1d/accessor.hpp"
#include "kernels/conv1d/filter.hpp"
#include "kernels/epilogue/activations.hpp"

namespace tilewright::conv1d {

TW_CONSTANT int kSlidingTaps = 4;
TW_CONSTANT int kSlidingHalo = kSlidingTaps - 1;

struct OneChannel {
  TW_STATIC int kCount = 1;
  using Raw = Words<2>;
  using Values = Array<float, kCount>;

  /// An fp32 value comes in two halves, because a branch on the type would make each load wait for the one before.
  static TW_FN Raw load(ChannelCursor at) {
    Raw raw{{reinterpret_cast<const TW_GLOBAL uint16_t*>(at.data)[0], 0}};
    if (at.dtype == DType::f32) raw.word[1] = reinterpret_cast<const TW_GLOBAL uint16_t*>(at.data)[1];
    return raw;
  }

  static TW_FN Values widen(Raw raw, DType dtype) {
    const float as_f16 = from_f16(static_cast<uint16_t>(raw.word[0]));
    const auto otherwise =
        bit_cast<float>(dtype == DType::bf16 ? raw.word[0] << 16 : raw.word[0] | (raw.word[1] << 16));
    return {{dtype == DType::f16 ? as_f16 : otherwise}};
  }

  static TW_FN void store(ChannelCursor at, Values values) { at.store(values[0]); }

  /// Only a chunk has a faster way.
  static TW_FN bool load_dense_filters(const TW_THREAD Conv1dParams& /*conv*/, int /*channel*/,
                                       TW_THREAD Array<Filter<kSlidingTaps>, kCount>& /*filters*/) {
    return false;
  }
};

/// x, the output and the states have this type, and their channels are dense and aligned.
template <DType Type>
struct ChannelChunk {
  TW_STATIC int kCount = kChunkBytes / size_of(Type);
  using Raw = Chunk;
  using Values = Array<float, kCount>;

  static TW_FN Raw load(ChannelCursor at) { return load_words<4>(at.data); }
  static TW_FN Values widen(Raw raw, DType /*dtype*/) { return decode<Type, kCount>(raw); }
  static TW_FN void store(ChannelCursor at, Values values) { store_words(at.data, encode<Type>(values)); }

  /// Loads whole vectors if the filters lie as models keep them, and says whether they do.
  static TW_FN bool load_dense_filters(const TW_THREAD Conv1dParams& conv, int channel,
                                       TW_THREAD Array<Filter<kSlidingTaps>, kCount>& filters) {
    const MatrixRef weight = conv.weight;
    const VectorRef bias = conv.bias;
    if (conv.width != kSlidingTaps || weight.dtype != Type || weight.row_stride != kSlidingTaps ||
        weight.col_stride != 1 || !is_aligned(weight.data, kChunkBytes) ||
        (bias.data != nullptr && (bias.dtype != Type || bias.stride != 1 || !is_aligned(bias.data, kChunkBytes)))) {
      return false;
    }
    const Words<4 * kSlidingTaps> bits = load_words<4 * kSlidingTaps>(tap_at(conv, channel, 0).data);
    const Values biases = decode<Type, kCount>(bias.data != nullptr ? load(bias_at(conv, channel)) : Raw{});
    const Array<float, kCount * kSlidingTaps> taps = decode<Type, kCount * kSlidingTaps>(bits);
    TW_UNROLL
    for (int c = 0; c < kCount; ++c) {
      filters[c].bias = biases[c];
      TW_UNROLL
      for (int i = 0; i < kSlidingTaps; ++i) filters[c].taps[i] = taps[(c * kSlidingTaps) + i];
    }
    return true;
  }
};

TW_FN Filter<kSlidingTaps> load_filter(const TW_THREAD Conv1dParams& conv, int channel) {
  const int unused = kSlidingTaps - conv.width;
  const ChannelCursor first = tap_at(conv, channel, -unused);
  Array<OneChannel::Raw, kSlidingTaps> taps{};
  TW_UNROLL
  for (int i = 0; i < kSlidingTaps; ++i) taps[i] = OneChannel::load(first.moved(greater(i, unused) * first.step));
  const OneChannel::Raw bias = conv.bias.data != nullptr ? OneChannel::load(bias_at(conv, channel)) : OneChannel::Raw{};
  Filter<kSlidingTaps> filter{};
  filter.bias = OneChannel::widen(bias, conv.bias.dtype)[0];
  TW_UNROLL
  for (int i = 0; i < kSlidingTaps; ++i) filter.taps[i] = OneChannel::widen(taps[i], first.dtype)[0];
  return filter;
}

template <int N>
TW_FN Array<float, N> activated(Activation activation, Array<float, N> values) {
  if (activation == Activation::silu) {
    TW_UNROLL
    for (int i = 0; i < N; ++i) values[i] = silu(values[i]);
  }
  return values;
}

/// A thread's filters, and the latest inputs of their channels.
template <class Channels>
class Window {
 public:
  using Values = typename Channels::Values;

  TW_FN Window(const TW_THREAD Conv1dParams& conv, int channel) {
    if (Channels::load_dense_filters(conv, channel, filters_)) return;
    TW_UNROLL
    for (int c = 0; c < Channels::kCount; ++c) filters_[c] = load_filter(conv, channel + c);
  }

  TW_FN void push(Values newest) {
    TW_UNROLL
    for (int i = 0; i < kSlidingHalo; ++i) inputs_[i] = inputs_[i + 1];
    inputs_[kSlidingHalo] = newest;
  }

  [[nodiscard]] TW_FN Values output(const TW_THREAD Conv1dParams& conv) const {
    Values sums;
    TW_UNROLL
    for (int c = 0; c < Channels::kCount; ++c) {
      const float inputs[kSlidingTaps] = {inputs_[0][c], inputs_[1][c], inputs_[2][c], inputs_[3][c]};
      sums[c] = filters_[c].apply(inputs, kSlidingTaps - conv.width);
    }
    return activated(conv.activation, sums);
  }

 private:
  Array<Filter<kSlidingTaps>, Channels::kCount> filters_{};
  Array<Values, kSlidingTaps> inputs_{};
};

}  // namespace tilewright::conv1d
