#include "cuda/context.hpp"

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace tilewright::cuda {
namespace {

void check_driver(CUresult status, const char* action) {
  if (status == CUDA_SUCCESS) return;
  throw std::runtime_error(std::string("CUDA failed while ") + action + ": driver error " + std::to_string(status));
}

/// The driver is not linked, so that the library loads without one.
struct Driver {
  void* library = dlopen("libcuda.so.1", RTLD_LAZY);
  decltype(&cuCtxGetCurrent) get = find<decltype(get)>("cuCtxGetCurrent");
  decltype(&cuCtxSetCurrent) set = find<decltype(set)>("cuCtxSetCurrent");
  decltype(&cuCtxGetId) get_id = find<decltype(get_id)>("cuCtxGetId");

  template <class Function>
  Function find(const char* name) const {
    void* const function = library != nullptr ? dlsym(library, name) : nullptr;
    if (function == nullptr) throw std::runtime_error(std::string(name) + " cannot be loaded from libcuda.so.1");
    return reinterpret_cast<Function>(function);
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace

intptr_t current_context() {
  CUcontext context = nullptr;
  check_driver(driver().get(&context), "reading the current context");
  return reinterpret_cast<intptr_t>(context);
}

void set_current_context(intptr_t handle) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  check_driver(driver().set(reinterpret_cast<CUcontext>(handle)), "restoring the current context");
}

uint64_t current_context_id() {
  unsigned long long id = 0;
  check_driver(driver().get_id(nullptr, &id), "identifying the current context");
  return id;
}

}  // namespace tilewright::cuda
