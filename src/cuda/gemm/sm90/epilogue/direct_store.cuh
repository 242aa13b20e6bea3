// The fast store of narrow tiles, which have no staging. A lone warp takes several cycles for each instruction, and a
// small product waits for them all, so the addresses are worked out while the first k-tile loads.
#pragma once

#include "cuda/gemm/sm90/epilogue/store.cuh"
#include "kernels/common/vec.hpp"

namespace tilewright::cuda::sm90 {

/// The tile is swapped, and the output has 16-bit pairs of columns.
template <Tile T>
class DirectStore {
 public:
  TW_DEVICE void begin(const MatrixRef& out, SubtileCoord at) {
    const auto row = static_cast<int>(threadIdx.x % 32 / 4);
    const auto col = static_cast<int>(threadIdx.x % 4 * 2);
    first_ =
        ptx::opaque(static_cast<uint16_t*>(out.data) + offset_of(out, at.out_batch, at.row + row, 0) + at.col + col);
    TW_UNROLL
    for (int half = 0; half < 2; ++half)
      rows_[half] =
          static_cast<int>(ptx::opaque(static_cast<uint32_t>(col + (8 * half) < at.cols ? at.rows - row : 0)));
  }

  template <DType Type>
  TW_DEVICE void store(const MatrixRef& out, const Accumulators<T>& acc) const {
    TW_UNROLL
    for (int matrix = 0; matrix < T.n / 4; ++matrix) {
      const uint32_t pair = ptx::movmatrix(
          encode_pair<Type>(__uint_as_float(acc[0][2 * matrix]), __uint_as_float(acc[0][(2 * matrix) + 1])));
      const int down = matrix / 2 * 8;
      if (down < rows_[matrix % 2])
        *reinterpret_cast<uint32_t*>(first_ + (down * out.row_stride) + (matrix % 2 * 8)) = pair;
    }
  }

 private:
  uint16_t* first_ = nullptr;
  int rows_[2] = {};  ///< This many rows remain from the thread's first, for each of its two pairs of columns.
};

}  // namespace tilewright::cuda::sm90
