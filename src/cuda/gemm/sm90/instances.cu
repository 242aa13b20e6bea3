// Compiled once for each value of TILEWRIGHT_HOPPER_PART.
#include "cuda/gemm/sm90/instances.hpp"
#include "cuda/gemm/sm90/kernel.cuh"

namespace tilewright::hopper {

template <int Rows, int Width, int Traits, int Residents>
__global__ void __launch_bounds__((Tile{Rows, Width, Traits, Residents}.threads()), Residents)
    hopper_gemm(const __grid_constant__ Params params) {
  run_body<Tile{Rows, Width, Traits, Residents}>(params);
}

namespace {

template <size_t Index>
const void* search_from(int index) {
  if constexpr (Index < kTiles.size()) {
    constexpr Tile kTile = kTiles[Index];
    if (index != Index) return search_from<Index + kParts>(index);
    return reinterpret_cast<const void*>(hopper_gemm<kTile.rows, kTile.width, kTile.traits, kTile.ctas_per_sm>);
  }
  return nullptr;
}

}  // namespace

template <>
const void* kernel_in_part<TILEWRIGHT_HOPPER_PART>(int index) {
  return search_from<TILEWRIGHT_HOPPER_PART>(index);
}

}  // namespace tilewright::hopper
