// tuning/fit.py writes this file.
#pragma once

#include "cuda/gemm/indexed/host/cost_model.hpp"

namespace tilewright::cuda::indexed {

inline constexpr CostConstants kFittedConstants{
    .load_ns = 1.77,
    .line_ns = 0.0969,
    .split_ns = 0.968,
    .mma_ns = 1.14,
    .store_ns = 1.43,
    .warp_ns = 37.7,
    .axis_ns = 9.74,
    .k_tile_ns = 421,
    .k_tile_axis_ns = 0.831,
    .thread_load_ns = 1.18,
    .thread_split_ns = 10.2,
    .thread_store_ns = 25.9,
    .launch_ns = 1100,
    .reduce_ns = 1840,
    .partial_kib_ns = 0.134,
    .dram_efficiency = 0.723,
    .other_launch_ns = 1650,
    .thin_launch_ns = 1780,
    .thin_k_ns = 419,
    .other_steps_ns = 166,
    .other_tile_ns = 1510,
    .other_step_ns = 427,
    .narrow_tile = 0.42,
    .im2col_step = 1.27,
    .thin_step = 1.4,
    .depthwise_launch_ns = 926,
    .depthwise_tap_ns = 597,
    .depthwise_fma_ns = 0.0203,
    .untuned_fma_ns = 0.0242,
    .f32_step = 3.58,
    .gemv_step = 0.907,
    .split_operand_ns = 1620,
    .other_dram_efficiency = 1.1,
    .unaligned_kib_ns = 0.94,
    .copy_ns = 1910,
    .copy_kib_ns = 0.622,
};

}  // namespace tilewright::cuda::indexed
