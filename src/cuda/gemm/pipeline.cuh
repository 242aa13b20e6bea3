// The circular buffer of shared-memory stages between producers and consumers, with a full and an empty barrier each.
#pragma once

#include "cuda/gemm/cluster.hpp"
#include "cuda/gemm/pipeline_params.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/shared.cuh"

namespace tilewright::cuda {

/// Where a loader puts a k-tile, and the barrier that it tells.
struct Stage {
  uint32_t data;
  uint32_t full_barrier;
};

/// One thread's position in the pipeline. It carries over from one tile to the next.
class Pipeline {
 public:
  TW_DEVICE Pipeline(const PipelineParams& params, uint32_t stages, uint32_t barriers)
      : params_(params), stages_(stages), barriers_(barriers) {}

  /// Sets up every `stride`-th stage from `first`. mbarrier.init takes some 50 ns and runs one lane at a time, so
  /// several warps share the work. A stage is empty once `consumer_warps` warps have released it in every CTA that this
  /// one's loads reach.
  TW_DEVICE void initialize(int first, int stride, int producer_arrivals, int consumer_warps,
                            const ClusterShape& cluster) const {
    TW_NO_UNROLL
    for (int stage = first; stage < params_.stages; stage += stride) {
      ptx::mbarrier_init(full_barrier(stage), producer_arrivals);
      ptx::mbarrier_init(empty_barrier(stage), consumer_warps * (cluster.m + cluster.n - 1));
    }
    ptx::fence_mbarrier_init();
  }

  /// A consumer warp releases each stage to every CTA that has loaded part of it. Lane 0 tells its own CTA, the next
  /// lanes tell the others along M, and the last tells the other one along N.
  TW_DEVICE void become_consumer(int lane, const ClusterShape& cluster, ClusterCoord coord) {
    releases_ = lane < cluster.m + cluster.n - 1;
    if (releases_ && lane < cluster.m) coord.m ^= lane;
    if (releases_ && lane >= cluster.m) coord.n ^= 1;
    release_to_ = ptx::mapa(cluster.rank_of(coord), empty_barrier(0));
  }

  [[nodiscard]] TW_DEVICE int index() const { return index_; }
  [[nodiscard]] TW_DEVICE Stage stage() const {
    return {stages_ + (index_ * params_.stage_bytes), full_barrier(index_)};
  }

  /// Waiting with the opposite parity lets the first lap pass at once.
  TW_DEVICE void producer_acquire() const { ptx::mbarrier_wait_parity(empty_barrier(index_), parity_ ^ 1); }

  /// An arrival at a CTA that has exited is a fault, so a producer that multicasts waits for the last releases.
  TW_DEVICE void producer_tail() {
    TW_NO_UNROLL
    for (int stage = 0; stage < params_.stages; ++stage, advance()) producer_acquire();
  }

  TW_DEVICE void consumer_wait() const { ptx::mbarrier_wait_parity(full_barrier(index_), parity_); }

  TW_DEVICE void consumer_release(int index, bool condition = true) const {
    ptx::mbarrier_arrive_cluster_if(releases_ && condition, release_to_ + (index * kBarrierBytes));
  }

  TW_DEVICE void advance() {
    if (++index_ == params_.stages) {
      index_ = 0;
      parity_ ^= 1;
    }
  }

  /// Passes over the k-tiles of another consumer.
  TW_DEVICE void skip(int k_tiles) {
    const int laps = (index_ + k_tiles) / params_.stages;
    index_ += k_tiles - (laps * params_.stages);
    parity_ ^= laps & 1;
  }

 private:
  [[nodiscard]] TW_DEVICE uint32_t full_barrier(int index) const { return barriers_ + (index * kBarrierBytes); }
  [[nodiscard]] TW_DEVICE uint32_t empty_barrier(int index) const {
    return full_barrier(index) + (kMaxStages * kBarrierBytes);
  }

  const PipelineParams& params_;
  uint32_t stages_, barriers_;
  int index_ = 0;
  uint32_t parity_ = 0;
  uint32_t release_to_ = 0;
  bool releases_ = false;
};

}  // namespace tilewright::cuda
