// Split-K within a cluster. Each warp's accumulators have one owner among the CTAs that split a tile's k. The others
// send theirs to that CTA's idle stages, and the owner adds them in a fixed order. No workspace is needed.
#pragma once

#include "cuda/gemm/cluster.hpp"
#include "cuda/gemm/sm90/tile.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/ptx/shared.cuh"
#include "kernels/common/registers.hpp"

namespace tilewright::cuda::sm90 {

template <Tile T>
class ClusterSplitKReduce {
 public:
  TW_DEVICE ClusterSplitKReduce(const ClusterShape& cluster, ClusterCoord coord, int tile_n, uint32_t stages,
                                uint32_t barrier)
      : cluster_(cluster), coord_(coord), tile_n_(tile_n), stages_(stages), barrier_(barrier) {}

  /// One thread runs this.
  TW_DEVICE void initialize() const {
    const int owned_warps = ceil_div(greater((T.warpgroups_per_tile() * kWarpgroupWarps) - coord_.k, 0), cluster_.k);
    ptx::mbarrier_init(barrier_, 1);
    ptx::mbarrier_arrive_expect_tx(barrier_, owned_warps * (cluster_.k - 1) * warp_bytes());
    ptx::fence_mbarrier_init();
  }

  /// Returns whether this warp now holds the totals.
  TW_DEVICE bool run(int warp, bool integers, Accumulators<T>& acc) const {
    const int owner = warp % cluster_.k;
    const uint32_t slots = stages_ + (warp / cluster_.k * (cluster_.k - 1) * warp_bytes()) + (threadIdx.x % 32 * 16);
    ptx::barrier_cluster_arrive_relaxed();
    ptx::barrier_cluster_wait();  // After this, no CTA reads its stages any more.
    if (owner != coord_.k) {
      const int sender = coord_.k < owner ? coord_.k : coord_.k - 1;
      send(cluster_.rank_of({coord_.m, coord_.n, owner}), slots + (sender * warp_bytes()), acc);
      return false;
    }
    ptx::mbarrier_wait_parity(barrier_, 0);
    TW_NO_UNROLL
    for (int sender = 0; sender < cluster_.k - 1; ++sender) {
      const uint32_t slot = slots + (sender * warp_bytes());
      integers ? add<int>(slot, acc) : add<float>(slot, acc);
    }
    return true;
  }

 private:
  /// A thread moves four accumulators at a time. Vector i belongs to MMA tile i % mma_tiles_m, so that those beyond the
  /// width in use come last.
  static constexpr int kVectors = T.mma_tiles_m() * T.n / 8;
  static constexpr int kVectorPitch = 32 * 16;

  [[nodiscard]] TW_DEVICE int warp_bytes() const { return T.warp_accumulator_bytes(tile_n_); }

  [[nodiscard]] TW_DEVICE bool is_used(int vector) const {
    const int column = vector / T.mma_tiles_m() * 8;
    return column < T.min_n() || column < tile_n_;
  }

  static TW_DEVICE uint32_t* vector_of(Accumulators<T>& acc, int vector) {
    return &acc[vector % T.mma_tiles_m()][vector / T.mma_tiles_m() * 4];
  }

  TW_DEVICE void send(int rank, uint32_t slot, Accumulators<T>& acc) const {
    const uint32_t target = ptx::mapa(rank, slot);
    const uint32_t barrier = ptx::mapa(rank, barrier_);
    TW_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      if (is_used(i)) ptx::st_async_v4(target + (i * kVectorPitch), vector_of(acc, i), barrier);
    }
  }

  template <class Number>
  TW_DEVICE void add(uint32_t slot, Accumulators<T>& acc) const {
    TW_UNROLL
    for (int i = 0; i < kVectors; ++i) {
      const auto other = bit_cast<Chunk>(is_used(i) ? ptx::shared_at<uint4>(slot + (i * kVectorPitch)) : uint4{});
      TW_UNROLL
      for (int j = 0; j < 4; ++j) {
        uint32_t& own = vector_of(acc, i)[j];
        own = ptx::opaque(bit_cast<uint32_t>(bit_cast<Number>(own) + bit_cast<Number>(other.word[j])));
      }
    }
  }

  const ClusterShape& cluster_;
  ClusterCoord coord_;
  int tile_n_;
  uint32_t stages_, barrier_;
};

}  // namespace tilewright::cuda::sm90
