#include "hip/gcn.hpp"

namespace tilewright::hip {

template <int Instance>
TW_HIP_KERNEL(pingpong::kWaves* PingpongGpu::kLanes)
pingpong_kernel(Argument /*argument*/) {
  using Parts = typename gpu::amd::Kernel<PingpongGpu, Mfma, kArchitecture, Instance>::Parts;
  pingpong::body<Parts>(argument<GemmParams>(), Gpu::thread_id());
}

TW_HIP_INSTANCES(pingpong_kernel, gpu::amd::Indices)

}  // namespace tilewright::hip
