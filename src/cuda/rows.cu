// The kernels of rms_norm, rotary_embedding and softmax_top_k.
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/routes.hpp"
#include "kernels/common/visit_type.hpp"
#include "kernels/rows/host/routes.hpp"

namespace tilewright::cuda {
namespace {

/// In a decoding step, the layers' weights have pushed a norm's out of L2. It comes back while the previous kernel
/// runs.
TW_DEVICE void prefetch(const VectorRef& weight, int cols) {
  constexpr int kStepBytes = 64;
  if (blockIdx.x != 0 || weight.data == nullptr || weight.stride != 1) return;
  const int64_t offset = int64_t{threadIdx.x} * kStepBytes;
  if (offset < int64_t{cols} * (weight.dtype == DType::f32 ? 4 : 2)) {
    ptx::prefetch_line_to_l2(static_cast<const char*>(weight.data) + offset);
  }
}

/// Threads that hold fewer chunks leave room for one more block, and so keep as many bytes in flight.
template <DType Type, int Held>
__global__ void __launch_bounds__(rows::kThreads, Held == rows::kHeld ? 3 : 4)
    rms_norm_one_pass(const __grid_constant__ rows::NormParams params) {
  __shared__ rows::Sums sums;
  prefetch(params.weight, params.cols);
  rows::rms_norm<Gpu, Type, Held>(params, Gpu::thread_id(), &sums);
}

template <DType Type>
__global__ void __launch_bounds__(rows::kThreads) rotary_one_pass(const __grid_constant__ rows::RotaryParams params) {
  __shared__ rows::Sums sums;
  prefetch(params.problem.q.weight, static_cast<int>(params.problem.cols));
  prefetch(params.problem.k.weight, static_cast<int>(params.problem.cols));
  rows::rotary<Gpu, Type>(params, Gpu::thread_id(), &sums);
}

__global__ void __launch_bounds__(rows::kThreads) top_k_ranks(const __grid_constant__ rows::TopKParams params) {
  __shared__ rows::TopKScratch scratch;
  rows::top_k<Gpu>(params, Gpu::thread_id(), &scratch);
}

template <class Params>
void launch_teams(void (*kernel)(Params), const Params& params, const LaunchContext& context) {
  const auto blocks = static_cast<unsigned>(params.teams.blocks());
  launch(kernel, {.grid = blocks, .block = rows::kThreads, .use_pdl = true}, params, context);
}

void launch_rms_norm(const rows::NormParams& params, const LaunchContext& context) {
  constexpr int kFewer = rows::kHeld - 1;
  const bool holds_fewer = params.in_chunks && params.cols <= (kFewer * kChunkBytes / size_of(params.x.dtype))
                                                                  << params.teams.thread_bits;
  const auto pick = [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    return holds_fewer ? rms_norm_one_pass<kType, kFewer> : rms_norm_one_pass<kType, rows::kHeld>;
  };
  launch_teams(visit_float_type(params.x.dtype, pick), params, context);
}

void launch_rotary(const rows::RotaryParams& params, const LaunchContext& context) {
  const auto pick = [](auto type) { return &rotary_one_pass<decltype(type)::value>; };
  launch_teams(visit_float_type(params.problem.q.in.dtype, pick), params, context);
}

void launch_top_k(const rows::TopKParams& params, const LaunchContext& context) {
  launch_teams(top_k_ranks, params, context);
}

}  // namespace

void add_row_routes(RouteTable& table) {
  static const gpu::RowRoutes routes({launch_rms_norm, launch_rotary, launch_top_k});
  routes.add_to(table);
}

}  // namespace tilewright::cuda
