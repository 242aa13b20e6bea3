// Encoding dispatches, into command buffers of our own or into those of the library that owns the tensors.
#include <dispatch/dispatch.h>

#include <bit>
#include <exception>
#include <functional>
#include <stdexcept>
#include <utility>

#include "metal/gpu.hpp"

namespace tilewright {
namespace metal {
namespace {

constexpr size_t kSharedGranule = 16;

using Buffers = std::map<MTL::Buffer*, NS::SharedPtr<MTL::Buffer>>;

void encode(MTL::ComputeCommandEncoder* encoder, const MTL::ComputePipelineState* pipeline, const Dispatch& dispatch,
            const Buffers& buffers) {
  encoder->setComputePipelineState(pipeline);
  for (const auto& entry : buffers) encoder->useResource(entry.first, MTL::ResourceUsageRead | MTL::ResourceUsageWrite);
  encoder->setBytes(dispatch.argument.data(), dispatch.argument.size(), 0);
  encoder->setThreadgroupMemoryLength(round_up(greater<size_t>(dispatch.shared_bytes, 1), kSharedGranule), 0);
  encoder->dispatchThreadgroups(MTL::Size(dispatch.blocks, 1, 1), MTL::Size(dispatch.threads, 1, 1));
}

/// The kernels reach buffers by address, so the commands must be told to keep them.
void keep_until_completed(MTL::CommandBuffer* commands, const Buffers& buffers) {
  commands->addCompletedHandler(MTL::HandlerFunction([buffers](MTL::CommandBuffer* /*commands*/) {}));
}

/// An exception that passed through libdispatch would end the process, so it is carried round.
void run_on(void* dispatch_queue, const std::function<void()>& action) {
  struct Task {
    const std::function<void()>& action;
    std::exception_ptr error;
  } task{action, nullptr};
  dispatch_sync_f(static_cast<dispatch_queue_t>(dispatch_queue), &task, [](void* context) {
    Task& running = *static_cast<Task*>(context);
    const auto pool = open_pool();
    try {
      running.action();
    } catch (...) {
      running.error = std::current_exception();
    }
  });
  if (task.error) std::rethrow_exception(task.error);
}

}  // namespace

std::shared_ptr<MTL::Buffer> wrap_pages(std::span<std::byte> pages) {
  const auto pool = open_pool();
  MTL::Buffer* const buffer =
      Gpu::instance().device()->newBuffer(pages.data(), pages.size(), MTL::ResourceStorageModeShared, nullptr);
  if (buffer == nullptr) return nullptr;
  return {buffer, [](MTL::Buffer* owned) { owned->release(); }};
}

struct Queue::State {
  const ProducerQueue* producer = nullptr;
  NS::SharedPtr<MTL::CommandQueue> queue;
  NS::SharedPtr<MTL::CommandBuffer> open;
  NS::SharedPtr<MTL::ComputeCommandEncoder> encoder;         ///< It belongs to `open`.
  std::vector<NS::SharedPtr<MTL::CommandBuffer>> committed;  ///< These are not yet known to have succeeded.
  Buffers buffers, forgotten;                                ///< The open commands may still use the second.
};

Queue::Queue(const ProducerQueue* producer) : state_(std::make_unique<State>()) {
  const auto pool = open_pool();
  state_->producer = producer;
  state_->queue = NS::RetainPtr(Gpu::instance().queue());
}

Queue::Queue(MTL::CommandQueue* queue) : state_(std::make_unique<State>()) {
  const auto pool = open_pool();
  MTL::Device* const device = Gpu::instance().device();
  state_->queue = queue != nullptr ? NS::RetainPtr(queue)
                                   : NS::TransferPtr(required(device->newCommandQueue(), "making a command queue"));
}

Queue::~Queue() {
  if (state_->encoder) state_->encoder->endEncoding();  // Metal aborts if an encoder is released before it has ended.
}

std::byte* Queue::use(MTL::Buffer* buffer) {
  if (buffer == nullptr) throw std::invalid_argument("buffer is null");
  state_->buffers.emplace(buffer, NS::RetainPtr(buffer));
  return std::bit_cast<std::byte*>(buffer->gpuAddress());
}

std::span<std::byte> Queue::bytes_of(void* buffer) {
  auto* const object = static_cast<MTL::Buffer*>(buffer);
  return {use(object), object->length()};
}

void Queue::forget(MTL::Buffer* buffer) {
  auto entry = state_->buffers.extract(buffer);
  if (state_->open) state_->forgotten.insert(std::move(entry));
}

SharedMemory Queue::allocate(size_t bytes) {
  const auto buffer = NS::TransferPtr(
      required(Gpu::instance().device()->newBuffer(bytes, MTL::ResourceStorageModeShared), "allocating a buffer"));
  return {static_cast<std::byte*>(buffer->contents()), use(buffer.get()), buffer.get()};
}

void Queue::dispatch(const Dispatch& dispatch) {
  if (dispatch.blocks == 0) return;
  const auto pool = open_pool();
  MTL::ComputePipelineState* const pipeline = Gpu::instance().pipeline(dispatch.kernel);
  if (pipeline->threadExecutionWidth() != 32 ||
      std::cmp_less(pipeline->maxTotalThreadsPerThreadgroup(), dispatch.threads)) {
    fail("fitting " + std::to_string(dispatch.threads) + " threads of " + dispatch.kernel + " into simdgroups of 32");
  }
  if (const ProducerQueue* const producer = state_->producer) {
    // The producer's buffers track hazards, which orders this encoder among its own.
    return run_on(producer->dispatch_queue(), [&] {
      producer->commit();  // This ends the encoder that the producer keeps open between its kernels.
      auto* const commands = required(static_cast<MTL::CommandBuffer*>(producer->command_buffer()), "joining a queue");
      keep_until_completed(commands, state_->buffers);
      MTL::ComputeCommandEncoder* const encoder = required(commands->computeCommandEncoder(), "making an encoder");
      encode(encoder, pipeline, dispatch, state_->buffers);
      encoder->endEncoding();
    });
  }
  // One serial encoder orders the dispatches even if their buffers track no hazards, as those of MLX do not.
  if (!state_->open) {
    MTL::CommandBuffer* const commands = required(state_->queue->commandBuffer(), "making a command buffer");
    state_->encoder = NS::RetainPtr(required(commands->computeCommandEncoder(), "making an encoder"));
    state_->open = NS::RetainPtr(commands);
  }
  encode(state_->encoder.get(), pipeline, dispatch, state_->buffers);
}

void Queue::commit() {
  if (!state_->open) return;
  const auto pool = open_pool();
  state_->encoder->endEncoding();
  state_->encoder.reset();
  Buffers used = std::exchange(state_->forgotten, {});
  used.insert(state_->buffers.begin(), state_->buffers.end());
  keep_until_completed(state_->open.get(), used);
  std::erase_if(state_->committed,
                [](const auto& commands) { return commands->status() == MTL::CommandBufferStatusCompleted; });
  state_->committed.push_back(state_->open);
  state_->open->commit();
  state_->open.reset();
}

void Queue::wait() {
  const auto pool = open_pool();
  if (state_->producer != nullptr) return state_->producer->synchronize();
  commit();
  const auto committed = std::exchange(state_->committed, {});
  for (const auto& commands : committed) commands->waitUntilCompleted();
  for (const auto& commands : committed) {
    if (commands->status() == MTL::CommandBufferStatusError) fail("running a kernel", commands->error());
  }
}

}  // namespace metal

MetalStream::MetalStream(MTL::CommandQueue* queue) : queue_(std::make_unique<metal::Queue>(queue)) {}
MetalStream::~MetalStream() { commit(); }
std::byte* MetalStream::use(MTL::Buffer* buffer) { return queue_->use(buffer); }
void MetalStream::forget(MTL::Buffer* buffer) { queue_->forget(buffer); }
void MetalStream::commit() { queue_->commit(); }

}  // namespace tilewright
