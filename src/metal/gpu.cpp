#include "metal/gpu.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace tilewright::metal {
namespace {

NS::String* to_ns(const std::string& text) { return NS::String::string(text.c_str(), NS::UTF8StringEncoding); }

std::string failure(const std::string& action, const NS::Error* error) {
  return "Metal failed while " + action +
         (error != nullptr ? std::string(": ") + error->localizedDescription()->utf8String() : "");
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

}  // namespace

NS::SharedPtr<NS::AutoreleasePool> open_pool() { return NS::TransferPtr(NS::AutoreleasePool::alloc()->init()); }

void fail(const std::string& action, const NS::Error* error) { throw std::runtime_error(failure(action, error)); }

std::span<const DeviceFacts> devices() { return Gpu::instance().facts(); }

Gpu& Gpu::instance() {
  static Gpu* const gpu = new Gpu;
  return *gpu;
}

Gpu::Gpu() {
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

MTL::Device* Gpu::device() const {
  if (facts_.empty()) throw std::runtime_error(std::string(kWhyNoDevices));
  return device_.get();
}

MTL::CommandQueue* Gpu::queue() {
  const std::scoped_lock lock(mutex_);
  if (!queue_) queue_ = NS::TransferPtr(required(device()->newCommandQueue(), "making a command queue"));
  return queue_.get();
}

MTL::ComputePipelineState* Gpu::pipeline(const std::string& kernel) {
  const std::scoped_lock lock(mutex_);
  auto found = pipelines_.find(kernel);
  if (found == pipelines_.end()) found = pipelines_.emplace(kernel, compile(kernel)).first;
  return found->second.get();
}

NS::SharedPtr<MTL::ComputePipelineState> Gpu::compile(const std::string& kernel) const {
  const std::string function = "entry<" + kernel + ">";
  const std::string source = std::string(shader_source()) +
                             "template [[host_name(\"tilewright\")]] [[kernel]] decltype(" + function + ") " +
                             function + ";\n";
  const auto options = NS::TransferPtr(MTL::CompileOptions::alloc()->init());
  options->setFastMathEnabled(false);  // The kernels keep NaN, and round by adding constants.
  // Version 3.1 hides the tensor operations, so a system that cannot compile them still compiles all the rest.
  const bool tensors = kernel.find("TensorOp") != std::string::npos;
  options->setLanguageVersion(tensors ? MTL::LanguageVersion4_0 : MTL::LanguageVersion3_1);
  NS::Error* error = nullptr;
  const auto library = NS::TransferPtr(device_->newLibrary(to_ns(source), options.get(), &error));
  if (!library) throw CompileError(failure("compiling " + kernel, error));
  const auto entry = NS::TransferPtr(required(library->newFunction(to_ns("tilewright")), "finding a kernel's entry"));
  auto pipeline = NS::TransferPtr(device_->newComputePipelineState(entry.get(), &error));
  if (!pipeline) throw CompileError(failure("building the pipeline of " + kernel, error));
  return pipeline;
}

}  // namespace tilewright::metal
