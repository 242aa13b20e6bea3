// The ring of shared-memory stages between the producers and the consumers. A stage holds Q's tile, then P's.
#pragma once

#include "cuda/gemm/sm90/params.hpp"
#include "cuda/gemm/sm90/tile.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/shared.cuh"

namespace tilewright::hopper {

/// One thread's position in the ring.
class Pipeline {
 public:
  TW_DEVICE Pipeline(const Params& params, uint32_t base, uint32_t barriers)
      : params_(params), base_(base), barriers_(barriers) {}

  /// Sets up every `stride`-th stage; each barrier takes some 50 ns, so several threads share the job. A stage is
  /// full once both producers' bytes have landed, and free once `warps` warps of each block they reach have released
  /// it.
  TW_DEVICE void initialise(int first, int stride, int warps) const {
    const int readers = params_.schedule.cluster_p + params_.schedule.cluster_q - 1;
    TW_NO_UNROLL
    for (int stage = first; stage < params_.stages; stage += stride) {
      ptx::mbarrier_init(barriers_ + (stage * 8), 2);
      ptx::mbarrier_init(barriers_ + ((kMaxStages + stage) * 8), warps * readers);
    }
    ptx::fence_mbarrier_init();
  }

  /// Lane 0 releases stages to its own block; the next lanes to the blocks that multicast to it.
  TW_DEVICE void join_as_reader(int lane, ClusterCoord cluster_coord) {
    const Schedule& schedule = params_.schedule;
    releases_ = lane < schedule.cluster_p + schedule.cluster_q - 1;
    if (releases_) lane < schedule.cluster_p ? cluster_coord.p ^= lane : cluster_coord.q ^= 1;
    release_to_ = ptx::mapa(schedule.rank_of(cluster_coord), barriers_ + (kMaxStages * 8));
  }

  [[nodiscard]] TW_DEVICE int stage() const { return stage_; }
  [[nodiscard]] TW_DEVICE uint32_t data() const { return base_ + (stage_ * params_.stage_bytes); }
  [[nodiscard]] TW_DEVICE uint32_t full_barrier() const { return barriers_ + (stage_ * 8); }

  TW_DEVICE void consumer_wait() const { ptx::mbarrier_wait_parity(full_barrier(), parity_); }
  TW_DEVICE void producer_acquire() const { ptx::mbarrier_wait_parity(full_barrier() + (kMaxStages * 8), parity_ ^ 1); }
  TW_DEVICE void release(int stage, bool condition = true) const {
    ptx::mbarrier_arrive_cluster_if(releases_ && condition, release_to_ + (stage * 8));
  }

  TW_DEVICE void advance() {
    if (++stage_ == params_.stages) {
      stage_ = 0;
      parity_ ^= 1;
    }
  }

  TW_DEVICE void skip(int steps) {
    const int laps = (stage_ + steps) / params_.stages;
    stage_ += steps - (laps * params_.stages);
    parity_ ^= laps & 1;
  }

 private:
  const Params& params_;
  uint32_t base_, barriers_;
  int stage_ = 0;
  uint32_t parity_ = 0;
  uint32_t release_to_ = 0;
  bool releases_ = false;
};

}  // namespace tilewright::hopper
