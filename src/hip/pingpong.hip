#include "hip/gcn.hpp"
#include "hip/launch.hpp"
#include "kernels/gemm/pingpong/host/route.hpp"

namespace tilewright::hip {
namespace {

constexpr int kThreads = pingpong::kWaves * PingpongGpu::kLanes;

template <size_t Instance>
TW_HIP_KERNEL(kThreads)
pingpong_kernel(const GemmParams /*argument*/) {
  pingpong::body<typename gpu::amd::Kernel<PingpongGpu, Mfma, kArchitecture, Instance>::Parts>(argument<GemmParams>(),
                                                                                               Gpu::thread_id());
}

template <size_t... Index>
auto list_kernels(std::index_sequence<Index...> /*unused*/) {
  return std::array{&pingpong_kernel<Index>...};
}

}  // namespace

void launch_pingpong(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
  const int shared_bytes = gpu::pingpong_kinds(context.device)[instance].shape.shared_bytes();
  launch(list_kernels(gpu::amd::Indices()) [instance], { blocks, kThreads, shared_bytes }, params, context);
}

}  // namespace tilewright::hip
