// AMX's instructions. Every tile register is configured as 16 rows of 16 words. Pitches are in words.
#pragma once

#include <cstdint>

namespace tilewright::cpu {

/// The instructions are in assembly because GCC's intrinsics take no template argument for a register, and do not tell
/// the compiler that they read memory. The tiles are configured while an object lives.
class TileUnit {
 public:
  TileUnit() { asm volatile("ldtilecfg %0" : : "m"(kConfig)); }
  /// Released tiles cost nothing in a context switch, and do not keep the core from sleeping.
  ~TileUnit() { asm volatile("tilerelease"); }
  TileUnit(const TileUnit&) = delete;
  TileUnit& operator=(const TileUnit&) = delete;

  template <int Tile>
  static void zero() {
    asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
  }

  template <int Tile>
  static void load(const float* from, int64_t pitch) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(Tile) : "memory");
  }

  /// Hints that the rows need not stay in L1.
  template <int Tile>
  static void stream(const float* from, int64_t pitch) {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(Tile) : "memory");
  }

  template <int Tile>
  static void store(float* to, int64_t pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(pitch), "i"(Tile) : "memory");
  }

  /// Sums[i][j] gains the products of the elements of A[i][l] with those of B[l][j], for each l. Subnormal inputs and
  /// sums count as zero.
  template <int Sums, int A, int B>
  static void accumulate_bf16() {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
  }

  /// Both operands are signed, and nothing saturates.
  template <int Sums, int A, int B>
  static void accumulate_int8() {
    asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
  }

 private:
  struct alignas(64) Config {
    uint8_t palette, start_row, reserved[14];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };
  static constexpr Config kConfig{
      .palette = 1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64}, .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
};

}  // namespace tilewright::cpu
