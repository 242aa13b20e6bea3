// Reads N consecutive k (4 or 8) of one row of a packed weight. Fetching and decoding are apart so that a body can
// put other work between them.
#pragma once

#include "kernels/common/vec.hpp"
#include "kernels/formats/layout.hpp"

namespace tilewright {

/// From `fragments` there is one word for each pair of k, and from `rows` the bytes as they lie. All zeros decodes to
/// zeros.
template <int N>
struct WeightVec {
  Words<N / 2> codes;
  uint32_t scale;
};

template <WeightLayout Layout, int N>
struct FetchWeightVec {
  const TW_THREAD PackedRef* weight;

  template <class Format>
  TW_FN WeightVec<N> operator()(Format /*definition*/, int64_t row, int64_t k) const {
    constexpr FormatInfo kInfo = Format::info();
    WeightVec<N> vec{};
    if constexpr (Layout == WeightLayout::fragments) {
      const fragments::Place at = fragments::place_of(*weight, kInfo, row, k);
      const TW_GLOBAL void* first =
          weight->codes + (kInfo.bits == 4 ? fragments::word_offset(at) : fragments::byte_offset(at));
      TW_UNROLL
      for (int i = 0; i < N / 2; ++i) {
        vec.codes.word[i] = kInfo.bits == 4 ? static_cast<const TW_GLOBAL uint32_t*>(first)[i]
                                            : static_cast<const TW_GLOBAL uint16_t*>(first)[2 * i];
      }
    } else if constexpr (kInfo.bits == 4) {
      const TW_GLOBAL void* nibbles =
          weight->codes + (static_cast<uint64_t>((row * row_pitch(weight->k, kInfo)) + k) / 2);
      vec.codes.word[0] = *static_cast<const TW_GLOBAL Bits<N / 2>*>(nibbles);
    } else {
      const auto count = static_cast<int>(lesser<int64_t>(N, weight->k - k));
      const Words<N / 4> bytes = load_elements<1, N / 4>(weight->codes + ((row * weight->k) + k), 1, count);
      TW_UNROLL
      for (int i = 0; i < N / 4; ++i) vec.codes.word[i] = bytes.word[i];
    }
    vec.scale = group_scale_at<Format>(*weight, Layout, row, k);
    return vec;
  }
};

/// `k` is a multiple of N, and (row, k) lies within the weight.
template <WeightLayout Layout, int N>
TW_FN WeightVec<N> fetch_weight_vec(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  return visit(weight.format, FetchWeightVec<Layout, N>{&weight}, row, k);
}

template <WeightLayout Layout, int N>
struct DecodeWeightVec {
  WeightVec<N> vec;
  int reg;  ///< In `fragments`, the codes belong to this register.

  template <class Format>
  TW_FN Array<float, N> operator()(Format /*definition*/) const {
    constexpr FormatInfo kInfo = Format::info();
    constexpr bool kFragments = Layout == WeightLayout::fragments;
    const uint32_t scale = kFragments ? vec.scale & ~kInfo.scale_sign_bit : vec.scale;
    Array<float, N> values;
    TW_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (kInfo.bits == 8) {
        values[i] = Format::value(element_of<1>(vec.codes, kFragments ? i + (i & ~1) : i), scale);
      } else if constexpr (kFragments) {
        values[i] = Format::value((Format::gather(vec.codes.word[i / 2], reg) >> (i % 2 * 16)) & 15U, scale);
      } else {
        values[i] = Format::value((vec.codes.word[0] >> (4 * i)) & 15U, scale);
      }
    }
    return values;
  }
};

/// Gives the values with their group's scale, but without row or block scales.
template <WeightLayout Layout, int N>
TW_FN Array<float, N> decode_weight_vec(const TW_THREAD PackedRef& weight, int64_t row, int64_t k, WeightVec<N> vec) {
  const int reg = Layout == WeightLayout::fragments ? fragments::place_of(weight, FormatInfo{}, row, k).reg() : 0;
  return visit(weight.format, DecodeWeightVec<Layout, N>{vec, reg});
}

}  // namespace tilewright
