// What the `stream` body asks of either vendor's GPU, on the host model.
#pragma once

#include "kernels/gemm/stream/host/route.hpp"
#include "model/machine.hpp"

namespace tilewright::model {

struct StreamGpu : Gpu {
  static int uniform(int value) { return value; }
  static void wait_then_release() {}

  /// Reading the byte shows that the address lies inside an operand.
  static void prefetch(const void* address) { std::ignore = +*static_cast<const volatile uint8_t*>(address); }

  static Chunk load_once(const void* address) {
    if (!is_aligned(address, kChunkBytes)) throw std::invalid_argument("a chunk is not aligned");
    return load_words<4>(address);
  }
};

/// This is a function of its own because GCC 12 crashes on `StreamParts` inside a pack expansion.
template <const auto& Kinds, size_t Instance, template <DType> class OpFor, WeightLayout Layout>
void stream_kernel(const stream::Params& params, ThreadId id, float* shared) {
  constexpr gpu::StreamKind kKind = Kinds[Instance];
  stream::body<gpu::StreamParts<StreamGpu, OpFor<kKind.input>, kKind, Layout>>(params, id, shared);
}

/// `OpFor` gives the MMA op of an input type.
template <const auto& Kinds, template <DType> class OpFor, WeightLayout Layout>
void run_stream(int instance, const stream::Params& params, uint32_t blocks, int shared_bytes,
                const LaunchContext& /*context*/) {
  constexpr int kLanes = OpFor<DType::bf16>::kLanes;
  const auto body = []<size_t... Index>(std::index_sequence<Index...>) {
    return std::array{&stream_kernel<Kinds, Index, OpFor, Layout>...};
  }(std::make_index_sequence<Kinds.size()>())[instance];
  run({blocks, params.waves * kLanes, kLanes, static_cast<size_t>(shared_bytes)},
      [&](ThreadId id, void* shared) { body(params, id, static_cast<float*>(shared)); });
}

}  // namespace tilewright::model
