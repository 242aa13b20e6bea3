// The MMA op for AMX: a strip of broadcast lines times a panel of packed ones, summed in 2 x 2 tile registers.
#pragma once

#include "cpu/simd/loaders.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// The lines that one product prefetches, a cache line of each in every step.
struct Share {
  Ahead ahead;
  int first = 0, lines = 0;

  TW_SIMD_INLINE void prefetch_step(int step) const {
    uintptr_t at = ahead.start + (first * ahead.line_bytes) + (step * ahead.bytes_in_16_words);
    for (int i = 0; i < lines && ahead.start != 0; ++i, at += ahead.line_bytes) prefetch(at);
  }
};

struct TileProduct {
  Strip strip;
  const int* offsets = nullptr;  ///< If this is set, it has each step's offset in the strip.
  const float* panel;
  int words;  ///< This is a multiple of a tile's side.
  float* acc;
  int pitch;
  bool first;  ///< If true, the accumulators hold nothing yet.
  Share next_strip, next_block;
};

/// `TileUnit` has the instructions. A panel's words already lie as they want their second operand.
template <class TileUnit, DType Type>
struct AmxOp {
  using Unit = TileUnit;
  static constexpr int kStrip = 2 * kAmxSide;
  static constexpr int kPerWord = 4 / size_of(Type);
  static constexpr bool kAsStored = true;
  static constexpr bool kCorrected = false;

  /// The strip and the panel each have one tile's lines, or two tiles'.
  static TW_SIMD_INLINE void multiply(const TileProduct& product, int lines, int width) {
    if (lines > kAmxSide) return width > kAmxSide ? multiply<2, 2>(product) : multiply<2, 1>(product);
    return width > kAmxSide ? multiply<1, 2>(product) : multiply<1, 1>(product);
  }

 private:
  // The first four registers hold sums.
  static constexpr int kUpper = 4, kLower = 5, kLeft = 6, kRight = 7;

  template <int Sums, int A, int B>
  static TW_SIMD_INLINE void accumulate() {
    if constexpr (Type == DType::i8) {
      Unit::template accumulate_int8<Sums, A, B>();
    } else {
      Unit::template accumulate_bf16<Sums, A, B>();
    }
  }

  template <int Sums>
  static TW_SIMD_INLINE float* sums_of(const TileProduct& product) {
    return product.acc + (((Sums / 2 * product.pitch) + (Sums % 2)) * kAmxSide);
  }

  template <int Sums>
  static TW_SIMD_INLINE void resume(const TileProduct& product) {
    if (product.first) return Unit::template zero<Sums>();
    Unit::template stream<Sums>(sums_of<Sums>(product), product.pitch);
  }

  /// Sums go on from chunk to chunk a tile's depth at a time, so no tiling changes their bits. Tile registers are not
  /// renamed, so each is loaded just before its first use, which leaves the most time for its last use to end.
  template <int Down, int Across>
  static TW_NOINLINE void multiply(const TileProduct& shared) {
    constexpr int kWidth = Across * kAmxSide;
    const TileProduct product = shared;  // The instructions clobber memory, but not a local copy.
    resume<0>(product);
    if constexpr (Across == 2) resume<1>(product);
    if constexpr (Down == 2) resume<2>(product);
    if constexpr (Down == 2 && Across == 2) resume<3>(product);
    const int64_t pitch = product.strip.pitch;
    const float* panel = product.panel;
    for (int step = 0; step < product.words / kAmxSide; ++step, panel += kAmxSide * kWidth) {
      const float* const strip =
          product.strip.words + (product.offsets != nullptr ? product.offsets[step] : step * kAmxSide);
      Unit::template load<kUpper>(strip, pitch);
      Unit::template stream<kLeft>(panel, kWidth);
      accumulate<0, kUpper, kLeft>();
      if constexpr (Across == 2) {
        Unit::template stream<kRight>(panel + kAmxSide, kWidth);
        accumulate<1, kUpper, kRight>();
      }
      product.next_strip.prefetch_step(step);
      if constexpr (Down == 2) {
        Unit::template load<kLower>(strip + (kAmxSide * pitch), pitch);
        accumulate<2, kLower, kLeft>();
        if constexpr (Across == 2) accumulate<3, kLower, kRight>();
      }
      product.next_block.prefetch_step(step);
    }
    Unit::template store<0>(sums_of<0>(product), product.pitch);
    if constexpr (Across == 2) Unit::template store<1>(sums_of<1>(product), product.pitch);
    if constexpr (Down == 2) Unit::template store<2>(sums_of<2>(product), product.pitch);
    if constexpr (Down == 2 && Across == 2) Unit::template store<3>(sums_of<3>(product), product.pitch);
  }
};

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
