// Calls on a device whose libraries hand over a buffer object and an offset in place of an address, as Metal's do.
#pragma once

#include <cstddef>
#include <span>

namespace tilewright {

/// The functions through which a library lets others add to its own work. They are those of PyTorch's `torch::mps`.
struct ProducerQueue {
  void* (*dispatch_queue)();  ///< The next two may be called only on this serial queue.
  void* (*command_buffer)();
  void (*commit)();
  void (*synchronize)();
};

/// The buffers and the stream of one call.
class BufferStream {
 public:
  BufferStream() = default;
  BufferStream(const BufferStream&) = delete;
  BufferStream& operator=(const BufferStream&) = delete;
  virtual ~BufferStream() = default;

  /// The buffer's bytes at their device addresses. The buffer is kept until the call's work has run.
  virtual std::span<std::byte> bytes_of(void* buffer) = 0;

  /// The `stream` of Call::run and of synchronize.
  virtual void* handle() = 0;
};

}  // namespace tilewright
