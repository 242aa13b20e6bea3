// The plan of a channels-first depthwise conv2d on small images, for a kernel whose vectors hold neighbouring channels.
#pragma once

#include <vector>

#include "core/convolution.hpp"

namespace tilewright::cpu {

struct SmallPlanes {
  static constexpr int kMostPixels = 256;  ///< A channel of the image has at most this many, and so has an output's.

  static bool takes(const Convolution& conv);

  explicit SmallPlanes(const Convolution& conv);

  /// Its `a`, output and residual are (image, channel, pixel), and its `w` is (channel, tap). m counts the channels.
  GemmProblem problem;
  int positions = 0;                       ///< A padded plane has this many.
  std::vector<int> inputs, outputs, taps;  ///< These are positions in it. An output's is that of its first tap.
};

}  // namespace tilewright::cpu
