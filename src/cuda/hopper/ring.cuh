// The ring of shared-memory stages between the producers and the consumers. A stage holds Q's tile, then P's.
#pragma once

#include "cuda/hopper/params.hpp"
#include "cuda/hopper/tiles.hpp"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/shared.cuh"

namespace tilewright::hopper {

/// One thread's position in the ring.
class Ring {
 public:
  TW_DEVICE Ring(const Params& params, uint32_t base, uint32_t barriers)
      : params_(params), base_(base), barriers_(barriers) {}

  /// Sets up every `stride`-th stage; each barrier takes some 50 ns, so several threads share the job. A stage is
  /// full once both producers' bytes have landed, and free once `warps` warps of each block they reach have released
  /// it.
  TW_DEVICE void initialise(int first, int stride, int warps) const {
    const int readers = params_.schedule.cluster_p + params_.schedule.cluster_q - 1;
    TW_NO_UNROLL
    for (int stage = first; stage < params_.stages; stage += stride) {
      ptx::init_barrier(barriers_ + (stage * 8), 2);
      ptx::init_barrier(barriers_ + ((kMaxStages + stage) * 8), warps * readers);
    }
    ptx::publish_barriers();
  }

  /// Lane 0 releases stages to its own block; the next lanes to the blocks that multicast to it.
  TW_DEVICE void join_as_reader(int lane, Seat seat) {
    const Schedule& schedule = params_.schedule;
    releases_ = lane < schedule.cluster_p + schedule.cluster_q - 1;
    if (releases_) lane < schedule.cluster_p ? seat.p ^= lane : seat.q ^= 1;
    release_to_ = ptx::address_in(schedule.rank_of(seat), barriers_ + (kMaxStages * 8));
  }

  [[nodiscard]] TW_DEVICE int stage() const { return stage_; }
  [[nodiscard]] TW_DEVICE uint32_t data() const { return base_ + (stage_ * params_.stage_bytes); }
  [[nodiscard]] TW_DEVICE uint32_t full_barrier() const { return barriers_ + (stage_ * 8); }

  TW_DEVICE void wait_until_full() const { ptx::wait_for_phase(full_barrier(), parity_); }
  TW_DEVICE void wait_until_free() const { ptx::wait_for_phase(full_barrier() + (kMaxStages * 8), parity_ ^ 1); }
  TW_DEVICE void release(int stage, bool condition = true) const {
    ptx::arrive_if(releases_ && condition, release_to_ + (stage * 8));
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
