// The `stream` kernel's decoders, which turn one step of a weight row into vectors of floats.
#pragma once

#include <array>
#include <bit>

#include "cpu/simd/multiply.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// A decoder reads one weight row in steps of kVectors vectors. A step of a scaled format has one scale for each lane.
struct WeightRow {
  const uint8_t* codes;
  const float* scales;
};

template <DType Type, int ScaleGroup = 0>
struct PlainDecoder {
  using Op = std::conditional_t<Type == DType::i8, IntegerOp, FloatOp>;
  static constexpr int kBits = 8 * size_of(Type);
  static constexpr int kVectors = 2;
  static constexpr int kLines = 4;  ///< This many weight rows are read together.
  static constexpr int kScaleGroup = ScaleGroup;
  static constexpr float kShortfall = 1.0F;

  static TW_SIMD_INLINE void decode(const uint8_t* codes, const float* /*scales*/, Floats (&values)[kVectors]) {
    TW_UNROLL_ALL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = Type == DType::i8 ? load_int8_pairs(codes + (v * kLanes * 2))
                                    : load_as<Type>(codes + (v * kLanes * size_of(Type)));
    }
  }

  static TW_SIMD_INLINE Floats scales(const float* scales) { return splat(*scales); }
};

/// Packed 8-bit weights, which are never NaN.
template <DType Type, int ScaleGroup>
struct ByteDecoder {
  using Op = FloatOp;
  static constexpr int kBits = 8;
  static constexpr int kVectors = 4;
  static constexpr int kLines = 4;
  static constexpr int kScaleGroup = ScaleGroup;
  static constexpr float kShortfall = Type == DType::e4m3 ? kE4m3Shortfall : 1.0F;

  static TW_SIMD_INLINE void decode(const uint8_t* codes, const float* /*scales*/, Floats (&values)[kVectors]) {
    TW_UNROLL_ALL
    for (int v = 0; v < kVectors; ++v) {
      values[v] =
          Type == DType::e4m3 ? load_small_e4m3<false>(codes + (v * kLanes)) : load_as<DType::i8>(codes + (v * kLanes));
    }
  }

  static TW_SIMD_INLINE Floats scales(const float* scales) { return splat(*scales); }
};

// In a 4-bit step, lane l of vector v gets element 8 l + v, so a lane stays in one group.

/// If a vector holds the values of all 16 codes, one permutation of it decodes a vector of them.
inline constexpr bool kTableFitsVector = kLanes >= 16;
inline constexpr int kNibbleLines = kRegisters / 8;

TW_SIMD_INLINE void look_up_nibbles(const uint8_t* codes, Floats table, Floats (&values)[8]) {
  const auto words = load<Words>(codes);
  TW_UNROLL_ALL
  for (uint32_t v = 0; v < 8; ++v) values[v] = look_up(table, words >> (4 * v));
}

/// Looks up both bytes of each code's bf16.
TW_SIMD_INLINE void look_up_nibbles(const uint8_t* codes, Bytes low_table, Bytes high_table, Floats (&values)[8]) {
  alignas(16) static constexpr uint8_t kOrder[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const Bytes bytes = look_up(load<Bytes>(codes), repeat_block(load<ByteBlock>(kOrder)));
  TW_UNROLL_ALL
  for (int odd = 0; odd < 2; ++odd) {
    const Bytes nibbles = odd == 0 ? bytes & 15 : bytes >> 4;
    const Bytes low = look_up(low_table, nibbles);
    const Bytes high = look_up(high_table, nibbles);
    TW_UNROLL_ALL
    for (int half = 0; half < 2; ++half) {
      const auto pairs = as<Words>(half == 0 ? shuffle<interleaved<0>>(low, high) : shuffle<interleaved<1>>(low, high));
      values[(4 * half) + odd] = from_bits(pairs << 16U);
      values[(4 * half) + 2 + odd] = from_bits(pairs & ~0xFFFFU);
    }
  }
}

/// Gives each lane of a 4-bit step the scale of its group. Up to four are read exactly, and more with slack.
template <int Group>
TW_SIMD_INLINE Floats spread_scales(const float* scales) {
  constexpr int kGroups = 8 * kLanes / Group;
  const Words groups = lane_numbers() / (Group / 8U);
  if constexpr (kGroups <= 1) {
    return splat(load<float>(scales));
  } else if constexpr (kGroups == 2) {
    return look_up(as<Floats>(repeat_block(as<ByteBlock>(PairBlock{} + load<uint64_t>(scales)))), groups);
  } else if constexpr (kGroups == 4) {
    return look_up(as<Floats>(repeat_block(load<ByteBlock>(scales))), groups);
  } else {
    return look_up(load(scales), groups);
  }
}

template <class Format>
struct Fp4Decoder {
  using Op = FloatOp;
  static constexpr int kBits = 4;
  static constexpr int kVectors = 8;
  static constexpr int kLines = kNibbleLines;
  static constexpr int kScaleGroup = Format::info().group_size;
  static constexpr float kShortfall = 1.0F;

  static TW_SIMD_INLINE WeightRow open(const PackedRef& weight, int64_t row, int64_t k, int depth, float* room) {
    load_group_scales(Format{}, weight, row, k, depth, room);
    return {codes_at(weight, Format::info(), row, k), room};
  }

  static TW_SIMD_INLINE void decode(const uint8_t* codes, const float* /*scales*/, Floats (&values)[kVectors]) {
    alignas(16) static constexpr uint8_t kLow[16] = {0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0,
                                                     0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0};
    alignas(16) static constexpr uint8_t kHigh[16] = {0,    0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40,
                                                      0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0};
    alignas(64) static constexpr float kValues[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                      -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    if constexpr (kTableFitsVector) return look_up_nibbles(codes, load(kValues), values);
    look_up_nibbles(codes, repeat_block(load<ByteBlock>(kLow)), repeat_block(load<ByteBlock>(kHigh)), values);
  }

  static TW_SIMD_INLINE Floats scales(const float* scales) { return spread_scales<kScaleGroup>(scales); }
};

/// The zero point chooses the lookup table, so subtracting it costs no arithmetic and cancels nothing. A row's "scales"
/// are its group words, one for each `Span` k.
template <class Format, int Span>
struct AffineDecoder {
  using Op = FloatOp;
  static constexpr int kBits = 4;
  static constexpr int kVectors = 8;
  static constexpr int kLines = kNibbleLines;
  static constexpr int kScaleGroup = Span;
  static constexpr float kShortfall = 1.0F;

  static TW_SIMD_INLINE WeightRow open(const PackedRef& weight, int64_t row, int64_t k, int /*depth*/,
                                       float* /*room*/) {
    const uint32_t* const words = weight.group_words + group_word_index(weight, WeightLayout::rows, row, k);
    return {codes_at(weight, Format::info(), row, k), reinterpret_cast<const float*>(words)};
  }

  static TW_SIMD_INLINE void decode(const uint8_t* codes, const float* words, Floats (&values)[kVectors]) {
    if constexpr (!kTableFitsVector) {
      look_up_nibbles(codes, table(words, 0), table(words, 1), values);
    } else if constexpr (Span >= 8 * kLanes) {
      look_up_nibbles(codes, load(kSteps.data() + (size_t{16} * group_word::zero_of(load<uint32_t>(words)))), values);
    } else {
      // The lanes' zero points differ, so no one table serves them.
      const Floats zeros = look_up(load(kSteps.data()), bits_of(spread_scales<Span>(words)));
      look_up_nibbles(codes, load(kSteps.data()), values);
      TW_UNROLL_ALL
      for (Floats& value : values) value -= zeros;
    }
  }

  static TW_SIMD_INLINE Floats scales(const float* words) {
    return from_bits(bits_of(spread_scales<Span>(words)) & ~group_word::kZeroMask);
  }

 private:
  /// For each zero point, it has code - zero.
  alignas(64) static constexpr auto kSteps = [] {
    std::array<float, 256> steps{};
    for (int i = 0; i < 256; ++i) {
      const int zero = i / 16;
      steps[i] = static_cast<float>((i % 16) - zero);
    }
    return steps;
  }();

  /// For each zero point, it has the low bytes and then the high bytes of code - zero as bf16.
  alignas(64) static constexpr auto kTables = [] {
    std::array<uint8_t, 512> bytes{};
    for (int i = 0; i < 512; ++i) {
      const int steps = (i % 16) - (i / 32);
      bytes[i] = static_cast<uint8_t>(std::bit_cast<uint32_t>(static_cast<float>(steps)) >> (16 + (i / 16 % 2 * 8)));
    }
    return bytes;
  }();

  /// Each 16 bytes of a vector look up 32 codes, in their own table.
  static TW_SIMD_INLINE Bytes table(const float* words, int byte) {
    ByteBlock blocks[kBlocks];
    TW_UNROLL_ALL
    for (int i = 0; i < kBlocks; ++i) {
      const size_t zero = group_word::zero_of(load<uint32_t>(words + (32 * i / Span)));
      blocks[i] = load<ByteBlock>(kTables.data() + (32 * zero) + (16 * byte));
    }
    return 32 * kBlocks <= Span ? repeat_block(blocks[0]) : join_blocks(blocks);
  }
};

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
