// The loader of one operand's block scales, which are a further operand of each stage. They may have any strides, which
// TMA could not follow, so the lanes of one warp gather them with cp.async.
#pragma once

#include "cuda/gemm/loader/params.hpp"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/scheduler/work_tile.hpp"
#include "cuda/ptx/cp_async.cuh"
#include "kernels/epilogue/gating.hpp"

namespace tilewright::cuda {

/// A stage gets `Count` scales at `Offset`: those of every row of the operand's tile if `Step` is 1, and otherwise
/// those of every `Step`-th row and of its partner in a gated weight. A k-tile is one block.
template <MmaOperand Operand, int Count, int Step, int Offset>
class BlockScaleLoader {
 public:
  static constexpr int kWarps = 1, kArrivals = 32;
  static constexpr int kRegisters = Count > 192 ? 32 : 24;

  static TW_DEVICE bool takes_part() { return true; }
  static TW_DEVICE void prefetch_descriptors(const auto& /*params*/) {}

  /// Rows past the edge read the last row's scales.
  TW_DEVICE BlockScaleLoader(const auto& params, ClusterCoord /*coord*/, const WorkTile& work)
      : scales_(Operand == MmaOperand::a ? params.loaders.a_scales : params.loaders.b_scales),
        next_(scales_.data + (work.k_tile_begin * scales_.k_stride)) {
    TW_UNROLL
    for (int i = 0; i < kEach; ++i) {
      const int within = Step == 1 ? lane() + (32 * i) : (lane() / 2 * Step) + (lane() % 2 * gating::kRows);
      int row = (Operand == MmaOperand::a ? work.m_begin : work.n_begin) + within;
      if (scales_.gated) row = gating::deinterleave(row, scales_.rows / 2);
      offsets_[i] = (lesser(row, scales_.rows - 1) >> scales_.row_shift) * scales_.row_stride;
    }
  }

  TW_DEVICE void prefetch(const WorkTile& /*work*/) const {}

  /// Each lane's arrival happens once its copies have landed.
  TW_DEVICE void issue(Stage stage) {
    if (lane() < Count) {
      TW_UNROLL
      for (int i = 0; i < kEach; ++i)
        ptx::cp_async<4>(stage.data + Offset + (4 * (lane() + (32 * i))), next_ + offsets_[i], true);
    }
    ptx::cp_async_mbarrier_arrive_noinc(stage.full_barrier);
    next_ += scales_.k_stride;
  }

 private:
  static constexpr int kEach = ceil_div(Count, 32);
  static_assert(Count < 32 || (Count % 32 == 0 && Step == 1));

  static TW_DEVICE int lane() { return static_cast<int>(threadIdx.x % 32); }

  const BlockScaleOperand& scales_;
  const float* next_;
  int offsets_[kEach];
};

}  // namespace tilewright::cuda
