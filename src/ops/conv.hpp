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

/// The matrix product with one batch entry for each group.
GemmCall product_of(Convolution conv);

/// Plans a convolution whose output and axes are those of its image with each pixel doubled. The output is not empty.
Call plan_upsampled(const Convolution& conv, std::string_view algo);

}  // namespace tilewright
