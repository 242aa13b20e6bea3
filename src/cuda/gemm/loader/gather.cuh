// The loader of tokens that lie anywhere in x. Hopper's TMA cannot gather rows, so one or two warps copy them with
// cp.async, eight lanes to a row, and apply the swizzle themselves.
#pragma once

#include "cuda/gemm/loader/params.hpp"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/scheduler/work_tile.hpp"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/opaque.cuh"

namespace tilewright::cuda {

/// A k-tile is `Atoms` swizzle atoms of `Rows` rows. Its warps must be the first producers.
template <MmaOperand Operand, int Rows, int Atoms>
class GatherLoader {
 public:
  static constexpr int kWarps = Rows > 32 ? 2 : 1, kArrivals = 32 * kWarps;
  static constexpr int kRegisters = Rows > 128 ? 56 : 40;

  static TW_DEVICE bool applies(const auto& params) { return params.loaders.gather.sources != nullptr; }
  static TW_DEVICE bool takes_part() { return true; }
  static TW_DEVICE void prefetch_descriptors(const auto& /*params*/) {}

  TW_DEVICE GatherLoader(const auto& params, ClusterCoord /*coord*/, const WorkTile& work)
      : next_(params.loaders.gather.data + (chunk() * kChunkBytes)),
        bytes_left_(params.loaders.gather.row_bytes - (chunk() * kChunkBytes)),
        place_((kIsA ? params.loaders.a : params.loaders.b).offset + (row() * kRowBytes) +
               ((chunk() ^ row()) * kChunkBytes)) {
    const GatherOperand& gather = params.loaders.gather;
    const int first = (kIsA ? work.m_begin : work.n_begin) + row();
    rows_left_ = (kIsA ? work.m_end : work.n_end) - first;
    TW_UNROLL
    for (int i = 0; i < kPasses; ++i)
      chunks_[i] = i * kPassRows < rows_left_ ? gather.sources[first + (i * kPassRows)] : 0;
    for (uint32_t& source : chunks_) source *= gather.pitch_chunks;
  }

  TW_DEVICE void prefetch(const WorkTile& /*work*/) const {}

  /// Rows past the group's end keep what the stage held, and their accumulators are never stored. Each lane's arrival
  /// happens once its copies have landed.
  TW_DEVICE void issue(Stage stage) {
    TW_UNROLL
    for (int atom = 0; atom < Atoms; ++atom, next_ += kRowBytes, bytes_left_ -= kRowBytes) {
      const int bytes = bytes_left_ > 0 ? kChunkBytes : 0;
      TW_UNROLL
      for (int i = 0; i < kPasses; ++i) {
        if (i * kPassRows < rows_left_) {
          ptx::cp_async_16(stage.data + (place_ ^ (i * kPassRows % 8 * kChunkBytes)) +
                               (((atom * Rows) + (i * kPassRows)) * kRowBytes),
                           next_ + (uint64_t{ptx::opaque(chunks_[i])} * kChunkBytes), bytes);
        }
      }
    }
    ptx::cp_async_mbarrier_arrive_noinc(stage.full_barrier);
  }

 private:
  static constexpr bool kIsA = Operand == MmaOperand::a;
  static constexpr int kRowBytes = 128, kPassRows = kArrivals / 8, kPasses = Rows / kPassRows;

  static TW_DEVICE int chunk() { return static_cast<int>(threadIdx.x % 8); }
  static TW_DEVICE int row() { return static_cast<int>(threadIdx.x / 8 % kPassRows); }

  const uint8_t* next_;
  int bytes_left_, place_, rows_left_;
  uint32_t chunks_[kPasses];  ///< Each of the lane's rows starts this many chunks into x.
};

}  // namespace tilewright::cuda
