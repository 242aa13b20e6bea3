#include "cuda/gemm/split_k_reduce.hpp"
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/mma_sync.cuh"
#include "cuda/routes.hpp"
#include "kernels/gemm/direct/host/catalogue.hpp"
#include "kernels/gemm/direct/host/routes.hpp"

namespace tilewright::cuda {
namespace {

template <class Parts>
__global__ __launch_bounds__(direct::kThreads) void direct_kernel(const __grid_constant__ GemmParams params) {
  Gpu::pdl_wait();
  direct::body<Parts>(params, Gpu::thread_id());
}

template <size_t... Index>
auto list_kernels(std::index_sequence<Index...> /*unused*/) {
  return std::array{&direct_kernel<gpu::MmaSyncParts<ptx::MmaSync, gpu::kDirectKinds[Index]>>...};
}

void multiply(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
  static const auto kernels = list_kernels(gpu::DirectIndices());
  launch(kernels[instance], {.grid = blocks, .block = direct::kThreads, .use_pdl = true}, params, context);
}

}  // namespace

void add_direct_routes(RouteTable& table) {
  static const gpu::DirectRoutes direct({multiply, launch_reduce});
  direct.add_to(table);
}

}  // namespace tilewright::cuda
