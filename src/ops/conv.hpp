// The ways of running a validated convolution.
#pragma once

#include "core/convolution.hpp"
#include "ops/gemm.hpp"

namespace tilewright {

/// The matrix product with one batch entry for each group.
GemmCall product_of(Convolution conv);

/// Plans a convolution whose output and axes are those of its image with each pixel doubled. The output is not empty.
Call plan_upsampled(const Convolution& conv, std::string_view algo);

}  // namespace tilewright
