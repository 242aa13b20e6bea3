// Decodes part of a row of packed weights into memory, for the kernels that use each weight many times.
#pragma once

#include "cpu/simd/vectors.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

TW_SIMD_INLINE const uint8_t* codes_at(const PackedRef& weight, FormatInfo format, int64_t row, int64_t k) {
  return weight.codes + (((row * row_pitch(weight.k, format)) + k) * format.bits / 8);
}

/// The scales of the groups that hold elements [k, k + count) of a row.
template <class Scales>
void load_group_scales(formats::Fp4<Scales> format, const PackedRef& weight, int64_t row, int64_t k, int count,
                       float* to) {
  constexpr FormatInfo kInfo = format.info();
  const uint8_t* bytes = weight.group_scales + (((row * weight.k) + k) / kInfo.group_size);
  if constexpr (kInfo.scale_type == DType::e4m3) {
    widen_as<DType::e4m3>(bytes, 1, count / kInfo.group_size, to);
  } else {
    for (int i = 0; i < count / kInfo.group_size; ++i) to[i] = Scales::value(bytes[i]);
  }
}

/// Each family of formats has an overload, which decodes at most a chunk of whole groups.
template <class Scales>
void decode_weights(formats::Fp4<Scales> format, const PackedRef& weight, int64_t row, int64_t k, int count,
                    float* to) {
  alignas(16) static constexpr int8_t kDoubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  const auto table = load<ByteBlock>(kDoubled);
  const uint8_t* codes = codes_at(weight, format.info(), row, k);
  alignas(64) uint8_t doubled[kChunk];
  for (int i = 0; i < count; i += 16) {
    const auto bytes = as<ByteBlock>(PairBlock{load<uint64_t>(codes + (i / 2)), 0});
    store(look_up(table, shuffle<interleaved<0>>(bytes & 15, bytes >> 4)), doubled + i);
  }
  float scales[kChunk / 16];
  load_group_scales(format, weight, row, k, count, scales);
  for (int i = 0; i < count; i += kLanes) {
    const Floats scale = splat(scales[i / format.info().group_size]);
    store((load_as<DType::i8>(doubled + i) * splat(0.5F)) * scale, to + i);
  }
}

/// Rows are padded to whole runs of 32 codes, which this writes whole. No run crosses a group.
template <class Format>
  requires(Format::info().scaling == Scaling::affine_groups)
void decode_weights(Format /*format*/, const PackedRef& weight, int64_t row, int64_t k, int count, float* to) {
  constexpr int kRun = group_word::kShortestSpan;
  const uint8_t* codes = codes_at(weight, Format::info(), row, k);
  const uint32_t* words = weight.group_words + group_word_index(weight, WeightLayout::rows, row, 0);
  const int span = weight.group_span;
  alignas(64) uint8_t steps[kChunk];
  for (int i = 0; i < count; i += kRun) {
    const auto zero = static_cast<uint8_t>(group_word::zero_of(words[group_word::entry_of(k + i, span)]));
    const auto bytes = load<ByteBlock>(codes + (i / 2));
    const ByteBlock even = (bytes & 15) - zero;
    const ByteBlock odd = (bytes >> 4) - zero;
    store(shuffle<interleaved<0>>(even, odd), steps + i);
    store(shuffle<interleaved<1>>(even, odd), steps + i + (kRun / 2));
  }
  for (int i = 0; i < count; i += kRun) {
    const Floats scale = splat(group_word::scale_of(words[group_word::entry_of(k + i, span)]));
    TW_UNROLL_ALL
    for (int l = 0; l < kRun; l += kLanes) store(load_as<DType::i8>(steps + i + l) * scale, to + i + l);
  }
}

/// The scale of element k of a dense operand, in row `row` of its block scales.
TW_SIMD_INLINE float block_scale_in(const MatrixRef& scales, int64_t row, int64_t k) {
  return static_cast<const float*>(scales.data)[offset_of(scales, 0, row, k / kScaleBlock)];
}

/// The chunk starts on a scale block's boundary, or lies within one block.
template <class Format>
  requires(Format::info().bits == 8)
void decode_weights(Format /*format*/, const PackedRef& weight, int64_t row, int64_t k, int count, float* to) {
  widen(weight.codes, Format::info().code_type, (row * weight.k) + k, 1, count, to);
  for (int i = 0; weight.block_scales != nullptr && i < count; i += kLanes) {
    store(load(to + i) * splat(block_scale_at(weight, row, k + i)), to + i);
  }
}

/// Like `decode_weights`, but a word takes two weights, rounded to bf16.
template <class Format>
void decode_to_bf16(Format format, const PackedRef& weight, int64_t row, int64_t k, int count, float* to) {
  alignas(64) float values[kChunk];
  to[(count - 1) / 2] = 0.0F;
  for (int done = 0; done < count; done += kChunk) {
    decode_weights(format, weight, row, k + done, lesser(kChunk, count - done), values);
    narrow(values, lesser(kChunk, count - done), to, DType::bf16, done, 1);
  }
}

/// A group has only 16 values, so those are rounded, and each byte of codes looks up a word.
template <class Format>
  requires(Format::info().scaling == Scaling::affine_groups)
void decode_to_bf16(Format /*format*/, const PackedRef& weight, int64_t row, int64_t k, int count, float* to) {
  constexpr int kParts = 16 / kLanes;
  const uint8_t* const codes = codes_at(weight, Format::info(), row, k);
  const uint32_t* word = weight.group_words + group_word_index(weight, WeightLayout::rows, row, k);
  const int span = weight.group_span;
  for (int start = 0; start < count; start += span, ++word) {
    Floats table[kParts];
    TW_UNROLL_ALL
    for (unsigned part = 0; part < kParts; ++part) {
      const Floats steps = int32_to_floats(lane_numbers() + (part * kLanes) - group_word::zero_of(*word));
      table[part] = from_bits(round_to_bf16(steps * splat(group_word::scale_of(*word))) & 0xFFFF0000U);
    }
    for (int i = start / 2; 2 * i < lesser(count, start + span); i += kLanes) {
      const Words bytes = load_int8_as_words(codes + i);
      store(bits_of(look_up_sixteen(table, bytes >> 4U)) | (bits_of(look_up_sixteen(table, bytes)) >> 16U), to + i);
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
