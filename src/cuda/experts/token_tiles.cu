#include "cuda/experts/token_tiles.hpp"

#include "cuda/experts/block_scan.cuh"
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) token_tiles_kernel(const __grid_constant__ TokenTilesParams params) {
  Gpu::pdl_wait();
  int total = 0;
  for (int first = 0; first < params.groups.count; first += kThreads) {
    const int expert = first + static_cast<int>(threadIdx.x);
    const int first_row = params.groups.offsets[lesser(expert, params.groups.count)];
    const int end_row = params.groups.offsets[lesser(expert + 1, params.groups.count)];
    const int before = exclusive_scan(ceil_div(end_row - first_row, params.tile_rows), total);
    params.tiles->write(expert, before, first_row, end_row, params.tile_rows, params.raster_group);
  }
  if (threadIdx.x == 0) params.tiles->count = total;
}

}  // namespace

void list_token_tiles(const TokenTilesParams& params, const LaunchContext& context) {
  launch(token_tiles_kernel, {.grid = 1, .block = kThreads, .use_pdl = true}, params, context);
}

}  // namespace tilewright::cuda
