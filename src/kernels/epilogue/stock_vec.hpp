// The stock epilogue on a run of adjacent columns. It tests each flag once a run, and moves whole vectors where it can.
#pragma once

#include "kernels/common/vec.hpp"
#include "kernels/epilogue/stock.hpp"

namespace tilewright {

/// The first `count` of N floats; the others are zero.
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

/// What a body asks of an epilogue: `columns` once for a run of columns, then `finish` for each row of it.
/// A body takes any type with these members.
struct StockEpilogue {
  template <int N>
  struct Columns {
    Array<float, N> scale, bias, up_scale, up_bias;
    int64_t first;
    int count;
  };

  template <int N>
  static TW_FN Columns<N> columns(const TW_THREAD EpilogueParams& params, int64_t batch, int64_t first, int count) {
    Columns<N> vec{load_vec_or<N>(params.col_scale, batch, first, count, 1.0F),
                   load_vec_or<N>(params.bias, batch, first, count, 0.0F),
                   {},
                   {},
                   first,
                   count};
    if (params.activation == Activation::swiglu) {
      vec.up_scale = load_vec_or<N>(params.col_scale, batch, first + params.up_offset, count, 1.0F);
      vec.up_bias = load_vec_or<N>(params.bias, batch, first + params.up_offset, count, 0.0F);
    }
    return vec;
  }

  /// `up_acc` is read for swiglu only.
  template <int N>
  static TW_FN void finish(const TW_THREAD EpilogueParams& params, const TW_THREAD Columns<N>& vec, int64_t batch,
                           int64_t row, Array<float, N> acc, Array<float, N> up_acc) {
    const float row_scale = element_or(params.row_scale, batch, row, 1.0F);
    TW_UNROLL
    for (int i = 0; i < N; ++i) acc[i] = scale_and_bias(acc[i], row_scale, vec.scale[i], vec.bias[i]);
    if (params.activation != Activation::none) {
      TW_UNROLL
      for (int i = 0; i < N; ++i) acc[i] = activate(params.activation, acc[i]);
    }
    if (params.activation == Activation::swiglu) {
      TW_UNROLL
      for (int i = 0; i < N; ++i) acc[i] *= scale_and_bias(up_acc[i], row_scale, vec.up_scale[i], vec.up_bias[i]);
    }
    if (params.residual.data != nullptr) {
      const Array<float, N> residual =
          load_vec<N>(params.residual.data, params.residual.dtype, offset_of(params.residual, batch, row, vec.first),
                      params.residual.col_stride, vec.count);
      TW_UNROLL
      for (int i = 0; i < N; ++i) acc[i] += residual[i];
    }
    store_vec(params.out, offset_of(params.out, batch, row, vec.first), vec.count, acc);
  }
};

}  // namespace tilewright
