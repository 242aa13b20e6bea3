// Apple's routes for products that reading or decoding the weight dominates.
#pragma once

#include <vector>

#include "core/backend.hpp"

namespace tilewright::metal {

/// `dense` multiplies a weight that has been expanded. It must need no workspace.
void add_weight_routes(RouteTable& table, const GemmRoute& dense);

}  // namespace tilewright::metal
