// The shaders' kernels, as the back end and its self-check launch them.
#pragma once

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
[[nodiscard]] std::string kernel_name(const gpu::DirectKind& kind, const DeviceFacts& device);

void dispatch_direct(Queue& queue, const std::string& kernel, const GemmParams& params, uint32_t blocks);
void dispatch_job(Queue& queue, const std::string& job, std::span<const std::byte> argument, int64_t count);

/// The first time that it meets this kind's MMA op, tries the op on the GPU and waits for the result.
/// Throws std::runtime_error if that is wrong.
void verify_op(const gpu::DirectKind& kind, const DeviceFacts& device);

}  // namespace tilewright::metal
