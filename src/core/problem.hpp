// Validated calls. Routes may trust everything here, and are never given an empty output.
#pragma once

#include <array>
#include <cstdint>

#include "kernels/conv1d/params.hpp"
#include "kernels/epilogue/stock.hpp"
#include "kernels/formats/layout.hpp"

namespace tilewright {

/// out[b, i, j] = epilogue(sum over l of a[b, i, l] * w[b, j, l]). Every matrix product and conv2d is one of these.
struct GemmProblem {
  int64_t batch = 1, m = 0, n = 0, k = 0;  ///< n counts weight rows; k may be 0
  MatrixRef a;                             ///< (m, k); for a convolution only data, dtype and batch_stride are set
  MatrixRef w;                             ///< (n, k), of a's type; for a convolution its col_stride is 1
  PackedRef packed;                        ///< replaces `w` when `is_packed`; batch is then 1
  ConvGeometry conv;
  EpilogueParams epilogue;
  Precision precision = Precision::full;
  bool is_packed = false;
  bool is_conv = false;
  bool batch_invariant = false;  ///< nothing that affects a row's bits may depend on m
  int64_t staged_bytes = 0;      ///< copied to or from scratch to give the route these strides: a cost to weigh

  [[nodiscard]] bool gated() const { return epilogue.activation == Activation::swiglu; }
  [[nodiscard]] int64_t out_cols() const { return gated() ? n / 2 : n; }
};

/// q[i, :] = round(x[i, :] * (limit / amax)) and scale[i] = amax / limit, where the limit is 127 or 448.
struct QuantizeRowsProblem {
  int64_t rows = 0, cols = 0;
  MatrixRef x, q;
  float* scale = nullptr;
  int64_t scale_stride = 1;
};

/// Copies elements between strided tensors of one type. Where `shape` exceeds `source_shape` it writes zeros.
struct CopyProblem {
  static constexpr int kMaxRank = 8;
  using Extents = std::array<int64_t, kMaxRank>;
  const void* source = nullptr;
  void* target = nullptr;
  int element_bytes = 0;
  int rank = 0;
  Extents shape{}, source_shape{}, source_strides{}, target_strides{};
};

}  // namespace tilewright
