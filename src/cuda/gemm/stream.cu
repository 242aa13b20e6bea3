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

  /// The next kernel may start only once the previous one has ended, so that it may read what that one wrote.
  static TW_DEVICE void wait_then_release() {
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
  }
};

constexpr int kMostThreads = 32 * gpu::most_stream_waves(DeviceKind::cuda);

template <int Instance>
__global__ __launch_bounds__(kMostThreads, 1) void stream_kernel(const __grid_constant__ stream::Params params) {
  constexpr gpu::StreamKind kKind = gpu::kNvidiaStreamKinds[Instance];
  using Op = stream::MmaSyncOp<ptx::MmaSync<kKind.input>>;
  extern __shared__ float stream_sums[];
  stream::body<gpu::StreamParts<StreamGpu, Op, kKind, WeightLayout::fragments>>(params, Gpu::thread_id(), stream_sums);
}

template <size_t... Index>
auto list_kernels(std::index_sequence<Index...> /*unused*/) {
  return std::array{&stream_kernel<Index>...};
}

void launch_stream(int instance, const stream::Params& params, uint32_t blocks, int shared_bytes,
                   const LaunchContext& context) {
  static const auto kernels = list_kernels(std::make_index_sequence<gpu::kNvidiaStreamKinds.size()>());
  launch(kernels[instance], {.grid = blocks, .block = 32 * params.waves, .shared_bytes = shared_bytes, .use_pdl = true},
         params, context);
}

}  // namespace

const GemmRoute& stream_route() {
  static const gpu::StreamRoute route(launch_stream);
  return route;
}

}  // namespace tilewright::cuda
