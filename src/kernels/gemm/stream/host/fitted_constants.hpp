// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 2380,
    .block_ns = 243,
    .k_wave_ns = 80.3,
    .search_ns = 2510,
    .turn_ns = 946,
    .prefetched_turn = 0.867,
    .fragment_ns = 5.36,
    .dequant_ns = 0.594,
    .fp4_ns = 0.636,
    .tokens_ns = 5.22,
    .token_ns = 0.337,
    .prefetch_ns = 0.186,
    .stream_efficiency = 0.814,
    .short_runs = 0.00373,
    .prefetched_rows = 1.03,
    .further_tiles = 0.523,
    .tail = 0.00443,
};

}  // namespace tilewright::gpu
