// What the mainloops for packed weights share. Only wgmma's A may come from registers, so the weights are A at every M,
// and are decoded on their way there from shared memory.
#pragma once

#include "cuda/gemm/sm90/dequant/accumulator_scale.cuh"
#include "cuda/gemm/sm90/dequant/fp4.cuh"
#include "cuda/gemm/sm90/dequant/int4.cuh"
#include "cuda/gemm/sm90/dequant/int8_fp8.cuh"
#include "cuda/gemm/sm90/mainloop/context.cuh"

namespace tilewright::cuda::sm90 {

/// Where an MMA tile's `k_blocks` blocks of codes start in a stage.
template <class Format>
TW_DEVICE uint32_t codes_offset(int b_bytes, int mma_tile, int k_blocks) {
  return b_bytes + (mma_tile * k_blocks * fragments::block_bytes(Format::info()));
}

/// Where an MMA tile's words for one of the k-tile's groups lie in a stage.
TW_DEVICE uint32_t group_words_offset(const PackedScales& scales, int mma_tile, int group) {
  return scales.words_offset + (((mma_tile * scales.groups_per_k_tile) + group) * kMmaM * 4);
}

/// Calls `action(format, type)` with both as types. It must run, so a format that is no enumerator cannot occur.
template <class Action>
TW_DEVICE void visit_format_and_type(const MainloopParams& params, Action action) {
  bool ran = false;
  visit(params.format, [&](auto format) {
    params.type == DType::bf16 ? action(format, std::integral_constant<DType, DType::bf16>{})
                               : action(format, std::integral_constant<DType, DType::f16>{});
    ran = true;
  });
  if (!ran) __builtin_unreachable();
}

}  // namespace tilewright::cuda::sm90
