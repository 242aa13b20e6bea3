// A validated convolution, before it is stated as a matrix product. One of two axes has a depth of 1.
#pragma once

#include <tilewright/tensor.hpp>

#include "core/alignment.hpp"
#include "core/problem.hpp"
#include "core/staging.hpp"

namespace tilewright {

struct Convolution {
  /// The first of the three axes along which the filter moves. The views have their channels before it.
  static constexpr int kDepth = 2;
  static constexpr int kHeight = kDepth + 1, kWidth = kDepth + 2;

  struct Axis {
    int64_t stride = 1, before = 0, dilation = 1;  ///< The padding after the image follows from the output's extent.
  };

  TensorView image;   ///< This is (B, C, D, H, W), and so are the output and the residual.
  TensorView weight;  ///< This is (F, C / groups, T, R, S).
  TensorView out;
  OptionalView residual;
  std::array<Axis, 3> axes;
  GemmProblem problem;     ///< It has its batch of groups, n, options, bias and activation.
  bool upsamples = false;  ///< The output and the axes are those of the image with each pixel doubled along H and W.

  /// `axis` is one of the views'.
  [[nodiscard]] const Axis& along(int axis) const { return axes[axis - kDepth]; }

  /// Upsampling runs four products on one image. Unaligned channels are padded once for all, unless they are so few
  /// that a thin kernel takes them as they are.
  [[nodiscard]] int64_t folded_channels() const {
    const int64_t channels = weight.shape[1];
    const bool pads = upsamples && problem.batch == 1 && channels > 16 && !keeps_alignment(channels, 2, image.dtype);
    return pads ? padded_columns(channels, image.dtype) : channels;
  }
};

inline Features features_of(const Convolution& conv) {
  const EpilogueParams& epilogue = conv.problem.epilogue;
  Features features{conv.image.dtype == DType::f32 ? Feature::f32_inputs : Feature::half_inputs};
  features.add_if(epilogue.bias.data != nullptr, Feature::bias);
  features.add_if(epilogue.activation != Activation::none, Feature::activation);
  features.add_if(conv.residual.has_value(), Feature::residual);
  features.add_if(conv.upsamples, Feature::upsampling);
  return features;
}

}  // namespace tilewright
