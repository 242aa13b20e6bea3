// What the mainloops for packed weights share. Only wgmma's A may come from registers, so the weights are A at every M,
// and are decoded on their way there from shared memory.
#pragma once

#include "cuda/gemm/sm90/dequant/accumulator_scale.cuh"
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

/// Validation has refused a format that is no enumerator. Saying so spares the registers of a path that does nothing.
template <class Visitor>
TW_DEVICE void visit_valid(WeightFormat format, Visitor visitor) {
  const bool visited = visit(format, [&](auto definition) {
    visitor(definition);
    return true;
  });
  if (!visited) __builtin_unreachable();
}

}  // namespace tilewright::cuda::sm90
