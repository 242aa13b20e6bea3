// The Hopper GEMM body: persistent blocks of two producer threads and one or two consumer warpgroups.
#pragma once

#include "cuda/gemm/loader/tma_tiled.cuh"
#include "cuda/gemm/sm90/epilogue/cluster_reduce.cuh"
#include "cuda/gemm/sm90/epilogue/epilogue.cuh"

namespace tilewright::hopper {

// Named barriers. Consumers that work apart have one of each kind apiece.
inline constexpr int kTeamBarrier = 1;
inline constexpr int kTurnBarrier = 4;

template <Tile T, class Finisher>
struct MainloopHooks {
  Finisher& epilogue;
  int consumer;
  bool other_has_work;

  TW_DEVICE void on_overlap_point() { epilogue.on_overlap_point(kTeamBarrier + T.terms_copy(consumer)); }
  TW_DEVICE void on_last_mma_issued() const {
    if (T.pingpong() && other_has_work) ptx::bar_arrive(kTurnBarrier + (consumer ^ 1), 2 * kWarpgroup);
  }
};

template <Tile T, class Finisher>
TW_DEVICE void consume(const Params& params, Pipeline pipeline, ClusterCoord cluster_coord, uint32_t shared, int warp) {
  const Schedule& schedule = params.schedule;
  const int consumer = warp / 4;
  pipeline.join_as_reader(static_cast<int>(threadIdx.x % 32), cluster_coord);
  Finisher epilogue(params, shared + (params.stages * params.stage_bytes), warp);

  const int first = static_cast<int>(ptx::clusterid_x()) + (T.pingpong() ? consumer * schedule.clusters : 0);
  for (int unit = first; unit < schedule.units; unit += schedule.clusters * (T.pingpong() ? 2 : 1)) {
    const WorkTile work = schedule.work_of(unit, cluster_coord);
    if (unit == first) ptx::pdl_wait();
    epilogue.begin(work);
    if (T.pingpong() && unit >= schedule.clusters) {
      pipeline.skip(work.steps);
      ptx::bar_sync(kTurnBarrier + consumer, 2 * kWarpgroup);
    }
    Accumulators<T> acc;
    MainloopHooks<T, Finisher> hooks{epilogue, consumer, unit + schedule.clusters < schedule.units};
    Mainloop<T, MainloopHooks<T, Finisher>>(params, work, pipeline, consumer % T.warpgroups_per_tile() * T.blocks(),
                                            hooks)
        .run(acc);
    if (!T.pingpong() && schedule.cluster_k > 1 &&
        !ClusterSplitKReduce<T>(params, cluster_coord, shared).run(warp, acc))
      return;
    epilogue.finish(work, acc);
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
  const ClusterCoord cluster_coord = schedule.coord_of(static_cast<int>(ptx::cluster_ctarank()));
  const Pipeline pipeline(params, shared, shared + (params.stages * params.stage_bytes) + T.barriers_offset());

  const bool produces = warp == kProducerWarp || warp == kProducerWarp + 1;
  if (ptx::elect_sync()) {
    if (warp < kProducerWarp) pipeline.initialise(warp, kProducerWarp, T.warpgroups_per_tile() * 4);
    if (produces) {
      ptx::prefetch_tensormap(&params.loads[warp - kProducerWarp].map);
      ptx::prefetch_tensormap(&params.loads[warp - kProducerWarp].edge_map);
    }
    if (warp == kProducerWarp && params.output.by_tma) ptx::prefetch_tensormap(&params.output.map);
    if (warp == kProducerWarp + 1 && params.output.clipped_tiles > 0) ptx::prefetch_tensormap(&params.output.tile_map);
    if (warp == kProducerWarp + 1 && schedule.cluster_k > 1)
      ClusterSplitKReduce<T>(params, cluster_coord, shared).initialise();
  }
  __syncthreads();
  if (schedule.multicasts()) ptx::barrier_cluster_sync_relaxed();

  if (warp >= kProducerWarp) {
    if constexpr (T.trades_registers()) ptx::setmaxnreg_dec<24>();
    if (produces && ptx::elect_sync()) Producer(params, pipeline, cluster_coord, warp - kProducerWarp).run();
  } else {
    if constexpr (T.trades_registers()) ptx::setmaxnreg_inc<T.traded_registers()>();
    consume<T, Finisher>(params, pipeline, cluster_coord, shared, warp);
  }
}

}  // namespace tilewright::hopper
