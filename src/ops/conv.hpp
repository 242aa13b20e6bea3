// A validated convolution. One of two axes has a depth of 1.
#pragma once

#include "ops/gemm.hpp"

namespace tilewright {

struct Convolution {
  /// The first of the three axes along which the filter moves. The views have their channels before it.
  static constexpr int kDepth = 2;

  struct Axis {
    int64_t stride = 1, before = 0, dilation = 1;  ///< The padding after the image follows from the output's extent.
  };

  TensorView image;   ///< This is (B, C, D, H, W), and so are the output and the residual.
  TensorView weight;  ///< This is (F, C / groups, T, R, S).
  TensorView out;
  OptionalView residual;
  std::array<Axis, 3> axes;
  GemmProblem problem;  ///< It has its batch of groups, n, options, bias and activation.
};

/// The matrix product with one batch entry for each group.
GemmCall product_of(const Convolution& conv);

/// Plans a convolution whose output and axes are those of its image with each pixel doubled. The output is not empty.
Call plan_upsampled(const Convolution& conv, std::string_view algo);

}  // namespace tilewright
