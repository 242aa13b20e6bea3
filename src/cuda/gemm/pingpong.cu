#include "cuda/gemm/pingpong.cuh"
#include "cuda/gemm/split_k_reduce.hpp"
#include "cuda/launch.hpp"
#include "cuda/routes.hpp"
#include "kernels/gemm/pingpong/host/route.hpp"

namespace tilewright::cuda {
namespace {

void multiply(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
  const gpu::PingpongKind& kind = gpu::nvidia::kKinds[instance];
  const bool fp8 = kind.operand() == DType::e4m3;
  launch(fp8 ? find_fp8_pingpong_kernel(instance) : find_pingpong_kernel<false>(instance),
         {.grid = blocks, .block = PingpongGpu::kThreads, .shared_bytes = kind.shape.shared_bytes(), .use_pdl = true},
         params, context);
}

}  // namespace

const GemmRoute& pingpong_route() {
  static const gpu::PingpongRoute route({multiply, launch_reduce});
  return route;
}

}  // namespace tilewright::cuda
