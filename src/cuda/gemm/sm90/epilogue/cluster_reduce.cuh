// Adding up the sums of the blocks of a cluster that split k. Each warp's sums go to one block, through its ring.
#pragma once

#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/sm90/dequant/decoders.cuh"
#include "cuda/ptx/opaque.cuh"

namespace tilewright::hopper {

template <Tile T>
class ClusterSplitKReduce {
 public:
  /// `shared` is where the ring starts.
  TW_DEVICE ClusterSplitKReduce(const Params& params, ClusterCoord cluster_coord, uint32_t shared)
      : params_(params),
        cluster_coord_(cluster_coord),
        shared_(shared),
        barrier_(shared + (params.stages * params.stage_bytes) + T.barriers_offset() + (2 * kMaxStages * 8)) {}

  /// Run by one thread.
  TW_DEVICE void initialise() const {
    const int owned = ceil_div(greater((T.warpgroups_per_tile() * 4) - cluster_coord_.k, 0), splits());
    ptx::mbarrier_init(barrier_, 1);
    ptx::mbarrier_arrive_expect_tx(barrier_, owned * (splits() - 1) * warp_bytes());
    ptx::fence_mbarrier_init();
  }

  /// Returns whether this warp now holds the totals. They are added in a fixed order.
  TW_DEVICE bool run(int warp, Accumulators<T>& acc) const {
    const int owner = warp % splits();
    const uint32_t slots = shared_ + (warp / splits() * (splits() - 1) * warp_bytes()) + (threadIdx.x % 32 * 16);
    ptx::barrier_cluster_sync_relaxed();  // every ring is idle now
    if (owner != cluster_coord_.k) {
      send(params_.schedule.rank_of({cluster_coord_.p, cluster_coord_.q, owner}),
           slots + ((cluster_coord_.k < owner ? cluster_coord_.k : cluster_coord_.k - 1) * warp_bytes()), acc);
      return false;
    }
    ptx::mbarrier_wait_parity(barrier_, 0);
    const bool integers = !T.decodes() && !T.promotes() && params_.type == DType::i8;
    TW_NO_UNROLL
    for (int other = 0; other < splits() - 1; ++other) {
      const uint32_t slot = slots + (other * warp_bytes());
      integers ? add<int>(slot, acc) : add<float>(slot, acc);
    }
    return true;
  }

 private:
  static constexpr int kQuads = T.width / 8;

  [[nodiscard]] TW_DEVICE int splits() const { return params_.schedule.cluster_k; }
  [[nodiscard]] TW_DEVICE int warp_bytes() const { return T.warp_sum_bytes(params_.width); }
  /// Quad `i` is of row block `i % T.blocks()`, so those beyond the width in use come last.
  [[nodiscard]] TW_DEVICE bool is_used(int i) const {
    return i / T.blocks() * 8 < T.narrowest() || i / T.blocks() * 8 < params_.width;
  }

  TW_DEVICE void send(int rank, uint32_t slot, const Accumulators<T>& acc) const {
    const uint32_t target = ptx::mapa(rank, slot);
    const uint32_t barrier = ptx::mapa(rank, barrier_);
    TW_UNROLL
    for (int i = 0; i < T.blocks() * kQuads; ++i) {
      if (is_used(i)) ptx::st_async_v4(target + (i * 512), &acc[i % T.blocks()][i / T.blocks() * 4], barrier);
    }
  }

  template <class Number>
  TW_DEVICE void add(uint32_t slot, Accumulators<T>& acc) const {
    TW_UNROLL
    for (int i = 0; i < T.blocks() * kQuads; ++i) {
      const uint4 quad = is_used(i) ? ptx::shared_at<uint4>(slot + (i * 512)) : uint4{};
      TW_UNROLL
      for (int j = 0; j < 4; ++j) {
        uint32_t& sum = acc[i % T.blocks()][(i / T.blocks() * 4) + j];
        sum = ptx::opaque(bit_cast<uint32_t>(bit_cast<Number>(sum) + bit_cast<Number>(word_of(quad, j))));
      }
    }
  }

  const Params& params_;
  ClusterCoord cluster_coord_;
  uint32_t shared_, barrier_;
};

}  // namespace tilewright::hopper
