#include "cuda/gemm/split_operand.hpp"
#include "cuda/gemm/split_pair.cuh"
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "kernels/common/fast_divmod.hpp"

namespace tilewright::cuda {
namespace split {
namespace {

constexpr int kBlockGroups = 8;
constexpr int kThreads = 32 * kBlockGroups;
constexpr int kEach = kChunkBytes / 2;

struct Params {
  Shape shape;
  MatrixRef source;
  std::byte* target;
  FastDivmod k_tiles_per_tap, taps, row_blocks;
};

/// A warp takes one k-tile of one group, so it reads whole sectors whichever axis of the source is dense.
__global__ void __launch_bounds__(kThreads) split_kernel(const __grid_constant__ Params params) {
  const Shape& shape = params.shape;
  auto batch = static_cast<int>(blockIdx.x);
  const int64_t within_tap = params.k_tiles_per_tap.divmod(batch);
  const int64_t tap = params.taps.divmod(batch);
  const int64_t group = (params.row_blocks.divmod(batch) * kBlockGroups) + (threadIdx.x / 32);
  const auto line = static_cast<int>(threadIdx.x % 32 / 4);
  const auto chunk = static_cast<int>(threadIdx.x % 4);
  Gpu::pdl_wait();
  if (group >= shape.groups()) return;

  const int64_t row = (group * kGroupRows) + line;
  const int64_t k = (within_tap * kTileK) + (chunk * kEach);
  const auto count = static_cast<int>(row < shape.rows ? lesser<int64_t>(shape.tap_k - k, kEach) : 0);
  const uint32_t* const source =
      static_cast<const uint32_t*>(params.source.data) + offset_of(params.source, batch, row, (tap * shape.tap_k) + k);
  const auto values = decode<DType::f32, kEach>(load_elements<4, kEach>(source, params.source.col_stride, count));
  Chunk chunks[kParts];
  TW_UNROLL
  for (int i = 0; i < kEach / 2; ++i) {
    const Array<uint32_t, kParts> parts = parts_of(values[2 * i], values[(2 * i) + 1]);
    for (int part = 0; part < kParts; ++part) chunks[part].word[i] = parts[part];
  }
  std::byte* const target = params.target + (((batch * shape.groups()) + group) * shape.group_pitch()) +
                            (((tap * params.k_tiles_per_tap.value) + within_tap) * kGroupBytes) + (line * kLineBytes) +
                            ((chunk ^ (line / 2)) * kChunkBytes);
  TW_UNROLL
  for (int part = 0; part < kParts; ++part) store_words(target + (part * kPartBytes), chunks[part]);
}

}  // namespace
}  // namespace split

void split_operand(const split::Shape& shape, const MatrixRef& source, const LaunchContext& context) {
  const int64_t row_blocks = ceil_div(shape.groups(), split::kBlockGroups);
  const split::Params params{.shape = shape,
                             .source = source,
                             .target = context.workspace,
                             .k_tiles_per_tap = FastDivmod::of(shape.k_tiles() / shape.taps),
                             .taps = FastDivmod::of(shape.taps),
                             .row_blocks = FastDivmod::of(row_blocks)};
  const auto blocks = static_cast<unsigned>(shape.batches * row_blocks * shape.k_tiles());
  launch(split::split_kernel, {.grid = blocks, .block = split::kThreads, .use_pdl = true}, params, context);
}

}  // namespace tilewright::cuda
