#include "metal/runtime.hpp"

#include <Metal/Metal.hpp>
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <utility>
#include <vector>

namespace tilewright {
namespace metal {
namespace {

constexpr size_t kSharedGranule = 16;

/// Frees Metal's autoreleased objects when it goes out of scope.
NS::SharedPtr<NS::AutoreleasePool> open_pool() { return NS::TransferPtr(NS::AutoreleasePool::alloc()->init()); }

NS::String* to_ns(const std::string& text) { return NS::String::string(text.c_str(), NS::UTF8StringEncoding); }

[[noreturn]] void fail(const std::string& action, const NS::Error* error = nullptr) {
  throw std::runtime_error("Metal failed while " + action +
                           (error != nullptr ? std::string(": ") + error->localizedDescription()->utf8String() : ""));
}

template <class Object>
Object* required(Object* object, const char* action) {
  if (object == nullptr) fail(action);
  return object;
}

bool system_is_at_least(NS::Integer major, NS::Integer minor) {
  return NS::ProcessInfo::processInfo()->isOperatingSystemAtLeastVersion({major, minor, 0});
}

/// 1 for M1, 2 for M2, 3 for M3, M4 and an M5 whose tensor operations may not be used, and 0 for other makes.
int architecture_of(MTL::Device* device) {
  const char* const setting = std::getenv("TILEWRIGHT_METAL_TENSOR_OPS");  // NOLINT(concurrency-mt-unsafe): read once
  const bool allowed = setting == nullptr || std::string_view(setting) != "0";
  if (allowed && system_is_at_least(26, 2) && device->supportsFamily(MTL::GPUFamilyApple10)) return kTensorArchitecture;
  const std::array families{MTL::GPUFamilyApple7, MTL::GPUFamilyApple8, MTL::GPUFamilyApple9};
  return static_cast<int>(std::ranges::count_if(families, [&](auto family) { return device->supportsFamily(family); }));
}

class Gpu {
 public:
  /// It is never destroyed, because other threads may still use it at exit.
  static Gpu& instance() {
    static Gpu* const gpu = new Gpu;
    return *gpu;
  }

  [[nodiscard]] std::span<const DeviceFacts> facts() const { return facts_; }

  [[nodiscard]] MTL::Device* device() const {
    if (facts_.empty()) throw std::runtime_error("the Metal back end needs an Apple GPU and macOS 14 or later");
    return device_.get();
  }

  MTL::ComputePipelineState* pipeline(const std::string& kernel) {
    const std::scoped_lock lock(mutex_);
    auto found = pipelines_.find(kernel);
    if (found == pipelines_.end()) found = pipelines_.emplace(kernel, compile(kernel)).first;
    return found->second.get();
  }

 private:
  Gpu() {
    const auto pool = open_pool();
    if (!system_is_at_least(14, 0)) return;
    const auto all = NS::TransferPtr(MTL::CopyAllDevices());
    for (NS::UInteger index = 0; index < all->count() && facts_.empty(); ++index) {
      auto* const device = all->object<MTL::Device>(index);
      const int architecture = architecture_of(device);
      if (architecture == 0) continue;
      device_ = NS::RetainPtr(device);
      facts_.push_back({.kind = DeviceKind::metal,
                        .architecture = architecture,
                        .shared_bytes = static_cast<int>(device->maxThreadgroupMemoryLength()),
                        .name = device->name()->utf8String()});
    }
  }

  [[nodiscard]] NS::SharedPtr<MTL::ComputePipelineState> compile(const std::string& kernel) const {
    const std::string function = "entry<" + kernel + ">";
    const std::string source = std::string(shader_source()) +
                               "template [[host_name(\"tilewright\")]] [[kernel]] decltype(" + function + ") " +
                               function + ";\n";
    const auto options = NS::TransferPtr(MTL::CompileOptions::alloc()->init());
    options->setFastMathEnabled(false);  // The kernels keep NaN, and round by adding constants.
    const bool tensors = facts_.front().architecture == kTensorArchitecture;
    options->setLanguageVersion(tensors ? MTL::LanguageVersion4_0 : MTL::LanguageVersion3_1);
    NS::Error* error = nullptr;
    const auto library = NS::TransferPtr(device_->newLibrary(to_ns(source), options.get(), &error));
    if (!library) fail("compiling " + kernel, error);
    const auto entry = NS::TransferPtr(required(library->newFunction(to_ns("tilewright")), "finding a kernel's entry"));
    auto pipeline = NS::TransferPtr(device_->newComputePipelineState(entry.get(), &error));
    if (!pipeline) fail("building the pipeline of " + kernel, error);
    return pipeline;
  }

  NS::SharedPtr<MTL::Device> device_;
  std::vector<DeviceFacts> facts_;
  std::mutex mutex_;
  std::map<std::string, NS::SharedPtr<MTL::ComputePipelineState>> pipelines_;
};

}  // namespace

std::span<const DeviceFacts> devices() { return Gpu::instance().facts(); }

struct Queue::State {
  NS::SharedPtr<MTL::CommandQueue> queue;
  NS::SharedPtr<MTL::CommandBuffer> open;
  std::vector<NS::SharedPtr<MTL::CommandBuffer>> committed;  ///< These are not yet known to have succeeded.
  std::map<MTL::Buffer*, NS::SharedPtr<MTL::Buffer>> buffers;
};

Queue::Queue(MTL::CommandQueue* queue) : state_(std::make_unique<State>()) {
  const auto pool = open_pool();
  MTL::Device* const device = Gpu::instance().device();
  state_->queue = queue != nullptr ? NS::RetainPtr(queue)
                                   : NS::TransferPtr(required(device->newCommandQueue(), "making a command queue"));
}

Queue::~Queue() = default;

std::byte* Queue::use(MTL::Buffer* buffer) {
  if (buffer == nullptr) throw std::invalid_argument("buffer is null");
  state_->buffers.emplace(buffer, NS::RetainPtr(buffer));
  return std::bit_cast<std::byte*>(buffer->gpuAddress());
}

void Queue::forget(MTL::Buffer* buffer) { state_->buffers.erase(buffer); }

SharedMemory Queue::allocate(size_t bytes) {
  const auto buffer = NS::TransferPtr(
      required(Gpu::instance().device()->newBuffer(bytes, MTL::ResourceStorageModeShared), "allocating a buffer"));
  return {static_cast<std::byte*>(buffer->contents()), use(buffer.get()), buffer.get()};
}

std::byte* Queue::share(std::span<std::byte> pages) {
  MTL::Buffer* const buffer =
      Gpu::instance().device()->newBuffer(pages.data(), pages.size(), MTL::ResourceStorageModeShared, nullptr);
  return use(NS::TransferPtr(required(buffer, "sharing a tensor's memory with the GPU")).get());
}

/// Each dispatch has an encoder of its own, so that Metal's hazard tracking orders it after the one before.
void Queue::dispatch(const Dispatch& dispatch) {
  if (dispatch.blocks == 0) return;
  const auto pool = open_pool();
  MTL::ComputePipelineState* const pipeline = Gpu::instance().pipeline(dispatch.kernel);
  if (pipeline->threadExecutionWidth() != 32 ||
      std::cmp_less(pipeline->maxTotalThreadsPerThreadgroup(), dispatch.threads)) {
    fail("fitting " + std::to_string(dispatch.threads) + " threads of " + dispatch.kernel + " into simdgroups of 32");
  }
  if (!state_->open) state_->open = NS::RetainPtr(required(state_->queue->commandBuffer(), "making a command buffer"));
  MTL::ComputeCommandEncoder* const encoder = required(state_->open->computeCommandEncoder(), "making an encoder");
  encoder->setComputePipelineState(pipeline);
  for (const auto& entry : state_->buffers)
    encoder->useResource(entry.first, MTL::ResourceUsageRead | MTL::ResourceUsageWrite);
  encoder->setBytes(dispatch.argument.data(), dispatch.argument.size(), 0);
  encoder->setThreadgroupMemoryLength(round_up(greater<size_t>(dispatch.shared_bytes, 1), kSharedGranule), 0);
  encoder->dispatchThreadgroups(MTL::Size(dispatch.blocks, 1, 1), MTL::Size(dispatch.threads, 1, 1));
  encoder->endEncoding();
}

void Queue::commit() {
  if (!state_->open) return;
  const auto pool = open_pool();
  std::erase_if(state_->committed,
                [](const auto& commands) { return commands->status() == MTL::CommandBufferStatusCompleted; });
  state_->committed.push_back(state_->open);
  state_->open->commit();
  state_->open.reset();
}

void Queue::wait() {
  commit();
  const auto pool = open_pool();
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
