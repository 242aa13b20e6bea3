// tuning/fit.py writes this file.
#pragma once

#include "cuda/gemm/indexed/host/cost_model.hpp"

namespace tilewright::cuda::indexed {

inline constexpr CostConstants kFittedConstants{
    .load_ns = 1.88,
    .line_ns = 0.0975,
    .split_ns = 0.646,
    .mma_ns = 1.12,
    .store_ns = 1.04,
    .warp_ns = 33.1,
    .axis_ns = 7.24,
    .k_tile_ns = 370,
    .k_tile_axis_ns = 0.916,
    .thread_load_ns = 3.37,
    .thread_split_ns = 8.99,
    .thread_store_ns = 24.2,
    .launch_ns = 1070,
    .reduce_ns = 2140,
    .partial_kib_ns = 0.0487,
    .dram_efficiency = 0.714,
    .other_launch_ns = 1660,
    .thin_launch_ns = 1500,
    .thin_k_ns = 273,
    .other_steps_ns = 238,
    .other_tile_ns = 1670,
    .other_step_ns = 450,
    .narrow_tile = 0.362,
    .im2col_step = 1.18,
    .thin_step = 1.07,
    .untuned_step = 1.87,
    .f32_step = 3.2,
    .gemv_step = 0.302,
    .split_operand_ns = 1100,
    .other_dram_efficiency = 1.05,
    .unaligned_kib_ns = 0.525,
    .copy_ns = 1960,
    .copy_kib_ns = 0.548,
    .phase_kib_ns = 4.77,
};

}  // namespace tilewright::cuda::indexed
