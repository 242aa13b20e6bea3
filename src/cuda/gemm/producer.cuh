// A producer's loop over tiles and k-tiles, which is the same for every loader.
#pragma once

#include <new>
#include <type_traits>

#include "cuda/gemm/concepts.cuh"
#include "cuda/ptx/griddepcontrol.cuh"

namespace tilewright::cuda {

template <class ConcreteLoader, class Params, TileScheduler Scheduler>
TW_DEVICE void load_tiles(const Params& params, Scheduler& scheduler, ClusterCoord coord, Pipeline& pipeline,
                          ConcreteLoader& loader, int k_tiles) {
  ptx::pdl_wait();
  TW_NO_UNROLL
  while (true) {
    // A kernel that is let in just as its predecessor exits is spread unevenly, so the trigger comes a little early.
    const int trigger_at = scheduler.has_next() ? 0 : lesser(params.pipeline.pdl_trigger_distance + 1, k_tiles);
    TW_NO_UNROLL
    for (int left = k_tiles; left > 0; --left) {
      if (left == trigger_at) ptx::pdl_launch_dependents();
      pipeline.producer_acquire();
      loader.issue(pipeline.stage());
      pipeline.advance();
    }
    scheduler.advance();
    if (!scheduler.has_work()) break;
    const WorkTile work = scheduler.work();
    new (&loader) ConcreteLoader(params, coord, work);
    k_tiles = work.k_tiles;
  }
  if (params.cluster.multicasts()) pipeline.producer_tail();
}

/// `warp` counts the loader's own. A CTA that starts only as the previous kernel ends delays all later ones, so the
/// whole warp makes its first loader while the consumers set up the barriers, and only then calls `wait_for_barriers`,
/// exactly once.
template <class AnyLoader, class Params, TileScheduler Scheduler>
TW_DEVICE void produce(const Params& params, Scheduler scheduler, ClusterCoord coord, Pipeline pipeline, int warp,
                       auto wait_for_barriers) {
  if constexpr (requires { typename AnyLoader::First; }) {
    if (AnyLoader::First::applies(params))
      return produce<typename AnyLoader::First>(params, scheduler, coord, pipeline, warp, wait_for_barriers);
    if (AnyLoader::kWarps > 1 && warp > 0) return wait_for_barriers();
    produce<typename AnyLoader::Second>(params, scheduler, coord, pipeline, warp, wait_for_barriers);
  } else {
    static_assert(Loader<AnyLoader, Params> && std::is_trivially_destructible_v<AnyLoader>);
    if (!scheduler.has_work()) return wait_for_barriers();
    const WorkTile work = scheduler.work();
    AnyLoader loader(params, coord, work);
    wait_for_barriers();
    if (!AnyLoader::takes_part()) return;
    loader.prefetch(work);
    load_tiles(params, scheduler, coord, pipeline, loader, work.k_tiles);
  }
}

/// Calls `action.operator()<Loader>(warp)` for the loader that owns a producer warp, if any does.
template <class First, class... Others, class Action>
TW_DEVICE void with_loader_of(LoaderList<First, Others...> /*loaders*/, int producer_warp, Action action) {
  if (producer_warp < First::kWarps) return action.template operator()<First>(producer_warp);
  if constexpr (sizeof...(Others) > 0) with_loader_of(LoaderList<Others...>{}, producer_warp - First::kWarps, action);
}

}  // namespace tilewright::cuda
