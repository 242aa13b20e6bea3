// Products with a few rows, which would leave a matrix unit idle. Each group of 32 lanes sums one output column.
#pragma once

#include "kernels/formats/weight_vec.hpp"
#include "kernels/gemm/params.hpp"

namespace tilewright::gemv {

TW_CONSTANT int kLanes = 32;
TW_CONSTANT int kColumns = 8;  ///< A block takes this many columns.
TW_CONSTANT int kThreads = kColumns * kLanes;
TW_CONSTANT int kMostRows = 8;
TW_CONSTANT int kVec = 8;
TW_CONSTANT int kLaneDepth = 2 * kVec;  ///< A lane takes this much k in one step, which one nvfp4 scale covers.

/// A vector of a 16-bit matrix, with zeros from the end of k on.
template <DType Input>
TW_FN Array<float, kVec> vec_of(MatrixRef matrix, int64_t batch, int64_t row, int64_t k, int64_t k_end) {
  const TW_GLOBAL uint16_t* first =
      static_cast<const TW_GLOBAL uint16_t*>(matrix.data) + offset_of(matrix, batch, row, k);
  return decode<Input, kVec>(load_elements<2, kVec / 2>(first, matrix.col_stride, at_most(k_end - k, kVec)));
}

template <DType Input, bool Packed>
TW_FN Array<float, kVec> weights_of(const TW_THREAD GemmParams& params, int64_t batch, int64_t w_row, int64_t k) {
  if constexpr (Packed) {
    const WeightVec<kVec> codes = fetch_weight_vec<WeightLayout::rows, kVec>(params.packed, w_row, k);
    return decode_weight_vec<WeightLayout::rows>(params.packed, w_row, k, codes);
  } else {
    return vec_of<Input>(params.w, batch, w_row, k, params.k_end);
  }
}

/// Lane i gets the product of row i with one weight row.
template <class Gpu, DType Input, bool Packed>
TW_DEVICE float multiply(const TW_THREAD GemmParams& params, int64_t batch, int64_t w_row, int lane) {
  Array<float, kMostRows> acc{};
  for (int64_t turn = int64_t{lane} * kLaneDepth; turn < params.k_end; turn += int64_t{kLanes} * kLaneDepth) {
    const bool scaled = Packed && params.packed.block_scales != nullptr;
    const float scale = scaled ? block_scale_at(params.packed, w_row, turn) : 1.0F;
    for (int64_t k = turn; k < lesser(turn + kLaneDepth, params.k_end); k += kVec) {
      const Array<float, kVec> weights = weights_of<Input, Packed>(params, batch, w_row, k);
      TW_UNROLL
      for (int row = 0; row < kMostRows; ++row) {
        if (row >= params.m) continue;
        const Array<float, kVec> inputs = vec_of<Input>(params.a, batch, row, k, params.k_end);
        float part = 0.0F;
        TW_UNROLL
        for (int i = 0; i < kVec; ++i) part = fused_multiply_add(inputs[i], weights[i], part);
        acc[row] = fused_multiply_add(part, scale, acc[row]);
      }
    }
  }
  float own = 0.0F;
  TW_UNROLL
  for (int row = 0; row < kMostRows; ++row) {
    if (row >= params.m) continue;
    const float total = Gpu::sum_over_lanes(acc[row]);
    if (row == lane) own = total;
  }
  return own;
}

template <class Gpu, DType Input, bool Packed>
TW_DEVICE void body(const TW_THREAD GemmParams& params, ThreadId id) {
  const Assignment work = find_work(params, id.block);
  const int64_t col = (int64_t{work.tile.col} * kColumns) + (id.local / kLanes);
  if (col >= params.cols) return;
  const auto lane = static_cast<int>(id.local % kLanes);
  const float sum = multiply<Gpu, Input, Packed>(params, work.batch, col, lane);
  const float up_sum =
      params.gated ? multiply<Gpu, Input, Packed>(params, work.batch, col + params.epilogue.up_offset, lane) : 0.0F;
  if (lane < params.m) finish_element(params.epilogue, work.batch, lane, col, sum, up_sum);
}

}  // namespace tilewright::gemv
