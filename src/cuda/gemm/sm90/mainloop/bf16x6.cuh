// The mainloop for full-precision fp32. Of the nine products of two split numbers, three are far below fp32's rounding,
// so six are left. Tensor cores truncate their sums, so each k-tile is summed from zero, the small products first, and
// then promoted.
#pragma once

#include "cuda/gemm/sm90/mainloop/promotion.cuh"
#include "cuda/gemm/split_pair.cuh"

namespace tilewright::cuda::sm90 {

/// A thread's share of a k-tile of A. In each k-step it has a pair of k in rows r and r + 8, and then the pair 8
/// further.
template <bool Transposed>
class SplitFragments {
 public:
  static constexpr int kSteps = split::kTileK / 16;
  uint32_t parts[split::kParts][kSteps][4];

  /// A transposed tile lies in boxes of 32 rows, with a line of 128 bytes for each k.
  TW_DEVICE explicit SplitFragments(int mma_tile) {
    const auto thread = static_cast<int>(threadIdx.x % kWarpgroupThreads);
    const int row = (mma_tile * kMmaM) + (thread / 32 * 16) + (thread % 32 / 4);
    const int k = thread % 4 * 2;
    own_ = Transposed ? (row / 32 * 32 * kSwizzleBytes) + swizzled(k, row % 32) : swizzled(row, k);
  }

  /// The swizzle is linear in the bits of a line and a column, so a further element's place is one XOR away.
  TW_DEVICE void load(uint32_t tile) {
    TW_UNROLL
    for (int i = 0; i < 4 * kSteps; ++i) {
      const int row = i % 2 * 8;
      const int k = i / 2 * 8;
      const float2 pair = Transposed ? float2{ptx::shared_at<float>(tile + (own_ ^ swizzled(k, row))),
                                              ptx::shared_at<float>(tile + (own_ ^ swizzled(k + 1, row)))}
                                     : ptx::shared_at<float2>(tile + (own_ ^ swizzled(row, k)));
      const Array<uint32_t, split::kParts> words = split::parts_of(pair.x, pair.y);
      for (int part = 0; part < split::kParts; ++part) parts[part][i / 4][i % 4] = words[part];
    }
    TW_UNROLL
    for (auto& part : parts) fence_accumulators(part);
  }

 private:
  static TW_DEVICE constexpr uint32_t swizzled(int line, int column) {
    return (line * kSwizzleBytes) + ((column * 4) ^ (line % 8 * 16));
  }

  uint32_t own_;
};

/// Another consumer keeps the tensor cores busy while this one splits and promotes.
template <bool TransposeA, Tile T, class Hooks>
TW_DEVICE void mainloop_bf16x6(const MainloopContext<T, Hooks>& context, Accumulators<T>& acc) {
  static_assert(T.mma_tiles_m() == 1);
  Pipeline& pipeline = context.pipeline;
  clear(acc);
  PartialAccumulators<T> partial;
  SplitFragments<TransposeA> a(context.first_mma_tile);
  // The order is by the parts of x and of the weight, and not of A and B, so that all tiles give the same bits.
  const auto multiply = [&](int x_part, int w_part, bool keep) {
    const uint32_t b = context.b_desc() + ((T.swap_ab() ? x_part : w_part) * split::kPartBytes / 16);
    TW_UNROLL
    for (int k_step = 0; k_step < a.kSteps; ++k_step) {
      ptx::wgmma<DType::bf16, split::kLineBytes, split::kGroupBytes>(
          partial, a.parts[T.swap_ab() ? w_part : x_part][k_step], b + k_step_offset(k_step), keep || k_step > 0);
    }
  };
  int k_tile = 0;
  TW_NO_UNROLL
  do {
    pipeline.consumer_wait();
    a.load(pipeline.stage().data + T.b_bytes(T.n));
    ptx::fence_operand(partial);
    ptx::wgmma_fence();
    TW_UNROLL
    for (int smallness = split::kParts - 1; smallness >= 0; --smallness) {
      TW_UNROLL
      for (int x_part = 0; x_part <= smallness; ++x_part)
        multiply(x_part, smallness - x_part, smallness < split::kParts - 1 || x_part > 0);
    }
    ptx::wgmma_commit_group();
    ptx::wgmma_wait_group<0>();
    pipeline.consumer_release(pipeline.index());
    ptx::fence_operand(partial);
    PlainPromotion{}.add(acc[0], partial);
    pipeline.advance();
  } while (++k_tile < context.work.k_tiles);
  context.hooks.on_overlap_point();
}

}  // namespace tilewright::cuda::sm90
