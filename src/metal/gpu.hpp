// The process's Metal device, with what lasts from call to call: a command queue and the compiled pipelines.
#pragma once

#include <Metal/Metal.hpp>
#include <map>
#include <mutex>
#include <vector>

#include "metal/runtime.hpp"

namespace tilewright::metal {

/// Frees Metal's autoreleased objects when it goes out of scope.
NS::SharedPtr<NS::AutoreleasePool> open_pool();

[[noreturn]] void fail(const std::string& action, const NS::Error* error = nullptr);

template <class Object>
Object* required(Object* object, const char* action) {
  if (object == nullptr) fail(action);
  return object;
}

class Gpu {
 public:
  /// It is never destroyed, because other threads may still use it at exit.
  static Gpu& instance();

  [[nodiscard]] std::span<const DeviceFacts> facts() const { return facts_; }

  /// These throw std::runtime_error if there is no Apple GPU.
  [[nodiscard]] MTL::Device* device() const;
  MTL::CommandQueue* queue();

  /// Compiles the kernel if this process has not yet.
  MTL::ComputePipelineState* pipeline(const std::string& kernel);

 private:
  Gpu();

  [[nodiscard]] NS::SharedPtr<MTL::ComputePipelineState> compile(const std::string& kernel) const;

  NS::SharedPtr<MTL::Device> device_;
  std::vector<DeviceFacts> facts_;
  std::mutex mutex_;
  NS::SharedPtr<MTL::CommandQueue> queue_;
  std::map<std::string, NS::SharedPtr<MTL::ComputePipelineState>> pipelines_;
};

}  // namespace tilewright::metal
