// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 2280,
    .block_ns = 453,
    .k_wave_ns = 87.4,
    .search_ns = 2550,
    .turn_ns = 943,
    .prefetched_turn = 0.919,
    .fragment_ns = 6.06,
    .dequant_ns = 0.744,
    .fp4_ns = 2.01,
    .tokens_ns = 4.08,
    .token_ns = 0.407,
    .prefetch_ns = 0.126,
    .stream_efficiency = 0.846,
    .short_runs = 0.00125,
    .prefetched_rows = 1.06,
    .further_tiles = 0.477,
    .tail = 0.00367,
};

}  // namespace tilewright::gpu
