// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 82.9,
    .block_ns = 1210,
    .k_wave_ns = 5.78,
    .search_ns = 1050,
    .turn_ns = 211,
    .prefetched_turn = 0.92,
    .fragment_ns = 1.7,
    .dequant_ns = 1.4,
    .fp4_ns = 0.575,
    .short_groups_ns = 0.165,
    .tokens_ns = 4.66,
    .token_ns = 0.427,
    .prefetch_ns = 0.0462,
    .stream_efficiency = 0.842,
    .short_runs = 0.00301,
    .prefetched_rows = 1.07,
    .further_tiles = 0.261,
    .exposed_wait = 0.968,
    .tail = 0.916,
};

}  // namespace tilewright::gpu
