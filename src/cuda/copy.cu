#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "kernels/copy/host/plan.hpp"

namespace tilewright::cuda {
namespace {

using strided_copy::kThreads;
using strided_copy::Params;

template <int Bytes>
__global__ __launch_bounds__(kThreads) void copy_rows(const __grid_constant__ Params params) {
  strided_copy::rows<Gpu, Bytes>(params, Gpu::thread_id());
}

template <int Bytes>
__global__ __launch_bounds__(kThreads) void copy_transposed(const __grid_constant__ Params params) {
  __shared__ strided_copy::Tile<Bytes> tile;
  strided_copy::transpose<Gpu, Bytes>(params, Gpu::thread_id(), &tile);
}

template <int Bytes>
void launch_copy(const gpu::CopyPlan& plan, const LaunchContext& context) {
  launch(plan.transposes ? copy_transposed<Bytes> : copy_rows<Bytes>,
         {.grid = static_cast<unsigned>(plan.blocks), .block = kThreads, .use_pdl = true}, plan.params, context);
}

}  // namespace

void copy(const CopyProblem& problem, const LaunchContext& context) {
  const gpu::CopyPlan plan = gpu::plan_copy(problem);
  if (plan.blocks == 0) return;
  switch (plan.element_bytes) {
    case 1: return launch_copy<1>(plan, context);
    case 2: return launch_copy<2>(plan, context);
    default: return launch_copy<4>(plan, context);
  }
}

}  // namespace tilewright::cuda
