// A transposing copy of elements of any type.
#pragma once

#include "cpu/simd/vectors.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// Interleaving the first half of the rows with the second, once for each bit of a row's number, transposes a square.
template <class Block>
void transpose_as(const Transposition& job) {
  constexpr int kSize = sizeof(Block{}[0]);
  constexpr int kSide = kBlockBytes / kSize;
  const auto [source, source_pitch, target, target_pitch, rows, cols, bytes] = job;
  for (int64_t next_row = 0; next_row < rows; next_row += kSide) {
    for (int64_t next_col = 0; next_col < cols; next_col += kSide) {
      // The last squares overlap those before them.
      const int64_t row = lesser(next_row, rows - kSide);
      const int64_t col = lesser(next_col, cols - kSide);
      Block lines[kSide];
      TW_UNROLL_ALL
      for (int i = 0; i < kSide; ++i) lines[i] = load<Block>(source + ((((col + i) * source_pitch) + row) * kSize));
      TW_UNROLL_ALL
      for (int bit = 1; bit < kSide; bit *= 2) {
        Block mixed[kSide];
        TW_UNROLL_ALL
        for (int i = 0; i < kSide / 2; ++i) {
          mixed[2 * i] = shuffle<interleaved<0>>(lines[i], lines[i + (kSide / 2)]);
          mixed[(2 * i) + 1] = shuffle<interleaved<1>>(lines[i], lines[i + (kSide / 2)]);
        }
        TW_UNROLL_ALL
        for (int i = 0; i < kSide; ++i) lines[i] = mixed[i];
      }
      TW_UNROLL_ALL
      for (int i = 0; i < kSide; ++i) store(lines[i], target + ((((row + i) * target_pitch) + col) * kSize));
    }
  }
}

inline void transpose(const Transposition& job) {
  (job.element_bytes == 4 ? transpose_as<FloatBlock> : transpose_as<ShortBlock>)(job);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
