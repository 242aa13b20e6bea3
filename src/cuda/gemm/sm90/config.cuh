// The five parts of the library's own kernels. To swap one, derive from this and name another type.
#pragma once

#include <type_traits>

#include "cuda/gemm/concepts.cuh"
#include "cuda/gemm/loader/block_scales.cuh"
#include "cuda/gemm/loader/gather.cuh"
#include "cuda/gemm/loader/tma_im2col.cuh"
#include "cuda/gemm/loader/tma_packed.cuh"
#include "cuda/gemm/loader/tma_tiled.cuh"
#include "cuda/gemm/scheduler/grouped.hpp"
#include "cuda/gemm/sm90/epilogue/epilogue.cuh"
#include "cuda/gemm/sm90/mainloop/dispatch.cuh"

namespace tilewright::cuda::sm90 {

template <Tile T>
struct DefaultConfig {
  static constexpr Tile kTile = T;
  static constexpr MmaOperand kActivations = T.swap_ab() ? MmaOperand::b : MmaOperand::a;
  static constexpr MmaOperand kWeights = T.swap_ab() ? MmaOperand::a : MmaOperand::b;

  /// Convolutions have neither packed weights, FP8 inputs nor groups of rows, so those tiles leave the im2col loader
  /// out. Only their filters are split ahead, so swapped tiles for fp32 do too.
  using TiledLoader = TmaTiledLoader<kActivations>;
  using Im2colOrTiledLoader =
      EitherLoader<TmaIm2colLoader<kActivations, 3>, EitherLoader<TmaIm2colLoader<kActivations, 2>, TiledLoader>>;
  using ActivationLoader =
      std::conditional_t<T.gathers(),
                         EitherLoader<GatherLoader<kActivations, T.swap_ab() ? T.n : T.m, T.k_atoms()>, TiledLoader>,
                         std::conditional_t<T.packed() || T.promotes() || T.grouped() || (T.bf16x6() && T.swap_ab()),
                                            TiledLoader, Im2colOrTiledLoader>>;
  using WeightLoader = std::conditional_t<T.packed(), TmaPackedLoader, TmaTiledLoader<kWeights>>;
  using AScaleLoader = BlockScaleLoader<MmaOperand::a, T.m, 1, T.block_scales_offset()>;
  using BScaleLoader = BlockScaleLoader<MmaOperand::b, T.block_scales_along_n(), T.rows_per_block_scale(),
                                        T.block_scales_offset() + (4 * T.m)>;

  using Params = sm90::Params;
  using Scheduler = std::conditional_t<T.grouped(), GroupedScheduler<T.swap_ab()>, PersistentScheduler>;
  using Loaders =
      std::conditional_t<T.block_scaled(), LoaderList<ActivationLoader, WeightLoader, AScaleLoader, BScaleLoader>,
                         LoaderList<ActivationLoader, WeightLoader>>;
  using Mainloop =
      std::conditional_t<T.has_partials(), std::conditional_t<T.bf16x6(), Bf16x6Mainloop<T>, Fp8Mainloop<T>>,
                         std::conditional_t<T.packed(), DequantMainloop<T>, DenseMainloop<T>>>;
  using Epilogue = WarpEpilogue<T>;
};

}  // namespace tilewright::cuda::sm90
