// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 56.7,
    .block_ns = 1130,
    .k_wave_ns = 5.13,
    .search_ns = 1020,
    .turn_ns = 206,
    .prefetched_turn = 0.867,
    .fragment_ns = 1.56,
    .dequant_ns = 1.87,
    .fp4_ns = 0.668,
    .short_groups_ns = 0.226,
    .tokens_ns = 4.29,
    .token_ns = 0.427,
    .prefetch_ns = 0.0671,
    .stream_efficiency = 0.815,
    .short_runs = 0.0032,
    .prefetched_rows = 1.07,
    .further_tiles = 0.175,
    .exposed_wait = 1.06,
    .tail = 1.02,
};

}  // namespace tilewright::gpu
