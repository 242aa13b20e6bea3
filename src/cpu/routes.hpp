// The CPU back end's routes. Each function returns an object that lives as long as the program.
#pragma once

#include "core/backend.hpp"

namespace tilewright::cpu {

// These three need a SIMD target.
void add_conv_routes(RouteTable& table);
void add_product_routes(RouteTable& table);
void add_line_routes(RouteTable& table);

const GemmRoute& loops_route();
void add_direct_routes(RouteTable& table);

void copy(CopyProblem problem);

}  // namespace tilewright::cpu
