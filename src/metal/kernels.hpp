// The shaders' kernels, as the back end and its self-check launch them.
#pragma once

#include <functional>
#include <string>

#include "kernels/gemm/direct/host/catalogue.hpp"
#include "metal/runtime.hpp"

namespace tilewright::metal {

template <class Params>
std::span<const std::byte> bytes_of(const Params& params) {
  static_assert(sizeof(Params) <= 4096, "the most that setBytes takes");
  return std::as_bytes(std::span(&params, 1));
}

/// Throws std::invalid_argument if the call has no MetalStream.
Queue& queue_of(const LaunchContext& context);

/// The shader's spelling of a type, of the MMA op that serves a kind, and of its whole kernel.
[[nodiscard]] std::string type_name(DType dtype);
[[nodiscard]] std::string op_name(const gpu::DirectKind& kind, const DeviceFacts& device);
[[nodiscard]] std::string kernel_name(const gpu::DirectKind& kind, const std::string& op);

void dispatch_direct(Queue& queue, const std::string& kernel, const GemmParams& params, uint32_t blocks);
void dispatch_job(Queue& queue, const std::string& job, std::span<const std::byte> argument, int64_t count);

/// Calls `dispatch` with the name of the kind's MMA op. The first time that it meets an op, it tries the op on the GPU,
/// waits, and throws std::runtime_error if the result is wrong. If a kernel with tensor operations does not compile, it
/// warns, and uses simdgroup matrices for this call and all later ones.
void with_mma_op(const gpu::DirectKind& kind, const DeviceFacts& device,
                 const std::function<void(const std::string&)>& dispatch);

}  // namespace tilewright::metal
