// The ways of running a validated convolution.
#pragma once

#include "core/convolution.hpp"
#include "core/work.hpp"
#include "ops/gemm.hpp"

namespace tilewright {

Conv3dGeometry with_depth(const Conv2dGeometry& flat);

/// Validates a convolution over 2 or 3 `axes`, and finds or allocates its output.
Convolution read_convolution(Arguments& arguments, int axes, bool upsamples, const TensorView& x,
                             const TensorView& weight, const Output& out, const Conv3dGeometry& geometry,
                             const Epilogue& epilogue, const Options& options);

/// The output is not empty.
std::shared_ptr<const Work> convolution_work(const Convolution& conv, std::string_view algo);

/// A depthwise filter stays a convolution, because as a product it would be a batch of single elements.
bool is_pointwise(const Convolution& conv);

/// The matrix product with one batch entry for each group. It takes no notice of `upsamples`.
GemmCall product_of(Convolution conv);

/// The matrix products of a convolution that upsamples.
std::shared_ptr<const Work> upsampled_work(const Convolution& conv, std::string_view algo);

}  // namespace tilewright
