// tuning/fit.py writes this file.
#pragma once

#include "cuda/gemm/sm90/host/cost_model.hpp"

namespace tilewright::cuda::sm90 {

inline constexpr CostConstants kFittedConstants{
    .mma_cycle_ns = 0.642,
    .smem_kib_ns = 2.16,
    .operand_kib_ns = 1.96,
    .request_ns = 1.15,
    .straddling_requests = 1.46,
    .cold_requests = 0.806,
    .dequant_ns = 74.1,
    .dequant_column_ns = 0.618,
    .wide_dequant_ns = 64.7,
    .unit_change_ns = 5.76,
    .block_scales_share = 0.0395,
    .swapped_scales_share = 0.583,
    .k_tile_ns = 105,
    .promotion_ns = 69.4,
    .load_latency_ns = 1230,
    .one_warpgroup_mma = 1.14,
    .one_warpgroup_dequant = 1.42,
    .pingpong = 0.991,
    .two_mma_tiles = 1.06,
    .epilogue_ns = 1560,
    .store_ns = 28.4,
    .subtile_ns = 11.9,
    .activation_ns = 47.1,
    .residual_ns = 253,
    .narrow_store_ns = 58.4,
    .straddling_store_ns = 24.7,
    .narrow_store_exposed = 0.29,
    .epilogue_exposed = 0.174,
    .cold_start_ns = 576,
    .round_input_ns = 4320,
    .round_input_kib_ns = 0.877,
    .cluster_ns = 579,
    .large_cluster_ns = 573,
    .cluster_reduce_kib_ns = 46.4,
    .cluster_wave_ns = 2510,
    .workspace_reduce_ns = 2590,
    .workspace_kib_ns = 0.801,
    .dram_efficiency = 0.948,
    .reread_weights = 1.19,
    .split_packed_dram = 1.07,
    .narrow_reads = 1.05,
    .cold_activations = 2.55,
    .sm_dram_kib_ns = 21.7,
    .large_cluster_dram = 1.25,
    .l2_kib_ns = 0.0986,
    .power_cycle_ns = 0.152,
    .power_smem_kib_ns = 2.88,
};

}  // namespace tilewright::cuda::sm90
