// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 2590,
    .block_ns = 223,
    .k_wave_ns = 53,
    .search_ns = 2450,
    .turn_ns = 1000,
    .prefetched_turn = 0.847,
    .fragment_ns = 5.5,
    .dequant_ns = 1.1,
    .fp4_ns = 2.12,
    .tokens_ns = 3.88,
    .token_ns = 0.578,
    .prefetch_ns = 0.261,
    .stream_efficiency = 0.841,
    .short_runs = 0.00234,
    .prefetched_rows = 0.979,
    .further_tiles = 0.388,
    .tail = 0.00395,
};

}  // namespace tilewright::gpu
