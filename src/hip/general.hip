// The kernels that use no matrix unit: `direct`, split-K's second stage, copies and jobs.
#include "hip/gcn.hpp"
#include "hip/launch.hpp"
#include "kernels/copy/host/plan.hpp"
#include "kernels/gemm/direct/host/catalogue.hpp"

namespace tilewright::hip {
namespace {

constexpr int kJobThreads = 256;
constexpr int64_t kMostJobBlocks = 1 << 20;

template <class Parts>
TW_HIP_KERNEL(direct::kThreads)
direct_kernel(const GemmParams /*argument*/) {
  direct::body<Parts>(argument<GemmParams>(), Gpu::thread_id());
}

template <size_t... Index>
auto list_direct_kernels(std::index_sequence<Index...> /*unused*/) {
  return std::array{&direct_kernel<gpu::PlainParts<gpu::kDirectKinds[Index]>>...};
}

template <class Acc>
TW_HIP_KERNEL(reduce::kThreads)
reduce_kernel(const reduce::Params /*argument*/) {
  __attribute__((shared)) reduce::Scratch scratch;
  reduce::body<Gpu, Acc>(argument<reduce::Params>(), Gpu::thread_id(), &scratch);
}

template <int Bytes>
TW_HIP_KERNEL(strided_copy::kThreads)
copy_rows(const strided_copy::Params /*argument*/) {
  strided_copy::rows<Gpu, Bytes>(argument<strided_copy::Params>(), Gpu::thread_id());
}

template <int Bytes>
TW_HIP_KERNEL(strided_copy::kThreads)
copy_transposed(const strided_copy::Params /*argument*/) {
  __attribute__((shared)) strided_copy::Tile<Bytes> tile;
  strided_copy::transpose<Gpu, Bytes>(argument<strided_copy::Params>(), Gpu::thread_id(), &tile);
}

template <class Body>
TW_HIP_KERNEL(kJobThreads)
job_kernel(const Body /*argument*/) {
  const Body& body = argument<Body>();
  const ThreadId id = Gpu::thread_id();
  const int64_t count = body.count();
  for (int64_t index = (int64_t{id.block} * kJobThreads) + id.local; index < count;
       index += kMostJobBlocks * kJobThreads)
    body(index);
}

}  // namespace

void launch_direct(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
  launch(list_direct_kernels(gpu::DirectIndices()) [instance], { blocks, direct::kThreads }, params, context);
}

void launch_reduce(const reduce::Params& params, bool integer_acc, const LaunchContext& context) {
  launch(integer_acc ? reduce_kernel<int32_t> : reduce_kernel<float>, {reduce::block_count(params), reduce::kThreads},
         params, context);
}

void launch_copy(const CopyProblem& problem, const LaunchContext& context) {
  const gpu::CopyPlan plan = gpu::plan_copy(problem);
  const std::array kernels = plan.transposes ? std::array{&copy_transposed<1>, &copy_transposed<2>, &copy_transposed<4>}
                                             : std::array{&copy_rows<1>, &copy_rows<2>, &copy_rows<4>};
  launch(kernels[plan.element_bytes / 2], {plan.blocks, strided_copy::kThreads}, plan.params, context);
}

void launch_job(const Job& job, const LaunchContext& context) {
  std::visit(
      [&]<class Body>(const Body& body) {
        launch(job_kernel<Body>, {lesser(ceil_div(body.count(), kJobThreads), kMostJobBlocks), kJobThreads}, body,
               context);
      },
      job);
}

}  // namespace tilewright::hip
