// All that the back end asks of Metal. Only runtime.cpp sees metal-cpp.
#pragma once

#include <memory>
#include <span>
#include <string>

#include <tilewright/metal.hpp>

#include "core/route.hpp"

namespace tilewright::metal {

/// The `architecture` of a GPU whose tensor operations may be used.
inline constexpr int kTensorArchitecture = 5;

/// The Apple GPU, if there is one and the system is macOS 14 or later.
std::span<const DeviceFacts> devices();

const char* shader_source();

struct Dispatch {
  std::string kernel;  ///< This names a type of shaders/kernels.metal, as that source would spell it.
  std::span<const std::byte> argument;
  int64_t blocks = 0;
  int threads = 0;
  size_t shared_bytes = 0;
};

/// Memory that the CPU and the GPU share, each under its own address.
struct SharedMemory {
  std::byte* host;
  std::byte* gpu;
  MTL::Buffer* buffer;
};

class Queue {
 public:
  explicit Queue(MTL::CommandQueue* queue);
  Queue(const Queue&) = delete;
  Queue& operator=(const Queue&) = delete;
  ~Queue();

  std::byte* use(MTL::Buffer* buffer);
  void forget(MTL::Buffer* buffer);

  /// Zeros, which last until their buffer is forgotten.
  SharedMemory allocate(size_t bytes);

  /// The GPU address of whole pages of the host's memory, which are not copied.
  std::byte* share(std::span<std::byte> pages);

  /// Compiles the kernel if this process has not yet.
  void dispatch(const Dispatch& dispatch);
  void commit();
  void wait();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tilewright::metal
