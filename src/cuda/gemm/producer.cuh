// A producer's loop over tiles and k-tiles, which is the same for every loader.
#pragma once

#include "cuda/gemm/concepts.cuh"
#include "cuda/ptx/griddepcontrol.cuh"

namespace tilewright::cuda {

template <class ConcreteLoader, class Params, TileScheduler Scheduler>
TW_DEVICE void produce_with(const Params& params, Scheduler scheduler, ClusterCoord coord, Pipeline& pipeline) {
  static_assert(Loader<ConcreteLoader, Params>);
  for (; scheduler.has_work(); scheduler.advance()) {
    const WorkTile work = scheduler.work();
    ConcreteLoader loader(params, coord, work);
    // A kernel that is let in just as its predecessor exits is spread unevenly, so the trigger comes a little early.
    const int trigger_at = scheduler.has_next() ? 0 : lesser(params.pipeline.pdl_trigger_distance + 1, work.k_tiles);
    if (scheduler.is_among_first(1)) {
      loader.prefetch(work);
      ptx::pdl_wait();
    }
    TW_NO_UNROLL
    for (int left = work.k_tiles; left > 0; --left) {
      if (left == trigger_at) ptx::pdl_launch_dependents();
      pipeline.producer_acquire();
      loader.issue(pipeline.stage());
      pipeline.advance();
    }
  }
}

/// `warp` counts the loader's own.
template <class AnyLoader, class Params, TileScheduler Scheduler>
TW_DEVICE void produce(const Params& params, const Scheduler& scheduler, ClusterCoord coord, Pipeline pipeline,
                       int warp) {
  if constexpr (requires { typename AnyLoader::First; }) {
    if (AnyLoader::First::applies(params))
      return produce<typename AnyLoader::First>(params, scheduler, coord, pipeline, warp);
    if (AnyLoader::kWarps == 1 || warp == 0)
      produce<typename AnyLoader::Second>(params, scheduler, coord, pipeline, warp);
  } else if (AnyLoader::takes_part()) {
    produce_with<AnyLoader>(params, scheduler, coord, pipeline);
    if (params.cluster.multicasts()) pipeline.producer_tail();
  }
}

/// Calls `action.operator()<Loader>(warp)` for the loader that owns a producer warp, if any does.
template <class First, class... Others, class Action>
TW_DEVICE void with_loader_of(LoaderList<First, Others...> /*loaders*/, int producer_warp, Action action) {
  if (producer_warp < First::kWarps) return action.template operator()<First>(producer_warp);
  if constexpr (sizeof...(Others) > 0) with_loader_of(LoaderList<Others...>{}, producer_warp - First::kWarps, action);
}

}  // namespace tilewright::cuda
