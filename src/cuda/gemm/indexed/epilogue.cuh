// The `indexed` kernel's epilogue. Sums pass through shared memory, so that lanes can follow the output's dense axis.
#pragma once

#include "cuda/gemm/indexed/tables.cuh"
#include "cuda/ptx/opaque.cuh"
#include "kernels/common/vec.hpp"

namespace tilewright::cuda::indexed {

template <Tile T>
class OutputTile {
 public:
  /// Each warp along k has a tile of sums after the tables.
  TW_DEVICE OutputTile(const Params& params, const Tables<T>& tables) : params_(params), tables_(tables) {}

  /// Takes the accumulators of one MMA, whose corner is at this row and column of the tile.
  TW_DEVICE void stage(int k_warp, int row, int col, const float (&acc)[4]) const {
    const uint32_t down = along_cols() ? pitch() : 4, right = along_cols() ? 4 : pitch();
    const uint32_t first = tables_.end + (k_warp * T.sums_bytes()) + ((row + (threadIdx.x % 32 / 4)) * down) +
                           ((col + (threadIdx.x % 4 * 2)) * right);
    TW_UNROLL
    for (int i = 0; i < 4; ++i) ptx::shared_at<float>(first + (i / 2 * 8 * down) + (i % 2 * right)) = acc[i];
  }

  /// A line is a row if lanes follow the columns. The tile has this many `rows` and `cols` within the output.
  TW_DEVICE void finish(int outer, int batch, int rows, int cols) const {
    const uint32_t lane = along_cols() ? threadIdx.x % T.n : threadIdx.x % T.m;
    const uint32_t own = along_cols() ? T.m + lane : lane, first_line = along_cols() ? 0 : T.m;
    const int step = along_cols() ? T.threads() / T.n : T.threads() / T.m;
    const OutputEntry own_entry = tables_.outputs[own];
    if (own_entry.offset == kNoOutput) return;
    const int64_t own_offset = params_.out.offset_of_batch(outer, batch) + own_entry.offset;
    void* const target =
        ptx::opaque(static_cast<char*>(params_.out.data) + (own_offset * (params_.out.dtype == DType::f32 ? 4 : 2)));
    TW_NO_UNROLL
    for (auto line = static_cast<int>(along_cols() ? threadIdx.x / T.n : threadIdx.x / T.m);
         line < (along_cols() ? rows : cols); line += kRun * step) {
      Array<int32_t, kRun> offsets;
      Array<float, kRun> values;
      TW_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const OutputEntry other = tables_.outputs[first_line + line + (i * step)];
        offsets[i] = other.offset;
        values[i] = sum_at(line + (i * step), lane) + (own_entry.bias + other.bias);
      }
      if (params_.activation != Activation::none)
        visit(params_.activation, ActivateAll<kRun, /*Gates=*/false>{values.items});
      if (const Operand& residual = params_.residual; residual.data != nullptr) {
        const int64_t first = residual.offset_of_batch(outer, batch) + tables_.residuals[own];
        TW_UNROLL
        for (int i = 0; i < kRun; ++i) {
          if (offsets[i] == kNoOutput) continue;
          values[i] +=
              load_float(residual.data, residual.dtype, first + tables_.residuals[first_line + line + (i * step)]);
        }
      }
      if (params_.out.dtype == DType::bf16) {
        scatter<DType::bf16>(target, offsets, values);
      } else if (params_.out.dtype == DType::f16) {
        scatter<DType::f16>(target, offsets, values);
      } else {
        scatter<DType::f32>(target, offsets, values);
      }
    }
  }

 private:
  static constexpr int kRun = lesser(T.m * T.n / T.threads(), 8);
  static_assert(kRun >= 2);

  [[nodiscard]] TW_DEVICE bool along_cols() const { return params_.out.lanes_along_cols; }
  [[nodiscard]] TW_DEVICE uint32_t pitch() const { return 4 * ((along_cols() ? T.n : T.m) + Tile::kSumPadding); }

  [[nodiscard]] TW_DEVICE float sum_at(uint32_t line, uint32_t lane) const {
    const uint32_t address = tables_.end + (line * pitch()) + (lane * 4);
    float sum = ptx::shared_at<float>(address);
    TW_UNROLL
    for (int k_warp = 1; k_warp < T.warps_k; ++k_warp)
      sum += ptx::shared_at<float>(address + (k_warp * T.sums_bytes()));
    return sum;
  }

  template <DType Type>
  static TW_DEVICE void scatter(void* target, const Array<int32_t, kRun>& offsets, const Array<float, kRun>& values) {
    const Vec<Type, kRun> words = encode<Type>(values);
    TW_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (offsets[i] != kNoOutput)
        static_cast<Bits<size_of(Type)>*>(target)[offsets[i]] = element_of<size_of(Type)>(words, i);
    }
  }

  const Params& params_;
  const Tables<T>& tables_;
};

}  // namespace tilewright::cuda::indexed
