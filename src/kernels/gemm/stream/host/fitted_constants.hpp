// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 51.2,
    .block_ns = 1120,
    .k_wave_ns = 4.74,
    .search_ns = 1030,
    .turn_ns = 203,
    .prefetched_turn = 0.869,
    .fragment_ns = 1.73,
    .dequant_ns = 1.67,
    .fp4_ns = 0.69,
    .short_groups_ns = 0.201,
    .tokens_ns = 4.32,
    .token_ns = 0.419,
    .prefetch_ns = 0.0787,
    .stream_efficiency = 0.814,
    .short_runs = 0.00299,
    .prefetched_rows = 1.07,
    .further_tiles = 0.178,
    .exposed_wait = 1.05,
    .tail = 1.05,
};

}  // namespace tilewright::gpu
