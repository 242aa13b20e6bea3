// The kernels that use no matrix unit: `direct`, split-K's second stage, copies, row operations and jobs.
#include "core/jobs.hpp"
#include "hip/gcn.hpp"
#include "kernels/copy/strided_copy.hpp"
#include "kernels/gemm/direct/host/catalogue.hpp"
#include "kernels/gemm/split_k_reduce.hpp"
#include "kernels/quantize/one_pass.hpp"
#include "kernels/rows/rms_norm.hpp"
#include "kernels/rows/rotary.hpp"
#include "kernels/rows/top_k.hpp"

namespace tilewright::hip {

template <int Instance>
TW_HIP_KERNEL(direct::kThreads)
direct_kernel(Argument /*argument*/) {
  direct::body<gpu::PlainParts<gpu::kDirectKinds[Instance]>>(argument<GemmParams>(), Gpu::thread_id());
}

template <int IsInteger>
TW_HIP_KERNEL(reduce::kThreads)
reduce_kernel(Argument /*argument*/) {
  __attribute__((shared)) reduce::Scratch scratch;
  using Acc = std::conditional_t<IsInteger != 0, int32_t, float>;
  reduce::body<Gpu, Acc>(argument<reduce::Params>(), Gpu::thread_id(), &scratch);
}

template <int Bytes>
TW_HIP_KERNEL(strided_copy::kThreads)
copy_rows(Argument /*argument*/) {
  strided_copy::rows<Gpu, Bytes>(argument<strided_copy::Params>(), Gpu::thread_id());
}

template <int Bytes>
TW_HIP_KERNEL(strided_copy::kThreads)
copy_transposed(Argument /*argument*/) {
  __attribute__((shared)) strided_copy::Tile<Bytes> tile;
  strided_copy::transpose<Gpu, Bytes>(argument<strided_copy::Params>(), Gpu::thread_id(), &tile);
}

template <int Type>
TW_HIP_KERNEL(quantize::kThreads)
quantize_kernel(Argument /*argument*/) {
  __attribute__((shared)) quantize::Scratch scratch;
  quantize::body<Gpu, static_cast<DType>(Type)>(argument<quantize::Params>(), Gpu::thread_id(), &scratch);
}

template <int Type>
TW_HIP_KERNEL(rows::kThreads)
rms_norm_kernel(Argument /*argument*/) {
  __attribute__((shared)) rows::Sums sums;
  rows::rms_norm<Gpu, static_cast<DType>(Type), rows::kHeld, rows::kInFlightOnAmd>(argument<rows::NormParams>(),
                                                                                   Gpu::thread_id(), &sums);
}

template <int Type>
TW_HIP_KERNEL(rows::kThreads)
rotary_kernel(Argument /*argument*/) {
  __attribute__((shared)) rows::Sums sums;
  rows::rotary<Gpu, static_cast<DType>(Type)>(argument<rows::RotaryParams>(), Gpu::thread_id(), &sums);
}

template <int Instance>
TW_HIP_KERNEL(rows::kThreads)
top_k_kernel(Argument /*argument*/) {
  __attribute__((shared)) rows::TopKScratch scratch;
  rows::top_k<Gpu>(argument<rows::TopKParams>(), Gpu::thread_id(), &scratch);
}

template <int Instance>
TW_HIP_KERNEL(kJobThreads)
job_kernel(Argument /*argument*/) {
  using Body = std::variant_alternative_t<Instance, Job>;
  const ThreadId id = Gpu::thread_id();
  const int64_t count = argument<Body>().count();
  for (int64_t index = (int64_t{id.block} * kJobThreads) + id.local; index < count;
       index += kMostJobBlocks * kJobThreads) {
    argument<Body>()(index);
  }
}

using FloatTypes = std::index_sequence<size_t(DType::f32), size_t(DType::f16), size_t(DType::bf16)>;

TW_HIP_INSTANCES(direct_kernel, gpu::DirectIndices)
TW_HIP_INSTANCES(reduce_kernel, std::make_index_sequence<2>)
TW_HIP_INSTANCES(copy_rows, std::index_sequence<1, 2, 4>)
TW_HIP_INSTANCES(copy_transposed, std::index_sequence<1, 2, 4>)
TW_HIP_INSTANCES(quantize_kernel, FloatTypes)
TW_HIP_INSTANCES(rms_norm_kernel, FloatTypes)
TW_HIP_INSTANCES(rotary_kernel, FloatTypes)
TW_HIP_INSTANCES(top_k_kernel, std::index_sequence<0>)
TW_HIP_INSTANCES(job_kernel, std::make_index_sequence<std::variant_size_v<Job>>)

}  // namespace tilewright::hip
