// Reads N consecutive k (4 or 8) of one row of a packed weight. Fetching and decoding are apart so that a body can
// put other work between them.
#pragma once

#include "kernels/common/vec.hpp"
#include "kernels/formats/layout.hpp"

namespace tilewright {

/// `fragments`: one word for each pair of k. `rows`: the run's bytes. All zeros decodes to zeros.
template <int N>
struct WeightVec {
  Words<N / 2> codes;
  uint32_t scale;
};

template <int N>
TW_FN WeightVec<N> fetch_from_fragments(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  const fragments::Place at = fragments::place_of(weight, row, k);
  WeightVec<N> vec{};
  if (is_fp4(weight.format)) {
    const TW_GLOBAL void* words = weight.codes + fragments::word_offset(at);
    vec.codes = gather_words<4, N / 2>(static_cast<const TW_GLOBAL uint32_t*>(words), kChunkBytes / 4, 0, N / 2);
    vec.scale = weight.codes[fragments::scale_offset(at, weight.format)];
  } else {
    const TW_GLOBAL void* pairs = weight.codes + fragments::byte_offset(at);
    TW_UNROLL
    for (int i = 0; i < N / 2; ++i)
      vec.codes.word[i] = static_cast<const TW_GLOBAL uint16_t*>(pairs)[i * kChunkBytes / 2];
  }
  return vec;
}

template <int N>
TW_FN WeightVec<N> fetch_from_rows(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  const auto index = static_cast<uint64_t>((row * weight.k) + k);
  WeightVec<N> vec{};
  if (is_fp4(weight.format)) {
    const TW_GLOBAL void* nibbles = weight.codes + (index / 2);
    vec.codes.word[0] = *static_cast<const TW_GLOBAL Bits<N / 2>*>(nibbles);
    vec.scale = weight.group_scales[weight.format == WeightFormat::nvfp4 ? index / 16 : index / 32];
  } else {
    const auto count = static_cast<int>(lesser<int64_t>(N, weight.k - k));
    const Words<N / 4> bytes = load_elements<1, N / 4>(weight.codes + index, 1, count);
    TW_UNROLL
    for (int i = 0; i < N / 4; ++i) vec.codes.word[i] = bytes.word[i];
  }
  return vec;
}

/// `k` is a multiple of N, and (row, k) lies within the weight.
template <WeightLayout Layout, int N>
TW_FN WeightVec<N> fetch_weight_vec(const TW_THREAD PackedRef& weight, int64_t row, int64_t k) {
  if constexpr (Layout == WeightLayout::fragments) {
    return fetch_from_fragments<N>(weight, row, k);
  } else {
    return fetch_from_rows<N>(weight, row, k);
  }
}

/// Rotates the FP4 codes of fragment register `reg` to the low bits of each half of a word.
TW_FN uint32_t fragment_codes(uint32_t word, int reg) {
  const uint32_t shifted = word << (3 * reg);
  return reg < 3 ? ((shifted >> 12) & 0x00080008U) | ((shifted >> 6) & 0x00070007U)
                 : ((word >> 13) & 0x00030003U) | ((word >> 8) & 0x000C000CU);
}

/// The values with their FP4 group scale, but without row or block scales. Packing has refused NaN codes.
template <WeightLayout Layout, int N>
TW_FN Array<float, N> decode_weight_vec(const TW_THREAD PackedRef& weight, int64_t row, int64_t k, WeightVec<N> vec) {
  constexpr bool kFragments = Layout == WeightLayout::fragments;
  Array<float, N> values;
  if (is_fp4(weight.format)) {
    // In `fragments` the scale's sign is already in the codes.
    const float scale = weight.format == WeightFormat::nvfp4
                            ? from_finite_e4m3(kFragments ? vec.scale & 0x7FU : vec.scale)
                            : from_e8m0(static_cast<uint8_t>(vec.scale));
    const int reg = kFragments ? fragments::place_of(weight, row, k).reg : 0;
    TW_UNROLL
    for (int i = 0; i < N; ++i) {
      const uint32_t code =
          kFragments ? fragment_codes(vec.codes.word[i / 2], reg) >> (i % 2 * 16) : vec.codes.word[0] >> (4 * i);
      values[i] = from_e2m1_by_f16(code) * scale;
    }
  } else if (weight.format == WeightFormat::fp8) {
    TW_UNROLL
    for (int i = 0; i < N; ++i) values[i] = from_finite_e4m3(element_of<1>(vec.codes, kFragments ? i + (i & ~1) : i));
  } else {
    TW_UNROLL
    for (int i = 0; i < N; ++i)
      values[i] = static_cast<int8_t>(element_of<1>(vec.codes, kFragments ? i + (i & ~1) : i));
  }
  return values;
}

}  // namespace tilewright
