#include "hip/launch.hpp"

#include <limits>
#include <map>
#include <mutex>
#include <tuple>

#include "core/errors.hpp"
#include "hip/api.hpp"

namespace tilewright::hip {
namespace {

const void* image_of(std::string_view source, const DeviceFacts& device) {
  std::string targets;
  for (const CodeObject& object : code_objects()) {
    if (object.source != source) continue;
    if (object.architecture == device.architecture) return object.image;
    targets += (targets.empty() ? "gfx" : " and gfx") + text(object.architecture);
  }
  refuse<std::runtime_error>("this build has HIP kernels for ", targets, ", not for ", device.name);
}

/// Loading allocates, which a graph capture forbids unless the thread's mode is relaxed.
template <class Load>
void* load_despite_capture(const char* action, const Load& load) {
  int mode = kRelaxedCapture;
  check(api().hipThreadExchangeStreamCaptureMode(&mode), "relaxing graph capture");
  void* loaded = nullptr;
  const Status status = load(&loaded);
  check(api().hipThreadExchangeStreamCaptureMode(&mode), "restoring graph capture");
  check(status, action);
  return loaded;
}

/// Its name under the Itanium C++ ABI.
std::string symbol_of(const Kernel& kernel) {
  return "_ZN10tilewright3hip" + text(std::ssize(kernel.name)) + text(kernel.name) + "ILi" + text(kernel.instance) +
         "EEEvNS0_8ArgumentE";
}

/// A module belongs to the device that was current when it was loaded.
class Functions {
 public:
  void* find(const Kernel& kernel, const DeviceFacts& device) {
    const std::scoped_lock lock(mutex_);
    void*& function = functions_[{device.index, kernel.name, kernel.instance}];
    if (function != nullptr) return function;
    void*& module = modules_[{device.index, kernel.source}];
    if (module == nullptr) {
      const void* const image = image_of(kernel.source, device);
      module = load_despite_capture("loading its kernels",
                                    [&](void** loaded) { return api().hipModuleLoadData(loaded, image); });
    }
    function = load_despite_capture("finding a kernel", [&](void** loaded) {
      return api().hipModuleGetFunction(loaded, module, symbol_of(kernel).c_str());
    });
    return function;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<int, std::string_view>, void*> modules_;
  std::map<std::tuple<int, std::string_view, int>, void*> functions_;
};

}  // namespace

void launch_kernel(const Kernel& kernel, const LaunchShape& shape, Argument& argument, const LaunchContext& context) {
  static auto* const functions = new Functions;  // It is never destroyed, as other threads may still use it at exit.
  if (shape.blocks == 0) return;
  require<std::runtime_error>(shape.blocks * shape.threads <= std::numeric_limits<uint32_t>::max(),
                              "the call needs more than the 2^32 threads that one HIP launch may have");
  void* arguments = &argument;
  check(api().hipModuleLaunchKernel(functions->find(kernel, context.device), static_cast<unsigned>(shape.blocks), 1, 1,
                                    shape.threads, 1, 1, shape.shared_bytes, context.stream, &arguments, nullptr),
        "launching a kernel");
}

}  // namespace tilewright::hip
