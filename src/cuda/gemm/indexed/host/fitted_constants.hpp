// tuning/fit.py writes this file.
#pragma once

#include "cuda/gemm/indexed/host/cost_model.hpp"

namespace tilewright::cuda::indexed {

inline constexpr CostConstants kFittedConstants{
    .load_ns = 1.68,
    .line_ns = 0.258,
    .split_ns = 0.883,
    .mma_ns = 1.35,
    .store_ns = 1.27,
    .warp_ns = 38.3,
    .axis_ns = 12.1,
    .k_tile_ns = 432,
    .k_tile_axis_ns = 1.01,
    .thread_load_ns = 0.53,
    .thread_split_ns = 9.56,
    .thread_store_ns = 32.9,
    .launch_ns = 1150,
    .reduce_ns = 1850,
    .partial_kib_ns = 0.193,
    .dram_efficiency = 0.719,
    .other_launch_ns = 1620,
    .thin_launch_ns = 2930,
    .thin_k_ns = 230,
    .other_steps_ns = 166,
    .other_tile_ns = 1050,
    .other_step_ns = 421,
    .narrow_tile = 0.39,
    .im2col_step = 1.17,
    .thin_step = 1.31,
    .depthwise_launch_ns = 827,
    .depthwise_tap_ns = 857,
    .depthwise_fma_ns = 0.0116,
    .untuned_fma_ns = 0.03,
    .f32_step = 3.59,
    .gemv_step = 2.28,
    .split_operand_ns = 1700,
    .other_dram_efficiency = 1.05,
    .unaligned_kib_ns = 1.3,
    .copy_ns = 2090,
    .copy_kib_ns = 0.758,
};

}  // namespace tilewright::cuda::indexed
