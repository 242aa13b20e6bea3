#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "cuda/routes.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;

/// The blocks that must fit a multiprocessor. With 0, ptxas chooses.
template <class Body>
constexpr int resident_blocks() {
  if constexpr (requires { Body::kMostRegisters; }) return 65536 / kThreads / Body::kMostRegisters;
  return 0;
}

template <class Body>
__global__ void __launch_bounds__(kThreads, resident_blocks<Body>())
    for_each_kernel(const __grid_constant__ Body body) {
  Gpu::pdl_wait();
  const int64_t count = body.count();
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t index = (int64_t{blockIdx.x} * kThreads) + threadIdx.x; index < count; index += step) body(index);
}

template <class Body>
void launch_body(const Body& body, const LaunchContext& context) {
  const auto blocks = static_cast<unsigned>(lesser(ceil_div(body.count(), kThreads), kMaxBlocks));
  if (blocks > 0) launch(for_each_kernel<Body>, {.grid = blocks, .block = kThreads, .use_pdl = true}, body, context);
}

__global__ void do_nothing() {}

}  // namespace

const void* empty_kernel() { return reinterpret_cast<const void*>(do_nothing); }

void for_each(const Job& job, const LaunchContext& context) {
  std::visit([&](const auto& body) { launch_body(body, context); }, job);
}

}  // namespace tilewright::cuda
