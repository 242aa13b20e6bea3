#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "cuda/routes.hpp"
#include "kernels/common/visit_type.hpp"
#include "kernels/quantize/host/route.hpp"

namespace tilewright::cuda {
namespace {

template <DType Type>
__global__ void __launch_bounds__(quantize::kThreads)
    quantize_one_pass(const __grid_constant__ quantize::Params params) {
  __shared__ quantize::Scratch scratch;
  quantize::body<Gpu, Type>(params, Gpu::thread_id(), &scratch);
}

void launch_quantize(const quantize::Params& params, const LaunchContext& context) {
  const auto kernel =
      visit_float_type(params.x.dtype, [](auto type) { return &quantize_one_pass<decltype(type)::value>; });
  launch(kernel,
         {.grid = static_cast<unsigned>(quantize::block_count(params)), .block = quantize::kThreads, .use_pdl = true},
         params, context);
}

}  // namespace

const QuantizeRowsRoute& one_pass_quantize_route() {
  static const gpu::OnePassQuantizeRoute route(launch_quantize);
  return route;
}

}  // namespace tilewright::cuda
