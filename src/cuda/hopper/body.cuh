// The Hopper GEMM body: persistent blocks of two producer threads and one or two consumer warpgroups.
#pragma once

#include "cuda/hopper/epilogue.cuh"
#include "cuda/hopper/gather.cuh"
#include "cuda/hopper/producer.cuh"

namespace tilewright::hopper {

// Named barriers. Consumers that work apart have one of each kind apiece.
inline constexpr int kTeamBarrier = 1;
inline constexpr int kTurnBarrier = 4;

template <Tile T, class Finisher>
struct Chores {
  Finisher& epilogue;
  int consumer;
  bool other_has_work;

  TW_DEVICE void midway() { epilogue.midway(kTeamBarrier + T.terms_copy(consumer)); }
  TW_DEVICE void issued() const {
    if (T.pingpong() && other_has_work) ptx::arrive_named(kTurnBarrier + (consumer ^ 1), 2 * kWarpgroup);
  }
};

template <Tile T, class Finisher>
TW_DEVICE void consume(const Params& params, Ring ring, Seat seat, uint32_t shared, int warp) {
  const Schedule& schedule = params.schedule;
  const int consumer = warp / 4;
  ring.join_as_reader(static_cast<int>(threadIdx.x % 32), seat);
  Finisher epilogue(params, shared + (params.stages * params.stage_bytes), warp);

  const int first = static_cast<int>(ptx::cluster_index()) + (T.pingpong() ? consumer * schedule.clusters : 0);
  for (int unit = first; unit < schedule.units; unit += schedule.clusters * (T.pingpong() ? 2 : 1)) {
    const Work work = schedule.work_of(unit, seat);
    if (unit == first) ptx::wait_for_predecessor();
    epilogue.begin(work);
    if (T.pingpong() && unit >= schedule.clusters) {
      ring.skip(work.steps);
      ptx::sync_named(kTurnBarrier + consumer, 2 * kWarpgroup);
    }
    Sums<T> sums;
    Chores<T, Finisher> chores{epilogue, consumer, unit + schedule.clusters < schedule.units};
    Multiplier<T, Chores<T, Finisher>>(params, work, ring, consumer % T.team() * T.blocks(), chores).run(sums);
    if (!T.pingpong() && schedule.cluster_k > 1 && !Gather<T>(params, seat, shared).run(warp, sums)) return;
    epilogue.finish(work, sums);
  }
  epilogue.end();
}

template <Tile T, class Finisher = Epilogue<T>>
TW_DEVICE void run_body(const Params& params) {
  extern __shared__ __align__(1024) unsigned char memory[];
  const auto shared = static_cast<uint32_t>(__cvta_generic_to_shared(memory));
  // The shuffle tells the compiler that the index is the same across the warp.
  const int warp = __shfl_sync(0xFFFFFFFFU, static_cast<int>(threadIdx.x / 32), 0);
  constexpr int kProducerWarp = T.consumers() * 4;
  const Schedule& schedule = params.schedule;
  const Seat seat = schedule.seat_of(static_cast<int>(ptx::cluster_rank()));
  const Ring ring(params, shared, shared + (params.stages * params.stage_bytes) + T.barriers_offset());

  const bool produces = warp == kProducerWarp || warp == kProducerWarp + 1;
  if (ptx::elect_one()) {
    if (warp < kProducerWarp) ring.initialise(warp, kProducerWarp, T.team() * 4);
    if (produces) {
      ptx::prefetch_map(&params.loads[warp - kProducerWarp].map);
      ptx::prefetch_map(&params.loads[warp - kProducerWarp].edge_map);
    }
    if (warp == kProducerWarp && params.output.by_tma) ptx::prefetch_map(&params.output.map);
    if (warp == kProducerWarp + 1 && params.output.clipped_tiles > 0) ptx::prefetch_map(&params.output.tile_map);
    if (warp == kProducerWarp + 1 && schedule.cluster_k > 1) Gather<T>(params, seat, shared).initialise();
  }
  __syncthreads();
  if (schedule.multicasts()) ptx::sync_cluster_relaxed();

  if (warp >= kProducerWarp) {
    if constexpr (T.trades_registers()) ptx::shrink_registers<24>();
    if (produces && ptx::elect_one()) Producer(params, ring, seat, warp - kProducerWarp).run();
  } else {
    if constexpr (T.trades_registers()) ptx::grow_registers<T.traded_registers()>();
    consume<T, Finisher>(params, ring, seat, shared, warp);
  }
}

}  // namespace tilewright::hopper
