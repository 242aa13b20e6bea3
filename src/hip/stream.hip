#include "hip/gcn.hpp"
#include "kernels/gemm/stream/host/catalogue.hpp"

namespace tilewright::hip {

/// CDNA has no prefetch, and its kernels do not overlap.
struct StreamGpu : Gpu {
  static TW_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }
  static TW_DEVICE void prefetch(const void* /*address*/) {}
  static TW_DEVICE void wait_then_release() {}

  static TW_DEVICE Chunk load_once(const void* address) {
    return bit_cast<Chunk>(__builtin_nontemporal_load(static_cast<const Vector<uint32_t, 4>*>(address)));
  }
};

template <int Instance>
__attribute__((global, amdgpu_flat_work_group_size(64, 64 * gpu::most_stream_waves(DeviceKind::hip)))) void
stream_kernel(Argument /*argument*/) {
  constexpr gpu::StreamKind kKind = gpu::kAmdStreamKinds[Instance];
  extern __attribute__((shared)) float sums[];
  stream::body<gpu::StreamParts<StreamGpu, stream::MfmaOp<Mfma<kKind.input>>, kKind, WeightLayout::rows>>(
      argument<stream::Params>(), Gpu::thread_id(), sums);
}

TW_HIP_INSTANCES(stream_kernel, std::make_index_sequence<gpu::kAmdStreamKinds.size()>)

}  // namespace tilewright::hip
