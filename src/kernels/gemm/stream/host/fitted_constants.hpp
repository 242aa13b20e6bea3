// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 2470,
    .block_ns = 222,
    .k_wave_ns = 45.4,
    .search_ns = 2670,
    .turn_ns = 971,
    .prefetched_turn = 0.846,
    .fragment_ns = 5.97,
    .dequant_ns = 0.645,
    .fp4_ns = 0.577,
    .tokens_ns = 4.18,
    .token_ns = 0.411,
    .prefetch_ns = 0.197,
    .stream_efficiency = 0.818,
    .short_runs = 0.00348,
    .prefetched_rows = 1.04,
    .further_tiles = 0.503,
    .tail = 0.00383,
};

}  // namespace tilewright::gpu
