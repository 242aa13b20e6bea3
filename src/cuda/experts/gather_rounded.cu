#include "cuda/experts/gather_rounded.hpp"
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "kernels/experts/groups.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kRows = 8;  // A warp takes each of a block's rows.
constexpr int kHeld = 4;  // A lane has this many chunks in flight.

__global__ void __launch_bounds__(32 * kRows)
    gather_rounded_kernel(const __grid_constant__ GatherRoundedParams params) {
  Gpu::pdl_wait();
  const QuantizeRowsProblem& from = params.tokens;
  const QuantizeRowsProblem& to = params.rows;
  const int64_t row = (int64_t{blockIdx.x} * kRows) + (threadIdx.x / 32);
  if (!is_in_a_group(params.groups, row)) return;
  const int64_t token = params.groups.sources[row];
  const auto lane = static_cast<int>(threadIdx.x % 32);
  const auto chunks = static_cast<int>(to.q.row_stride / kChunkBytes);
  const Chunk* source = static_cast<const Chunk*>(from.q.data) + (token * chunks);
  Chunk* target = static_cast<Chunk*>(to.q.data) + (row * chunks);
  for (int first = lane; first < chunks; first += 32 * kHeld) {
    Chunk held[kHeld];
    TW_UNROLL
    for (int i = 0; i < kHeld; ++i) held[i] = source[lesser(first + (32 * i), chunks - 1)];
    TW_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      if (first + (32 * i) < chunks) target[first + (32 * i)] = held[i];
    }
  }
  const int64_t scales = to.group_size > 0 ? to.q.row_stride / kScaleBlock : 1;
  for (int group = lane; group < scales; group += 32)
    to.scale[row + (group * to.scale_group_stride)] = from.scale[token + (group * from.scale_group_stride)];
}

}  // namespace

void gather_rounded(const GatherRoundedParams& params, const LaunchContext& context) {
  const auto blocks = static_cast<unsigned>(ceil_div(params.rows.rows, kRows));
  launch(gather_rounded_kernel, {.grid = blocks, .block = 32 * kRows, .use_pdl = true}, params, context);
}

}  // namespace tilewright::cuda
