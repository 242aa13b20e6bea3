// Stands in for the part of metal-cpp that the runtime uses, over the host model.
//
// A buffer's GPU address is not its CPU address, and it is unmapped except during a dispatch that has declared it.
// Nothing runs until somebody waits for it. Commands keep no buffer alive. Encoders whose buffers track no hazards run
// in the wrong order.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "metal/model/simdgroup.hpp"

// NOLINTBEGIN(performance-enum-size)
namespace NS {

using Integer = std::intptr_t;
using UInteger = std::uintptr_t;
enum StringEncoding { UTF8StringEncoding };

class Object {
 public:
  static inline int live = 0;

  Object() { ++live; }
  Object(const Object&) = delete;
  Object& operator=(const Object&) = delete;
  virtual ~Object() { --live; }

  void retain() { ++owners_; }
  void release() {
    if (--owners_ == 0) delete this;
  }

 private:
  int owners_ = 1;
};

template <class T>
using SharedPtr = std::shared_ptr<T>;

template <class T>
SharedPtr<T> TransferPtr(T* object) {
  return object != nullptr ? SharedPtr<T>(object, [](T* owned) { owned->release(); }) : nullptr;
}

template <class T>
SharedPtr<T> RetainPtr(T* object) {
  object->retain();
  return TransferPtr(object);
}

template <class T>
struct Allocated : Object {
  static T* alloc() { return new T; }
  T* init() { return static_cast<T*>(this); }

 private:
  friend T;
  Allocated() = default;
};

struct AutoreleasePool : Allocated<AutoreleasePool> {
  static inline std::vector<AutoreleasePool*> stack;

  AutoreleasePool() { stack.push_back(this); }
  ~AutoreleasePool() override { stack.pop_back(); }

  /// Throws if there is no pool, where Metal would leak.
  template <class T>
  static T* add(T* object) {
    stack.at(stack.size() - 1)->objects.push_back(TransferPtr(object));
    return object;
  }

  std::vector<SharedPtr<Object>> objects;
};

struct String : Object {
  explicit String(std::string value) : text(std::move(value)) {}
  static String* string(const char* value, StringEncoding /*encoding*/) {
    return AutoreleasePool::add(new String(value));
  }
  [[nodiscard]] const char* utf8String() const { return text.c_str(); }
  std::string text;
};

struct Error : String {
  using String::String;
  [[nodiscard]] const String* localizedDescription() const { return this; }
};

struct Array : Object {
  [[nodiscard]] UInteger count() const { return objects.size(); }
  template <class T>
  [[nodiscard]] T* object(UInteger index) const {
    return static_cast<T*>(objects.at(index).get());
  }
  std::vector<SharedPtr<Object>> objects;
};

struct OperatingSystemVersion {
  Integer majorVersion, minorVersion, patchVersion;
};

struct ProcessInfo {
  static ProcessInfo* processInfo();
  [[nodiscard]] bool isOperatingSystemAtLeastVersion(OperatingSystemVersion version) const {
    return std::pair(version.majorVersion, version.minorVersion) <= std::pair<Integer, Integer>(26, 2);
  }
};

}  // namespace NS

namespace MTL {

enum GPUFamily { GPUFamilyApple7, GPUFamilyApple8, GPUFamilyApple9, GPUFamilyApple10 };
enum LanguageVersion { LanguageVersion3_1, LanguageVersion4_0 };
enum CommandBufferStatus {
  CommandBufferStatusNotEnqueued,
  CommandBufferStatusCommitted,
  CommandBufferStatusCompleted,
  CommandBufferStatusError
};
inline constexpr NS::UInteger ResourceStorageModeShared = 0, ResourceUsageRead = 1, ResourceUsageWrite = 2;

/// What a test may make go wrong, and what it may count.
struct Controls {
  bool compiler_fails = false, tensor_ops_fail = false, gpu_fails = false, refuses_host_pages = false;
  int compilations = 0, queues = 0, buffers = 0, dispatches = 0;
  size_t largest_buffer = 0;
};
inline Controls controls;

struct Size {
  Size(NS::UInteger x, NS::UInteger /*y*/, NS::UInteger /*z*/) : width(x) {}
  NS::UInteger width;
};

class Buffer : public NS::Object {
 public:
  /// With a null `host` it has memory of its own.
  Buffer(void* host, size_t length);
  ~Buffer() override;

  void* contents() { return host_; }
  [[nodiscard]] uint64_t gpuAddress() const { return reinterpret_cast<uint64_t>(gpu_); }
  [[nodiscard]] NS::UInteger length() const { return length_; }
  void map();
  void unmap();

  bool tracks_hazards = true;

 private:
  std::vector<uint8_t> own_, before_;
  uint8_t* host_;
  uint8_t* gpu_;
  size_t length_;
};

struct CompileOptions : NS::Allocated<CompileOptions> {
  void setFastMathEnabled(bool enabled) { fast_math = enabled; }
  void setLanguageVersion(LanguageVersion value) { version = value; }
  bool fast_math = true;
  LanguageVersion version{};
};

/// One class serves as the library, its function and the pipeline.
struct Library : NS::Object {
  Library* newFunction(const NS::String* name) {
    if (name->text != host_name) return nullptr;
    retain();
    return this;
  }
  [[nodiscard]] NS::UInteger threadExecutionWidth() const { return 32; }
  [[nodiscard]] NS::UInteger maxTotalThreadsPerThreadgroup() const { return 1024; }
  tilewright::model::Shader shader{};
  std::string host_name;
};
using ComputePipelineState = Library;

struct ComputeCommandEncoder : NS::Object {
  ~ComputeCommandEncoder() override;
  void setComputePipelineState(const ComputePipelineState* pipeline) { shader = pipeline->shader; }
  void useResource(Buffer* buffer, NS::UInteger usage);
  void setBytes(const void* bytes, NS::UInteger length, NS::UInteger index);
  void setThreadgroupMemoryLength(NS::UInteger length, NS::UInteger /*index*/) { shared_bytes = length; }
  void dispatchThreadgroups(Size grid, Size group);
  void endEncoding() { ended = true; }

  tilewright::model::Shader shader{};
  std::set<Buffer*> buffers;
  std::vector<uint64_t> argument;
  NS::UInteger shared_bytes = 0;
  std::vector<std::function<void()>> work;
  bool ended = false, is_tracked = false;
};

struct CommandBuffer;
using HandlerFunction = std::function<void(CommandBuffer*)>;

struct CommandBuffer : NS::Object {
  ComputeCommandEncoder* computeCommandEncoder();
  void addCompletedHandler(const HandlerFunction& handler) { handlers.push_back(handler); }
  void commit();
  void waitUntilCompleted();
  [[nodiscard]] CommandBufferStatus status() const { return state; }
  [[nodiscard]] NS::Error* error() const { return NS::AutoreleasePool::add(new NS::Error("the model's GPU fault")); }

  std::vector<NS::SharedPtr<ComputeCommandEncoder>> encoders;
  std::vector<HandlerFunction> handlers;
  CommandBufferStatus state = CommandBufferStatusNotEnqueued;
};

class CommandQueue : public NS::Object {
 public:
  CommandBuffer* commandBuffer() { return NS::AutoreleasePool::add(new CommandBuffer); }
};

/// An M5.
struct Device : NS::Object {
  bool supportsFamily(GPUFamily /*family*/) { return true; }
  [[nodiscard]] NS::UInteger maxThreadgroupMemoryLength() const { return 32768; }
  [[nodiscard]] NS::String* name() const { return NS::String::string("Model", NS::UTF8StringEncoding); }
  CommandQueue* newCommandQueue() {
    ++controls.queues;
    return new CommandQueue;
  }
  Buffer* newBuffer(NS::UInteger length, NS::UInteger /*options*/) { return new Buffer(nullptr, length); }
  Buffer* newBuffer(const void* pages, NS::UInteger length, NS::UInteger options, std::nullptr_t deallocator);
  Library* newLibrary(const NS::String* source, const CompileOptions* options, NS::Error** error);
  ComputePipelineState* newComputePipelineState(Library* function, NS::Error** /*error*/) {
    function->retain();
    return function;
  }
};

NS::Array* CopyAllDevices();

}  // namespace MTL
// NOLINTEND(performance-enum-size)
