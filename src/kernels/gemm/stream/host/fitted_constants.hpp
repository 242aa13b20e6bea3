// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 2410,
    .block_ns = 220,
    .k_wave_ns = 51.7,
    .search_ns = 2700,
    .turn_ns = 969,
    .prefetched_turn = 0.85,
    .fragment_ns = 6.4,
    .dequant_ns = 0.644,
    .fp4_ns = 0.636,
    .tokens_ns = 4.04,
    .token_ns = 0.395,
    .prefetch_ns = 0.205,
    .stream_efficiency = 0.824,
    .short_runs = 0.0036,
    .prefetched_rows = 1.06,
    .further_tiles = 0.494,
    .tail = 0.00415,
};

}  // namespace tilewright::gpu
