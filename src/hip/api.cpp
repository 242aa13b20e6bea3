#include "hip/api.hpp"

#include <dlfcn.h>
#include <link.h>

#include <cstdlib>
#include <filesystem>
#include <tuple>

#include "core/errors.hpp"

namespace tilewright::hip {
namespace {

/// The path of a HIP runtime that is in the process, or nothing. PyTorch brings its own, outside the search path.
std::string loaded_runtime() {
  std::string path;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t /*size*/, void* found) {
        if (!std::filesystem::path(object->dlpi_name).filename().string().starts_with("libamdhip64")) return 0;
        *static_cast<std::string*>(found) = object->dlpi_name;
        return 1;
      },
      &path);
  return path;
}

/// The caller's streams and memory mean nothing to a second runtime, so one that is loaded is the only candidate.
void* open_runtime() {
  if (const std::string path = loaded_runtime(); !path.empty()) return dlopen(path.c_str(), RTLD_NOW | RTLD_NOLOAD);
  const char* const root = std::getenv("ROCM_PATH");  // NOLINT(concurrency-mt-unsafe): nothing here sets it
  const std::string installed = std::string(root != nullptr ? root : "/opt/rocm") + "/lib/libamdhip64.so";
  for (const char* name : {installed.c_str(), "libamdhip64.so.7", "libamdhip64.so.6"}) {
    if (void* const library = dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
  }
  return nullptr;
}

Api load_api() {
  void* const library = open_runtime();
  require<std::runtime_error>(library != nullptr,
                              "no HIP runtime (libamdhip64) of ROCm 6.0 or later was found: import PyTorch for ROCm "
                              "first, or set ROCM_PATH");
  const auto find = [library](const char* name) {
    void* const function = dlsym(library, name);
    if (function != nullptr) return function;
    const std::string path = loaded_runtime();
    dlclose(library);
    refuse<std::runtime_error>("the HIP runtime ", path, " is older than ROCm 6.0: it has no ", name);
  };
#define TW_FIND(name, ...) reinterpret_cast<decltype(Api::name)>(find(#name)),
  return {TW_FOR_EACH_HIP_FUNCTION(TW_FIND)};
#undef TW_FIND
}

}  // namespace

const Api& api() {
  static const Api loaded = load_api();
  return loaded;
}

void check(Status status, const char* action) {
  if (status == kSuccess) return;
  std::ignore = api().hipGetLastError();  // Otherwise the caller's next call would report the error again.
  refuse<std::runtime_error>("HIP failed while ", action, ": ", api().hipGetErrorString(status));
}

}  // namespace tilewright::hip
