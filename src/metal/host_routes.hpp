// The CPU back end's routes named "metal". They lend host tensors to the GPU through unified memory, and wait for it.
#pragma once

#include "core/backend.hpp"

namespace tilewright::metal {

void add_host_routes(RouteTable& table);

}  // namespace tilewright::metal
