#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "cuda/routes.hpp"
#include "kernels/gemm/stream/host/route.hpp"

namespace tilewright::cuda {
namespace {

struct StreamGpu : Gpu {
  static TW_DEVICE int uniform(int value) { return __shfl_sync(~0U, value, 0); }
  static TW_DEVICE void prefetch(const void* address) { ptx::prefetch_l2(address); }
  static TW_DEVICE Chunk load_once(const void* address) { return ptx::ld_global_once(address); }

  static TW_DEVICE void wait_then_release() {
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
  }
};

template <int Instance>
__global__ __launch_bounds__(512, 1) void stream_kernel(const __grid_constant__ stream::Params params) {
  constexpr gpu::StreamKind kKind = gpu::kFragmentsStreamKinds[Instance];
  extern __shared__ float stream_sums[];
  stream::body<
      gpu::StreamParts<StreamGpu, stream::MmaSyncOp<ptx::MmaSync<kKind.input>>, kKind, WeightLayout::fragments>>(
      params, Gpu::thread_id(), stream_sums);
}

template <size_t... Index>
auto list_kernels(std::index_sequence<Index...> /*unused*/) {
  return std::array{&stream_kernel<Index>...};
}

void launch_stream(int instance, const stream::Params& params, uint32_t blocks, int shared_bytes,
                   const LaunchContext& context) {
  static const auto kernels = list_kernels(std::make_index_sequence<gpu::kFragmentsStreamKinds.size()>());
  launch(kernels[instance], {.grid = blocks, .block = 32 * params.waves, .shared_bytes = shared_bytes, .use_pdl = true},
         params, context);
}

}  // namespace

const GemmRoute& stream_route() {
  static const gpu::StreamRoute route({gpu::kFragmentsStreamKinds, launch_stream});
  return route;
}

}  // namespace tilewright::cuda
