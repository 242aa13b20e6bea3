// What every epilogue computes: out = activation(op(acc * row_scale * col_scale + bias)) + residual, in fp32, rounded
// once. `op` is an element functor, which is the identity in the library's own kernels.
#pragma once

#include "kernels/common/operands.hpp"
#include "kernels/epilogue/activations.hpp"

namespace tilewright {

struct EpilogueParams {
  MatrixRef out;
  MatrixRef residual;     ///< It is absent when its data is null, and may be `out` itself.
  VectorRef row_scale;    ///< It has an fp32 value for each row.
  VectorRef col_scale;    ///< It has an fp32 value for each weight row.
  VectorRef bias;         ///< It has a value for each weight row.
  int64_t up_offset = 0;  ///< With a gated activation, output column j joins weight rows j and j + up_offset.
  Activation activation = Activation::none;
};

/// The stock element functor. Every GEMM body takes any struct with this member in its place.
struct Identity {
  static TW_FN float apply(float x) { return x; }
};

/// All kernels round in this order, so that they give the same bits.
template <class T>
TW_FN T scale_and_bias(T acc, T row_scale, T col_scale, T bias) {
  return fused_multiply_add(acc * row_scale, col_scale, bias);
}

TW_FN float element_or(VectorRef vector, int64_t batch, int64_t index, float absent) {
  if (vector.data == nullptr) return absent;
  return load_float(vector.data, vector.dtype, (batch * vector.batch_stride) + (index * vector.stride));
}

}  // namespace tilewright
