// tuning/fit.py writes this file.
#pragma once

#include "cuda/gemm/indexed/host/cost_model.hpp"

namespace tilewright::cuda::indexed {

inline constexpr CostConstants kFittedConstants{
    .load_ns = 1.7,
    .line_ns = 0.19,
    .split_ns = 0.749,
    .mma_ns = 1.33,
    .store_ns = 1.36,
    .warp_ns = 38.9,
    .axis_ns = 11.3,
    .k_tile_ns = 434,
    .k_tile_axis_ns = 2.13,
    .thread_load_ns = 0.737,
    .thread_split_ns = 9.12,
    .thread_store_ns = 32.3,
    .launch_ns = 1140,
    .reduce_ns = 1860,
    .partial_kib_ns = 0.18,
    .dram_efficiency = 0.715,
    .other_launch_ns = 1610,
    .thin_launch_ns = 2800,
    .thin_k_ns = 230,
    .other_steps_ns = 169,
    .other_tile_ns = 1080,
    .other_step_ns = 410,
    .narrow_tile = 0.381,
    .im2col_step = 1.2,
    .thin_step = 1.3,
    .depthwise_launch_ns = 703,
    .depthwise_tap_ns = 1070,
    .depthwise_fma_ns = 0.0101,
    .untuned_fma_ns = 0.0337,
    .f32_step = 3.45,
    .gemv_step = 1.92,
    .split_operand_ns = 1610,
    .other_dram_efficiency = 1.03,
    .unaligned_kib_ns = 1.33,
    .copy_ns = 2160,
    .copy_kib_ns = 0.751,
};

}  // namespace tilewright::cuda::indexed
