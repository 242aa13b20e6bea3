// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 2020,
    .block_ns = 53.4,
    .k_wave_ns = 72.1,
    .search_ns = 2460,
    .turn_ns = 969,
    .prefetched_turn = 0.833,
    .fragment_ns = 3.89,
    .dequant_ns = 1.5,
    .fp4_ns = 1.38,
    .tokens_ns = 5.09,
    .token_ns = 0.519,
    .prefetch_ns = 0.125,
    .stream_efficiency = 0.792,
    .short_runs = 0.004,
    .prefetched_rows = 1.04,
    .further_tiles = 0.493,
    .tail = 0.00511,
};

}  // namespace tilewright::gpu
