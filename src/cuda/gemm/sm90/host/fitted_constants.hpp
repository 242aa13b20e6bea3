// tuning/fit.py writes this file.
#pragma once

#include "cuda/gemm/sm90/host/cost_model.hpp"

namespace tilewright::cuda::sm90 {

inline constexpr CostConstants kFittedConstants{
    .mma_cycle_ns = 0.638,
    .smem_kib_ns = 2.25,
    .operand_kib_ns = 1.96,
    .request_ns = 1.09,
    .straddling_requests = 1.44,
    .cold_requests = 0.785,
    .dequant_ns = 76.2,
    .dequant_column_ns = 0.595,
    .wide_dequant_ns = 65.9,
    .unit_change_ns = 5.62,
    .block_scales_share = 0.0391,
    .swapped_scales_share = 0.576,
    .k_tile_ns = 102,
    .promotion_ns = 71.2,
    .load_latency_ns = 1220,
    .one_warpgroup_mma = 1.14,
    .one_warpgroup_dequant = 1.33,
    .pingpong = 0.996,
    .two_mma_tiles = 1.06,
    .epilogue_ns = 1560,
    .store_ns = 28.2,
    .subtile_ns = 12.2,
    .activation_ns = 47.8,
    .residual_ns = 381,
    .narrow_store_ns = 59.4,
    .straddling_store_ns = 24.6,
    .narrow_store_exposed = 0.294,
    .epilogue_exposed = 0.162,
    .cold_start_ns = 585,
    .round_input_ns = 4380,
    .round_input_kib_ns = 0.881,
    .cluster_ns = 667,
    .large_cluster_ns = 564,
    .cluster_reduce_kib_ns = 47,
    .cluster_wave_ns = 2480,
    .workspace_reduce_ns = 2650,
    .workspace_kib_ns = 0.806,
    .dram_efficiency = 0.967,
    .reread_weights = 1.19,
    .split_packed_dram = 1.06,
    .narrow_reads = 1.05,
    .cold_activations = 2.94,
    .sm_dram_kib_ns = 20.9,
    .large_cluster_dram = 1.19,
    .l2_kib_ns = 0.0988,
    .power_cycle_ns = 0.155,
    .power_smem_kib_ns = 2.77,
};

}  // namespace tilewright::cuda::sm90
