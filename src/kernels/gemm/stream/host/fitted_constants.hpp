// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 2500,
    .block_ns = 1000,
    .k_wave_ns = 30,
    .search_ns = 500,
    .turn_ns = 900,
    .prefetched_turn = 0.7,
    .fragment_ns = 3,
    .dequant_ns = 2,
    .fp4_ns = 1,
    .tokens_ns = 2,
    .token_ns = 0.3,
    .prefetch_ns = 0.3,
    .stream_efficiency = 0.92,
    .short_runs = 0.05,
    .prefetched_rows = 1,
    .further_tiles = 0.1,
    .tail = 0.2,
};

}  // namespace tilewright::gpu
