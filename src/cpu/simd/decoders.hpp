// The `stream` kernel's decoders, which turn one step of a weight row into vectors of floats.
#pragma once

#include <array>

#include "cpu/simd/multiply.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// A decoder holds one step of a weight row, and `values` gives each of its kVectors vectors when that is needed. A
/// step of a scaled format has one scale for each lane.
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

  TW_SIMD_INLINE void read(const WeightRow& step) { codes = step.codes; }

  [[nodiscard]] TW_SIMD_INLINE Floats values(int v) const {
    return Type == DType::i8 ? load_int8_pairs(codes + (v * kLanes * 2))
                             : load_as<Type>(codes + (v * kLanes * size_of(Type)));
  }

  static TW_SIMD_INLINE Floats scales(const float* scales) { return splat(*scales); }

  const uint8_t* codes;
};

/// Packed 8-bit weights, which are never NaN.
template <DType Type, int ScaleGroup>
struct ByteDecoder : PlainDecoder<Type, ScaleGroup> {
  using Op = FloatOp;
  static constexpr int kVectors = 4;
  static constexpr float kShortfall = Type == DType::e4m3 ? kE4m3Shortfall : 1.0F;

  [[nodiscard]] TW_SIMD_INLINE Floats values(int v) const {
    const uint8_t* const from = this->codes + (v * kLanes);
    return Type == DType::e4m3 ? load_small_e4m3<false>(from) : load_as<DType::i8>(from);
  }
};

// In a 4-bit step, lane l of vector v gets element 8 l + v, so a lane stays in one group.

/// If a vector holds the values of all 16 codes, one permutation of it decodes a vector of them.
inline constexpr bool kTableFitsVector = kLanes >= 16;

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

template <int ScaleGroup>
struct NibbleDecoder {
  using Op = FloatOp;
  static constexpr int kBits = 4;
  static constexpr int kVectors = 8;
  static constexpr int kLines = kRegisters / 8;
  static constexpr int kScaleGroup = ScaleGroup;
  static constexpr float kShortfall = 1.0F;
};

template <class Format>
struct Fp4Decoder : NibbleDecoder<Format::info().group_size> {
  static TW_SIMD_INLINE WeightRow open(const PackedRef& weight, int64_t row, int64_t k, int depth, float* room) {
    load_group_scales(Format{}, weight, row, k, depth, room);
    return {codes_at(weight, Format::info(), row, k), room};
  }

  /// If the table does not fit a vector, both bytes of each code's bf16 are looked up.
  TW_SIMD_INLINE void read(const WeightRow& step) {
    alignas(16) static constexpr uint8_t kOrder[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    alignas(16) static constexpr uint8_t kLow[16] = {0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0,
                                                     0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0};
    alignas(16) static constexpr uint8_t kHigh[16] = {0,    0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40,
                                                      0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0};
    if constexpr (kTableFitsVector) {
      words_[0] = load<Words>(step.codes);
    } else {
      const Bytes bytes = look_up(load<Bytes>(step.codes), repeat_block(load<ByteBlock>(kOrder)));
      TW_UNROLL_ALL
      for (int odd = 0; odd < 2; ++odd) {
        const Bytes nibbles = odd == 0 ? bytes & 15 : bytes >> 4;
        const Bytes low = look_up(repeat_block(load<ByteBlock>(kLow)), nibbles);
        const Bytes high = look_up(repeat_block(load<ByteBlock>(kHigh)), nibbles);
        words_[odd] = as<Words>(shuffle<interleaved<0>>(low, high));
        words_[2 + odd] = as<Words>(shuffle<interleaved<1>>(low, high));
      }
    }
  }

  [[nodiscard]] TW_SIMD_INLINE Floats values(unsigned v) const {
    alignas(64) static constexpr float kValues[16] = {0,     0.5F,  1,  1.5F,  2,  3,  4,  6,
                                                      -0.0F, -0.5F, -1, -1.5F, -2, -3, -4, -6};
    if constexpr (kTableFitsVector) return look_up(load(kValues), words_[0] >> (4 * v));
    const Words pairs = words_[(v / 4 * 2) + (v % 2)];
    return from_bits(v % 4 < 2 ? pairs << 16U : pairs & ~0xFFFFU);
  }

  static TW_SIMD_INLINE Floats scales(const float* scales) { return spread_scales<Format::info().group_size>(scales); }

 private:
  Words words_[kTableFitsVector ? 1 : 4];
};

/// A row's "scales" are its group words, one for each `Span` k. The zero point is taken off each code exactly, so
/// nothing cancels in the sums.
template <class Format, int Span>
struct AffineRows : NibbleDecoder<Span> {
  /// Whether all lanes of a step have one zero point.
  static constexpr bool kOneGroup = Span >= 8 * kLanes;

  static TW_SIMD_INLINE WeightRow open(const PackedRef& weight, int64_t row, int64_t k, int /*depth*/,
                                       float* /*room*/) {
    const uint32_t* const words = weight.group_words + group_word_index(weight, WeightLayout::rows, row, k);
    return {codes_at(weight, Format::info(), row, k), reinterpret_cast<const float*>(words)};
  }

  static TW_SIMD_INLINE Floats scales(const float* words) {
    return from_bits(bits_of(spread_scales<Span>(words)) & ~group_word::kZeroMask);
  }
};

/// The zero point chooses the table, if one serves all lanes.
template <class Format, int Span>
struct AffineTableDecoder : AffineRows<Format, Span> {
  TW_SIMD_INLINE void read(const WeightRow& step) {
    codes_ = load<Words>(step.codes);
    table_or_zeros_ = this->kOneGroup
                          ? load(kSteps.data() + (size_t{16} * group_word::zero_of(load<uint32_t>(step.scales))))
                          : look_up(load(kSteps.data()), bits_of(spread_scales<Span>(step.scales)));
  }

  [[nodiscard]] TW_SIMD_INLINE Floats values(unsigned v) const {
    if constexpr (AffineRows<Format, Span>::kOneGroup) return look_up(table_or_zeros_, codes_ >> (4 * v));
    return look_up(load(kSteps.data()), codes_ >> (4 * v)) - table_or_zeros_;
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

  Words codes_;
  Floats table_or_zeros_;
};

/// Needs no shuffle for each vector. Four codes lie in the low half of a float, under the bits of four exponents. One
/// mask keeps the code in place p and the exponent 23 - 4 p, which make the number 2^(23 - 4 p) + code.
template <class Format, int Span>
struct AffineMaskDecoder : AffineRows<Format, Span> {
  TW_SIMD_INLINE void read(const WeightRow& step) {
    const auto codes = load<Words>(step.codes);
    halves_[0] = as<Floats>(shuffle<alternating>(as<Shorts>(codes), as<Shorts>(Words{} + kExponents)));
    halves_[1] = from_bits((codes >> 16U) | kExponents);
    TW_UNROLL_ALL
    for (Floats& half : halves_) pin(half);  // Otherwise GCC sets the exponents anew for each code.
    if constexpr (kOneGroup) {
      zeros_ = kZeros.data() + (size_t{4} * group_word::zero_of(load<uint32_t>(step.scales)));
      asm("" : "+r"(zeros_));  // Otherwise GCC keeps an address for each place.
    } else {
      const Words zeros = bits_of(spread_scales<Span>(step.scales)) & group_word::kZeroMask;
      pin(zeros_ = from_bits(as<Words>(as<Shorts>(zeros) * uint16_t{0x1111}) | kExponents));
    }
  }

  [[nodiscard]] TW_SIMD_INLINE Floats values(unsigned v) const {
    const uint32_t mask = mask_of(v % 4);
    const Floats codes = from_bits(bits_of(halves_[v / 4]) & mask);
    if constexpr (kOneGroup) {
      return codes - splat(zeros_[v % 4]);
    } else {
      return codes - from_bits(bits_of(zeros_) & mask);
    }
  }

 private:
  using AffineRows<Format, Span>::kOneGroup;
  static constexpr uint32_t kExponents = (150U | 146U | 142U | 138U) << 23U;

  static constexpr uint32_t mask_of(unsigned place) { return ((150U - (4 * place)) << 23U) | (15U << (4 * place)); }

  /// For each zero point, it has the number that it would make in each place.
  alignas(64) static constexpr auto kZeros = [] {
    std::array<float, 64> zeros{};
    for (unsigned i = 0; i < 64; ++i) {
      const unsigned zero = i / 4;
      zeros[i] = static_cast<float>((1U << (23 - (4 * (i % 4)))) + zero);
    }
    return zeros;
  }();

  Floats halves_[2];
  std::conditional_t<kOneGroup, const float*, Floats> zeros_;
};

template <class Format, int Span>
using AffineDecoder =
    std::conditional_t<kTableFitsVector, AffineTableDecoder<Format, Span>, AffineMaskDecoder<Format, Span>>;

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
