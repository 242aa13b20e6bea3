// The contracts between the parts of a warp-specialised GEMM kernel. `Params` is the kernel's argument.
#pragma once

#include <concepts>

#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/scheduler/work_tile.hpp"

namespace tilewright::cuda {

/// Every role runs its own copy of the scheduler, and all copies in a CTA must give the same tiles. One that learns its
/// tiles from device memory sets kReadsDeviceData, and is then made only after the previous kernel has ended.
template <class T>
concept TileScheduler =
    requires(T scheduler, const typename T::Params& params, const ClusterShape& cluster, int number) {
      { T::kReadsDeviceData } -> std::convertible_to<bool>;
      T(params, cluster, ClusterCoord{}, /*cluster_index=*/number, /*tile_m=*/number);
      { scheduler.has_work() } -> std::same_as<bool>;
      { scheduler.has_next() } -> std::same_as<bool>;
      { scheduler.is_among_first(number) } -> std::same_as<bool>;
      { scheduler.work() } -> std::same_as<WorkTile>;
      scheduler.advance();
    };

/// What a loader needs of the kernel. It has kWarps warps of its own, with kRegisters registers for each thread, and
/// makes kArrivals arrivals at each stage's full barrier. All threads make the first loader, and only those for which
/// `takes_part` is true use it.
template <class T, class Params>
concept LoaderResources = requires(const Params& params) {
  { T::kWarps } -> std::convertible_to<int>;
  { T::kArrivals } -> std::convertible_to<int>;
  { T::kRegisters } -> std::convertible_to<int>;
  { T::takes_part() } -> std::same_as<bool>;
  T::prefetch_descriptors(params);
};

/// A loader is made for one tile. Each `issue` fills its operand's part of a stage with the next k-tile, and makes its
/// arrivals. `prefetch` runs while the previous kernel may still be writing, so it may bring data no further than L2.
template <class T, class Params>
concept Loader = LoaderResources<T, Params> && requires(T loader, const Params& params, const WorkTile& work) {
  T(params, ClusterCoord{}, work);
  loader.prefetch(work);
  loader.issue(Stage{});
};

/// Stands for one of two loaders, of which `First::applies(params)` chooses at run time. The second has one warp, and
/// needs no more of anything than the first.
template <class FirstLoader, class SecondLoader>
struct EitherLoader : SecondLoader {
  using SecondLoader::SecondLoader;
  using First = FirstLoader;
  using Second = SecondLoader;
  static constexpr int kWarps = First::kWarps, kRegisters = First::kRegisters;
  static_assert(Second::kWarps == 1 && Second::kRegisters <= kRegisters);
};

template <class AnyLoader>
TW_DEVICE int arrivals_of(const auto& params) {
  if constexpr (requires { typename AnyLoader::First; }) {
    return AnyLoader::First::applies(params) ? AnyLoader::First::kArrivals
                                             : arrivals_of<typename AnyLoader::Second>(params);
  } else {
    return AnyLoader::kArrivals;
  }
}

/// The loaders that fill a stage, in the order of their warps.
template <class... Loaders>
struct LoaderList {
  static constexpr int kWarps = (Loaders::kWarps + ...);
  static constexpr int kRegisters = [] {
    int most = 0;
    ((most = greater(most, Loaders::kRegisters)), ...);
    return most;
  }();

  static TW_DEVICE int arrivals(const auto& params) { return (arrivals_of<Loaders>(params) + ...); }

  template <class Params>
  static constexpr bool kAreLoaders = (Loader<Loaders, Params> && ...);
};

/// The kernel's work that a mainloop hides behind its MMAs. It calls `on_overlap_point` once, when MMAs are under
/// way, and `on_last_mma_issued` once if its tile is a ping-pong one.
struct NoHooks {
  TW_DEVICE void on_overlap_point() {}
  TW_DEVICE void on_last_mma_issued() {}
};

/// `run` consumes and releases the tile's k-tiles. The mainloop alone knows what its accumulators hold:
/// `accumulates_integers` says how split-K must add them, and `finalize` turns them into fp32 and returns a factor that
/// they still lack, which the epilogue folds into its scales.
template <class T, class Params>
concept Mainloop = requires(const Params& params, const WorkTile& work, Pipeline& pipeline, int warpgroup,
                            NoHooks& hooks, typename T::Accumulators& acc) {
  T::run(params, work, pipeline, warpgroup, hooks, acc);
  { T::accumulates_integers(params) } -> std::same_as<bool>;
  { T::finalize(params, acc) } -> std::same_as<float>;
};

/// Each consumer warp has one epilogue for all its tiles. `begin` starts a tile's loads and must not wait for
/// them, `overlap` follows within its mainloop, `finish` comes after that, and `drain` after the last tile.
template <class T, class Params, class Accumulators>
concept Epilogue = requires(T epilogue, const Params& params, const WorkTile& work, Accumulators& acc, int number) {
  T::prefetch_descriptors(params, /*part=*/number);
  T(params, /*shared_memory=*/uint32_t{}, /*warp=*/number);
  epilogue.begin(work);
  epilogue.overlap(/*first_named_barrier=*/number);
  epilogue.finish(work, acc, /*prescale=*/1.0F);
  epilogue.drain();
};

}  // namespace tilewright::cuda
