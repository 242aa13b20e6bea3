// This is compiled once for each value of TILEWRIGHT_SM90_PART.
#include "cuda/gemm/sm90/compiled_kernel.cuh"
#include "cuda/gemm/sm90/instances.hpp"

namespace tilewright::cuda::sm90 {

/// Plain integers give the kernels names that profilers can show.
template <int M, int N, int Traits, int CtasPerSm>
struct StockConfig : DefaultConfig<Tile{M, N, Traits, CtasPerSm}> {};

namespace {

template <size_t Index>
CompiledKernel search_from(int tile) {
  if constexpr (Index < kTiles.size()) {
    constexpr Tile kTile = kTiles[Index];
    if (tile != Index) return search_from<Index + kParts>(tile);
    return compiled_kernel<StockConfig<kTile.m, kTile.n, kTile.traits, kTile.ctas_per_sm>>();
  }
  return {};
}

}  // namespace

template <>
CompiledKernel kernel_in_part<TILEWRIGHT_SM90_PART>(int tile) {
  return search_from<TILEWRIGHT_SM90_PART>(tile);
}

}  // namespace tilewright::cuda::sm90
