// Transposition of elements of any type.
#pragma once

#include <bit>

#include "cpu/simd/vectors.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// Transposes the square that each block of the vectors makes. Interleaving the first half of a square's rows with the
/// second, once for each bit of a row's number, does that.
template <class Vector, int Side>
TW_SIMD_INLINE void transpose_squares(Vector (&lines)[Side]) {
  constexpr int kRounds = std::countr_zero(unsigned{Side});
  TW_UNROLL_ALL
  for (int round = 0; round < kRounds; ++round) {
    Vector mixed[Side];
    TW_UNROLL_ALL
    for (int i = 0; i < Side / 2; ++i) {
      mixed[2 * i] = shuffle<interleaved<0>>(lines[i], lines[i + (Side / 2)]);
      mixed[(2 * i) + 1] = shuffle<interleaved<1>>(lines[i], lines[i + (Side / 2)]);
    }
    TW_UNROLL_ALL
    for (int i = 0; i < Side; ++i) lines[i] = mixed[i];
  }
}

/// Four lines of `count` words, rounded up to a multiple of four, become that many lines of four.
TW_SIMD_INLINE void transpose_four(const float* from, int64_t from_pitch, int count, float* to, int64_t to_pitch) {
  for (int word = 0; word < count; word += 4) {
    FloatBlock lines[4];
    TW_UNROLL_ALL
    for (int i = 0; i < 4; ++i) lines[i] = load<FloatBlock>(from + (i * from_pitch) + word);
    transpose_squares(lines);
    TW_UNROLL_ALL
    for (int i = 0; i < 4; ++i) store(lines[i], to + ((word + i) * to_pitch));
  }
}

/// Reads a block from as many lines as a vector has elements, and writes a vector for each element of a block. Pitches
/// are in bytes.
template <class Vector>
TW_SIMD_INLINE void transpose_blocks(const void* from, int64_t from_pitch, void* to, int64_t to_pitch) {
  constexpr int kSide = kBlockBytes / sizeof(Vector{}[0]);
  Vector lines[kSide];
  TW_UNROLL_ALL
  for (int i = 0; i < kSide; ++i) {
    ByteBlock blocks[kBlocks];
    TW_UNROLL_ALL
    for (int j = 0; j < kBlocks; ++j) {
      blocks[j] = load<ByteBlock>(static_cast<const std::byte*>(from) + (((j * kSide) + i) * from_pitch));
    }
    lines[i] = as<Vector>(join_blocks(blocks));
  }
  transpose_squares(lines);
  TW_UNROLL_ALL
  for (int i = 0; i < kSide; ++i) store(lines[i], static_cast<std::byte*>(to) + (i * to_pitch));
}

template <class Vector>
void transpose_as(const Transposition& job) {
  constexpr int kSize = sizeof(Vector{}[0]);
  constexpr int kRows = kBlockBytes / kSize;
  constexpr int kCols = kVectorBytes / kSize;
  const auto [source, source_pitch, target, target_pitch, rows, cols, bytes] = job;
  // The next piece most likely continues along the lines that lie far apart, which are too many for the hardware to
  // follow.
  const bool goes_down = source_pitch > target_pitch;
  const int64_t source_ahead = (goes_down ? rows : cols * source_pitch) * kSize;
  const int64_t target_ahead = (goes_down ? rows * target_pitch : cols) * kSize;
  for (int64_t next_col = 0; next_col < cols; next_col += kCols) {
    for (int64_t next_row = 0; next_row < rows; next_row += kRows) {
      // The last blocks overlap those before them.
      const int64_t row = lesser(next_row, rows - kRows);
      const int64_t col = lesser(next_col, cols - kCols);
      const std::byte* const from = source + (((col * source_pitch) + row) * kSize);
      std::byte* const to = target + (((row * target_pitch) + col) * kSize);
      TW_UNROLL_ALL
      for (int i = 0; i < kRows; ++i) {
        const int64_t line = (next_row + i) % kCols;
        prefetch(reinterpret_cast<uintptr_t>(from) + source_ahead + (line * source_pitch * kSize));
        prefetch(reinterpret_cast<uintptr_t>(to) + target_ahead + (i * target_pitch * kSize));
      }
      transpose_blocks<Vector>(from, source_pitch * kSize, to, target_pitch * kSize);
    }
  }
}

inline void transpose(const Transposition& job) {
  (job.element_bytes == 4 ? transpose_as<Floats> : transpose_as<Shorts>)(job);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
