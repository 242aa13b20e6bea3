// tuning/fit.py writes this file.
#pragma once

#include "kernels/gemm/stream/host/cost_model.hpp"

namespace tilewright::gpu {

inline constexpr StreamConstants kStreamConstants{
    .launch_ns = 52.8,
    .block_ns = 1130,
    .k_wave_ns = 5.42,
    .search_ns = 1040,
    .turn_ns = 207,
    .prefetched_turn = 0.87,
    .fragment_ns = 1.74,
    .dequant_ns = 1.66,
    .fp4_ns = 0.698,
    .short_groups_ns = 0.188,
    .tokens_ns = 4.34,
    .token_ns = 0.419,
    .prefetch_ns = 0.0779,
    .stream_efficiency = 0.811,
    .short_runs = 0.00287,
    .prefetched_rows = 1.07,
    .further_tiles = 0.178,
    .exposed_wait = 1.04,
    .tail = 1.03,
};

}  // namespace tilewright::gpu
