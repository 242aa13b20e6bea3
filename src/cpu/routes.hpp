// The CPU back end's routes. Each function returns an object that lives as long as the program.
#pragma once

#include "core/backend.hpp"

namespace tilewright::cpu {

/// Adds nothing on a processor that has none of the SIMD targets.
void add_simd_routes(RouteTable& table);
const GemmRoute& loops_route();
void add_direct_routes(RouteTable& table);

void copy(CopyProblem problem);

}  // namespace tilewright::cpu
