// Seeded convolutions, checked against loops in double.
#pragma once

#include "model/operations.hpp"

namespace tilewright::model {

/// These stand for conv2d, upsampled_conv2d and conv3d.
enum class Convolution : uint8_t { flat, upsampled, volume };

/// The seed picks the geometry and the layouts. It returns how many algos ran.
int check_convolution(const Subject& subject, Convolution kind, DType input, unsigned seed);

}  // namespace tilewright::model
