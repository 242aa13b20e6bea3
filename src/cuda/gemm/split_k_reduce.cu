#include "cuda/gemm/split_k_reduce.hpp"
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "kernels/gemm/host/split_k_reduce.hpp"

namespace tilewright::cuda {
namespace {

template <class Acc>
__global__ __launch_bounds__(reduce::kThreads, 3) void reduce_kernel(const __grid_constant__ reduce::Params params) {
  __shared__ reduce::Scratch scratch;
  reduce::body<Gpu, Acc>(params, Gpu::thread_id(), &scratch);
}

}  // namespace

void launch_reduce(const reduce::Params& params, bool integer_acc, const LaunchContext& context) {
  const auto blocks = static_cast<unsigned>(reduce::block_count(params));
  launch(integer_acc ? reduce_kernel<int32_t> : reduce_kernel<float>,
         {.grid = blocks, .block = reduce::kThreads, .use_pdl = true}, params, context);
}

void reduce_partials(const GemmProblem& problem, const float* partials, int splits, const LaunchContext& context) {
  launch_reduce(gpu::reduce_params(problem, partials, splits), /*integer_acc=*/false, context);
}

}  // namespace tilewright::cuda
