// The `sliding` route of causal conv1d, for every GPU. It is made of jobs. A variant is a thread's number of tokens.
#pragma once

#include "core/route.hpp"

namespace tilewright::gpu {

const Conv1dRoute& sliding_conv1d_route();

}  // namespace tilewright::gpu
