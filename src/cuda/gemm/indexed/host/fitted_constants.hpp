// tuning/fit.py writes this file.
#pragma once

#include "cuda/gemm/indexed/host/cost_model.hpp"

namespace tilewright::cuda::indexed {

inline constexpr CostConstants kFittedConstants{
    .load_ns = 1.74,
    .line_ns = 0.192,
    .split_ns = 0.797,
    .mma_ns = 1.23,
    .store_ns = 1.48,
    .warp_ns = 38.2,
    .axis_ns = 9.53,
    .k_tile_ns = 412,
    .k_tile_axis_ns = 1.27,
    .thread_load_ns = 1.13,
    .thread_split_ns = 9.27,
    .thread_store_ns = 31.4,
    .launch_ns = 1130,
    .reduce_ns = 1800,
    .partial_kib_ns = 0.151,
    .dram_efficiency = 0.71,
    .other_launch_ns = 1580,
    .thin_launch_ns = 2040,
    .thin_k_ns = 367,
    .other_steps_ns = 158,
    .other_tile_ns = 1150,
    .other_step_ns = 477,
    .narrow_tile = 0.367,
    .im2col_step = 1.19,
    .thin_step = 1.45,
    .depthwise_launch_ns = 895,
    .depthwise_tap_ns = 637,
    .depthwise_fma_ns = 0.0184,
    .untuned_fma_ns = 0.0241,
    .f32_step = 3.25,
    .gemv_step = 2.71,
    .split_operand_ns = 1710,
    .other_dram_efficiency = 1.09,
    .unaligned_kib_ns = 0.858,
    .copy_ns = 2180,
    .copy_kib_ns = 0.62,
};

}  // namespace tilewright::cuda::indexed
