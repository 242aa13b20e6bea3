// All that the back end asks of Metal. Only gpu.cpp and queue.cpp see metal-cpp.
#pragma once

#include <memory>
#include <span>
#include <stdexcept>
#include <string>

#include <tilewright/metal.hpp>

#include "core/buffer_stream.hpp"
#include "core/route.hpp"

namespace tilewright::metal {

/// The `architecture` of a GPU whose tensor operations may be used.
inline constexpr int kTensorArchitecture = 5;

/// The Apple GPU, if there is one and the system is macOS 14 or later.
std::span<const DeviceFacts> devices();
inline constexpr std::string_view kWhyNoDevices = "the Metal back end needs an Apple GPU and macOS 14 or later";

const char* shader_source();

struct CompileError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A buffer over whole pages of the host's memory, which are not copied. It is null if Metal refuses them.
std::shared_ptr<MTL::Buffer> wrap_pages(std::span<std::byte> pages);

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

/// What it has not committed when it is destroyed never runs, unless it went to a producer.
class Queue final : public BufferStream {
 public:
  /// Work joins the producer's. With none, it goes to the command queue that the process keeps.
  explicit Queue(const ProducerQueue* producer = nullptr);

  /// With a null queue, it makes its own.
  explicit Queue(MTL::CommandQueue* queue);
  ~Queue() override;

  std::span<std::byte> bytes_of(void* buffer) override;
  void* handle() override { return this; }

  std::byte* use(MTL::Buffer* buffer);
  void forget(MTL::Buffer* buffer);

  /// Zeros, which last until their buffer is forgotten.
  SharedMemory allocate(size_t bytes);

  /// Compiles the kernel if this process has not yet. Throws CompileError, and encodes nothing, if that fails.
  void dispatch(const Dispatch& dispatch);
  void commit();
  void wait();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace tilewright::metal
