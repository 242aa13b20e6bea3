// The epilogue on a few adjacent columns. It tests each flag once for them all, and moves whole vectors where it can.
#pragma once

#include "kernels/common/vec.hpp"
#include "kernels/epilogue/params.hpp"

namespace tilewright {

/// Loads the first `count` of N floats. The others are zero.
template <int N>
TW_FN Array<float, N> load_vec(const TW_GLOBAL void* data, DType dtype, int64_t offset, int64_t stride, int count) {
  if (dtype == DType::f32) {
    return decode<DType::f32, N>(
        load_elements<4, N>(static_cast<const TW_GLOBAL uint32_t*>(data) + offset, stride, count));
  }
  const Words<N / 2> words =
      load_elements<2, N / 2>(static_cast<const TW_GLOBAL uint16_t*>(data) + offset, stride, count);
  return dtype == DType::bf16 ? decode<DType::bf16, N>(words) : decode<DType::f16, N>(words);
}

template <int N>
TW_FN void store_vec(MatrixRef out, int64_t offset, int count, Array<float, N> values) {
  if (out.dtype == DType::f32) {
    return store_elements<4>(static_cast<TW_GLOBAL uint32_t*>(out.data) + offset, out.col_stride, count,
                             encode<DType::f32>(values));
  }
  const Words<N / 2> words = out.dtype == DType::bf16 ? encode<DType::bf16>(values) : encode<DType::f16>(values);
  store_elements<2>(static_cast<TW_GLOBAL uint16_t*>(out.data) + offset, out.col_stride, count, words);
}

template <int N>
TW_FN Array<float, N> load_vec_or(VectorRef vector, int64_t batch, int64_t index, int count, float absent) {
  if (vector.data != nullptr) {
    return load_vec<N>(vector.data, vector.dtype, (batch * vector.batch_stride) + (index * vector.stride),
                       vector.stride, count);
  }
  Array<float, N> values;
  TW_UNROLL
  for (int i = 0; i < N; ++i) values[i] = absent;
  return values;
}

template <int N>
TW_FN void add_residual(MatrixRef residual, int64_t offset, int count, TW_THREAD Array<float, N>& values) {
  const Array<float, N> terms = load_vec<N>(residual.data, residual.dtype, offset, residual.col_stride, count);
  TW_UNROLL
  for (int i = 0; i < N; ++i) values[i] += terms[i];
}

/// The epilogue of `direct`, `pingpong` and the split-K reduction. A body calls `columns` once for some adjacent
/// columns, and then `finish` for each row of them.
template <class ElementOp>
struct VecEpilogue {
  /// Epilogues written for version 0.1.0 derive from the stock one, and call their base by this name.
  using StockEpilogue = VecEpilogue<Identity>;

  template <int N>
  struct Columns {
    Array<float, N> scale, bias, up_scale, up_bias;
    int64_t first;
    int count;
  };

  template <int N>
  static TW_FN Columns<N> columns(const TW_THREAD EpilogueParams& params, int64_t batch, int64_t first, int count) {
    Columns<N> cols{load_vec_or<N>(params.col_scale, batch, first, count, 1.0F),
                    load_vec_or<N>(params.bias, batch, first, count, 0.0F),
                    {},
                    {},
                    first,
                    count};
    if (is_gated(params.activation)) {
      cols.up_scale = load_vec_or<N>(params.col_scale, batch, first + params.up_offset, count, 1.0F);
      cols.up_bias = load_vec_or<N>(params.bias, batch, first + params.up_offset, count, 0.0F);
    }
    return cols;
  }

  /// Only gated activations read `up_acc`.
  template <int N>
  static TW_FN void finish(const TW_THREAD EpilogueParams& params, const TW_THREAD Columns<N>& cols, int64_t batch,
                           int64_t row, Array<float, N> acc, Array<float, N> up_acc) {
    const float row_scale = element_or(params.row_scale, batch, row, 1.0F);
    TW_UNROLL
    for (int i = 0; i < N; ++i) {
      acc[i] = ElementOp::apply(scale_and_bias(acc[i], row_scale, cols.scale[i], cols.bias[i]));
      up_acc[i] = ElementOp::apply(scale_and_bias(up_acc[i], row_scale, cols.up_scale[i], cols.up_bias[i]));
    }
    visit(params.activation, ActivateAll<N>{acc.items, up_acc.items});
    if (params.residual.data != nullptr) {
      add_residual(params.residual, offset_of(params.residual, batch, row, cols.first), cols.count, acc);
    }
    store_vec(params.out, offset_of(params.out, batch, row, cols.first), cols.count, acc);
  }
};

using StockEpilogue = VecEpilogue<Identity>;

/// Finishes one output, for kernels whose threads hold no neighbouring columns. Two is the shortest vector.
TW_FN void finish_element(const TW_THREAD EpilogueParams& params, int64_t batch, int64_t row, int64_t col, float acc,
                          float up_acc) {
  StockEpilogue::finish<2>(params, StockEpilogue::columns<2>(params, batch, col, 1), batch, row, {{acc}}, {{up_acc}});
}

}  // namespace tilewright
