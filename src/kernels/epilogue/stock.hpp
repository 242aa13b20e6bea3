// The stock epilogue: out = act(sum * row_scale * col_scale + bias) + residual, in fp32, rounded once.
#pragma once

#include "kernels/common/numeric.hpp"
#include "kernels/common/operands.hpp"

namespace tilewright {

struct EpilogueParams {
  MatrixRef out;
  MatrixRef residual;     ///< absent when its data is null; may be `out` itself
  VectorRef row_scale;    ///< fp32, by row
  VectorRef col_scale;    ///< fp32, by weight row
  VectorRef bias;         ///< by weight row
  int64_t up_offset = 0;  ///< swiglu: output column j pairs weight rows j and j + up_offset
  Activation activation = Activation::none;
};

/// SiLU and tanh-GELU are both x * sigmoid(x * (a + b * x * x)). The terms here carry a factor of -log2(e).
struct SigmoidTerms {
  float linear, cubic;
};

TW_FN SigmoidTerms sigmoid_terms(Activation activation) {
  return activation == Activation::gelu_tanh ? SigmoidTerms{-2.3022082F, -0.10294324F}
                                             : SigmoidTerms{-1.442695041F, 0.0F};
}

TW_FN float sigmoid_weighted(float x, SigmoidTerms terms) {
  return x * fast_reciprocal(1.0F + fast_exp2(x * fused_multiply_add(terms.cubic * x, x, terms.linear)));
}

TW_FN float silu(float x) { return x * fast_reciprocal(1.0F + fast_exp2(x * -1.442695041F)); }

/// Uses Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 of erf, has no branch, and runs on Metal.
TW_FN float gelu(float x) {
  const float t = fast_reciprocal(fused_multiply_add(x < 0.0F ? -x : x, 0.23164189F, 1.0F));
  float series = fused_multiply_add(0.5307027145F, t, -0.7265760135F);
  series = fused_multiply_add(series, t, 0.7107068705F);
  series = fused_multiply_add(series, t, -0.142248368F);
  series = fused_multiply_add(series, t, 0.127414796F);
  const float tail = series * t * fast_exp2(x * x * -0.72134752F);
  return x * (x < 0.0F ? tail : 1.0F - tail);
}

/// Keeps NaN.
TW_FN float relu(float x) { return x < 0.0F ? 0.0F : x; }

/// For swiglu this is the gate's function.
TW_FN float activate(Activation activation, float x) {
  switch (activation) {
    case Activation::none: return x;
    case Activation::relu: return relu(x);
    case Activation::gelu: return gelu(x);
    default: return sigmoid_weighted(x, sigmoid_terms(activation));
  }
}

TW_FN float element_or(VectorRef vector, int64_t batch, int64_t index, float absent) {
  if (vector.data == nullptr) return absent;
  return load_float(vector.data, vector.dtype, (batch * vector.batch_stride) + (index * vector.stride));
}

TW_FN float scale_and_bias(float sum, float row_scale, float col_scale, float bias) {
  return fused_multiply_add(sum * row_scale, col_scale, bias);
}

/// Finishes and stores one output element. `up_sum` is read for swiglu only.
TW_FN void finish_element(const TW_THREAD EpilogueParams& params, int64_t batch, int64_t row, int64_t col, float sum,
                          float up_sum) {
  const float row_scale = element_or(params.row_scale, batch, row, 1.0F);
  float value = scale_and_bias(sum, row_scale, element_or(params.col_scale, batch, col, 1.0F),
                               element_or(params.bias, batch, col, 0.0F));
  value = activate(params.activation, value);
  if (params.activation == Activation::swiglu) {
    const int64_t up = col + params.up_offset;
    value *= scale_and_bias(up_sum, row_scale, element_or(params.col_scale, batch, up, 1.0F),
                            element_or(params.bias, batch, up, 0.0F));
  }
  if (params.residual.data != nullptr) {
    value += load_float(params.residual.data, params.residual.dtype, offset_of(params.residual, batch, row, col));
  }
  store_float(params.out.data, params.out.dtype, offset_of(params.out, batch, row, col), value);
}

}  // namespace tilewright
