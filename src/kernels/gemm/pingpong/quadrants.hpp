// A wave's registers: one half of A, both halves of the weight, and the four quadrants of accumulators.
#pragma once

#include "kernels/gemm/pingpong/tile.hpp"

namespace tilewright::pingpong {

/// With `Scaled`, each stage's products are summed apart and then added in fp32, times a factor for each column.
template <class Gpu, class Op, class Tile, bool Scaled>
class Quadrants {
 public:
  using Acc = typename Op::Acc;
  static constexpr int kRows = 2 * Tile::kAFragments * Op::kRows;
  using Factors = Array<float, Tile::kVec>;
  using Vecs = Array<Array<Acc, Tile::kVec>, kRows>;

  TW_DEVICE explicit Quadrants(int thread) : lane_(thread % Gpu::kLanes), wave_(thread / Gpu::kLanes) {}

  TW_DEVICE void load_a(int address) { load(a_, address + (first_row() * Tile::kRowBytes), Op::a_cell(lane_)); }

  TW_DEVICE void load_w(int half, int address) {
    load(w_[half], address + (first_w_row() * Tile::kRowBytes), Op::w_cell(lane_));
  }

  /// `a_half` is the one that was loaded last.
  TW_DEVICE void multiply(int a_half, int w_half, const Factors& factors) {
    Quadrant& acc = acc_[a_half][w_half];
    if constexpr (Scaled) {
      Quadrant part{};
      accumulate(part, w_half);
      TW_UNROLL
      for (int row = 0; row < kRows / 2; ++row) {
        TW_UNROLL
        for (int c = 0; c < Tile::kVec; ++c)
          at(acc, row, c) = fused_multiply_add(at(part, row, c), factors[c], at(acc, row, c));
      }
    } else {
      accumulate(acc, w_half);
    }
  }

  /// The lane's accumulators in one half of the columns. Vector i is of tile row `row(i)`, and starts at
  /// `first_column()`.
  [[nodiscard]] TW_DEVICE Vecs vecs(int w_half) {
    constexpr Acc kUnit = Op::kFnuz ? 4 : 1;  // FNUZ reads each operand's code as half its value
    Vecs vecs;
    TW_UNROLL
    for (int i = 0; i < kRows; ++i) {
      TW_UNROLL
      for (int c = 0; c < Tile::kVec; ++c) vecs[i][c] = kUnit * at(acc_[i / (kRows / 2)][w_half], i % (kRows / 2), c);
    }
    return vecs;
  }

  [[nodiscard]] TW_DEVICE int row(int i) const {
    const int fragment = i / Op::kRows;
    return (fragment / Tile::kAFragments * Tile::kHalfRows) + first_row() +
           (fragment % Tile::kAFragments * kFragmentRows) + Op::row(lane_, i % Op::kRows);
  }

  [[nodiscard]] TW_DEVICE int first_column() const { return first_w_row() + (Op::quarter(lane_) * Tile::kVec); }

  /// The column that a row of a weight half must hold for each lane's accumulators to be adjacent.
  static TW_FN int column_of(int w_row) {
    constexpr int kWidth = Tile::kWFragments * kFragmentRows;
    const int column = Op::column(w_row % kFragmentRows);
    return (w_row / kWidth * kWidth) + (column / 4 * Tile::kVec) + (w_row % kWidth / kFragmentRows * 4) + (column % 4);
  }

 private:
  template <int Count>
  using Fragments = Array<Array<Chunk, Tile::kKGroups>, Count>;
  using Quadrant = Array<Array<Array<Array<Acc, 4>, Op::kRows>, Tile::kWFragments>, Tile::kAFragments>;

  static TW_DEVICE Acc& at(Quadrant& acc, int row, int c) {
    return acc[row / Op::kRows][c / 4][row % Op::kRows][c % 4];
  }

  [[nodiscard]] TW_DEVICE int first_row() const { return wave_ / kWavesPerGroup * Tile::kAFragments * kFragmentRows; }
  [[nodiscard]] TW_DEVICE int first_w_row() const { return wave_ % kWavesPerGroup * Tile::kWFragments * kFragmentRows; }

  template <int Count>
  static TW_DEVICE void load(Fragments<Count>& fragments, int address, ChunkCoord cell) {
    TW_UNROLL
    for (int k = 0; k < Tile::kKGroups; ++k) {
      const int first = (address + Tile::offset(cell)) ^ (k * Tile::kFragmentChunks * kChunkBytes);
      TW_UNROLL
      for (int i = 0; i < Count; ++i)
        Gpu::read_fragment(fragments[i][k], first + (i * kFragmentRows * Tile::kRowBytes));
    }
  }

  TW_DEVICE void accumulate(Quadrant& acc, int w_half) {
    TW_UNROLL
    for (int k = 0; k < Tile::kKGroups; k += Op::kSpan) {
      TW_UNROLL
      for (int m = 0; m < Tile::kAFragments; ++m) {
        TW_UNROLL
        for (int n = 0; n < Tile::kWFragments; ++n) Op::multiply(acc[m][n], &a_[m][k], &w_[w_half][n][k]);
      }
    }
  }

  Fragments<Tile::kAFragments> a_{};
  Array<Fragments<Tile::kWFragments>, 2> w_{};
  Array<Array<Quadrant, 2>, 2> acc_{};
  int lane_, wave_;
};

}  // namespace tilewright::pingpong
