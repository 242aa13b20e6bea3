// Gives the stock `direct` body an epilogue of its own: Gemma's soft cap on logits, cap * tanh(sum / cap).
// Built by nvcc it runs on tensor cores. Built by a host compiler it runs the same body, lane after lane.
#include <array>
#include <cmath>
#include <cstdio>
#include <memory>

#include "gpu/gemm_launch.hpp"
#include "kernels/direct/body.hpp"
#include "kernels/direct/fma_op.hpp"
#ifdef __NVCC__
#include "cuda/ptx/mma_sync.cuh"
#include "kernels/direct/sync_op.hpp"
#endif

namespace tw = tilewright;

namespace {

constexpr int kM = 70, kN = 100, kK = 48;
constexpr float kCap = 30.0F;

/// It inherits `columns`, and leaves scales, bias and the store to the stock `finish`.
struct SoftCap : tw::StockEpilogue {
  template <int N>
  static TW_FN void finish(const tw::EpilogueParams& params, const Columns<N>& run, int64_t batch, int64_t row,
                           tw::Array<float, N> sums, tw::Array<float, N> up_sums) {
    for (int i = 0; i < N; ++i) sums[i] = kCap * tanhf(sums[i] / kCap);
    StockEpilogue::finish(params, run, batch, row, sums, up_sums);
  }
};

template <class MmaOp>
using CappedParts =
    tw::direct::Parts<MmaOp, tw::DType::f32, tw::GemmSource::dense, int64_t, tw::WeightLayout::rows, SoftCap>;

struct Matrices {
  std::array<std::array<float, kK>, kM> x;
  std::array<std::array<float, kK>, kN> weight;
  std::array<std::array<float, kN>, kM> y;
};

#ifdef __NVCC__
__global__ void capped_kernel(const __grid_constant__ tw::GemmParams params) {
  tw::direct::body<CappedParts<tw::direct::SyncOp<tw::ptx::MmaSync<tw::DType::f32>>>>(params,
                                                                                      {blockIdx.x, threadIdx.x});
}

auto allocate() {
  Matrices* matrices = nullptr;
  cudaMallocManaged(&matrices, sizeof(Matrices));
  return std::unique_ptr<Matrices, decltype(&cudaFree)>(matrices, cudaFree);
}

void launch(const tw::GemmParams& params, uint32_t blocks) {
  capped_kernel<<<blocks, tw::direct::kThreads>>>(params);
  cudaDeviceSynchronize();
}
#else
auto allocate() { return std::make_unique<Matrices>(); }

void launch(const tw::GemmParams& params, uint32_t blocks) {
  for (uint32_t block = 0; block < blocks; ++block) {
    for (uint32_t lane = 0; lane < tw::direct::kThreads; ++lane) {
      tw::direct::body<CappedParts<tw::direct::FmaOp<float>>>(params, {block, lane});
    }
  }
}
#endif

}  // namespace

int main() {
  const auto data = allocate();
  if (!data) {
    std::puts("no CUDA device");
    return 77;
  }
  for (int k = 0; k < kK; ++k) {
    for (int i = 0; i < kM; ++i) data->x[i][k] = static_cast<float>(((i + (k * k)) % 7) - 3);
    for (int j = 0; j < kN; ++j) data->weight[j][k] = static_cast<float>(((j * k) % 5) - 2);
  }
  const auto rows = [](void* first, int64_t pitch) {
    return tw::MatrixRef{.data = first, .row_stride = pitch, .col_stride = 1};
  };
  const tw::GemmProblem problem{.m = kM,
                                .n = kN,
                                .k = kK,
                                .a = rows(&data->x, kK),
                                .w = rows(&data->weight, kK),
                                .epilogue = {.out = rows(&data->y, kN)}};
  const tw::GemmParams params = tw::gpu::gemm_params(problem, {.rows = tw::direct::kTile, .lines = tw::direct::kTile});
  launch(params, 1U << (params.grid.row_bits + params.grid.col_bits));

  int wrong = 0;
  for (int i = 0; i < kM; ++i) {
    for (int j = 0; j < kN; ++j) {
      double sum = 0;
      for (int k = 0; k < kK; ++k) sum += data->x[i][k] * data->weight[j][k];
      wrong += std::abs(data->y[i][j] - (kCap * std::tanh(sum / kCap))) < 1e-4 ? 0 : 1;
    }
  }
  std::printf("%d of %d capped logits are wrong\n", wrong, kM * kN);
  return wrong == 0 ? 0 : 1;
}
