// What the shaders and the runtime must agree on, beyond the kernels' own headers.
#pragma once

#include "kernels/common/portable.hpp"

namespace tilewright::apple {

TW_CONSTANT int kJobThreads = 256;

/// A job with more indices than these blocks have threads takes several turns.
TW_CONSTANT int64_t kMostJobBlocks = 1 << 20;

}  // namespace tilewright::apple
