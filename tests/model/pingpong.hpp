// What the `pingpong` body asks of either vendor's GPU, on the host model.
#pragma once

#include <cstring>

#include "kernels/gemm/pingpong/host/route.hpp"
#include "model/machine.hpp"

namespace tilewright::model {

/// Mistakes that a test can plant in the body's synchronisation.
struct Faults {
  int extra_in_flight = 0;  ///< makes each wait for copies that much too lax
  bool skips_read_waits = false;
  int skipped_barrier = -1;  ///< each thread passes over its barrier of this number
};

inline Faults faults;

template <class Traits>
struct PingpongGpu : Traits {
  static int uniform(int value) { return value; }
  static void write(int address, Chunk chunk) { std::memcpy(shared_at(address), &chunk, sizeof(chunk)); }

  static void wait_for_shared_memory() {
    if (!faults.skips_read_waits) wait_for_reads();
  }

  /// A read that nothing waited for happens now, as hardware makes it happen before its registers are used.
  template <int Priority>
  static void set_priority() {
    wait_for_reads();
  }

  static void meet() {
    if (is_kept(true)) barrier();
  }

  static void await_turn(int group, bool joins) {
    if (is_kept(joins)) barrier(Traits::kPassesWithoutWaiting ? 1 + group : 0);
  }

  static void pass_turn(int group, bool joins) {
    if (is_kept(joins)) Traits::kPassesWithoutWaiting ? arrive(2 - group) : barrier();
  }

 private:
  static bool is_kept(bool joins) { return joins && count_barrier() != faults.skipped_barrier; }
};

template <class Parts>
void run_pingpong(const GemmParams& params, uint32_t blocks) {
  using Tile = typename Parts::Tile;
  run({blocks, Tile::kThreads, Parts::Gpu::kLanes, 2 * Tile::kStageBytes},
      [&](ThreadId id, void* /*shared*/) { pingpong::body<Parts>(params, id); });
}

}  // namespace tilewright::model
