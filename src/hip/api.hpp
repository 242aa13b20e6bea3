// The parts of the HIP runtime's binary interface that the back end uses, as they have been since ROCm 6.0.
// tests/python/test_hip_api.py compares them with AMD's own header.
#pragma once

#include <array>
#include <cstddef>

namespace tilewright::hip {

using Status = int;
inline constexpr Status kSuccess = 0;
inline constexpr int kDeviceToHost = 2;
inline constexpr int kRelaxedCapture = 2;

struct DeviceProperties {
  std::array<char, 256> name;
  std::array<std::byte, 40> unused_after_name;
  size_t shared_bytes;
  std::array<std::byte, 84> unused_after_shared_bytes;
  int compute_units;
  std::array<std::byte, 768> unused_after_compute_units;
  std::array<char, 256> target;  ///< An example is "gfx942:sramecc+:xnack-".
  std::array<std::byte, 56> unused_after_target;
};

/// Each entry has a function's name, its result and its parameters. Streams, modules and kernels are opaque pointers.
#define TW_FOR_EACH_HIP_FUNCTION(X)                                                                                    \
  X(hipGetDevicePropertiesR0600, Status, DeviceProperties*, int)                                                       \
  X(hipGetDeviceCount, Status, int*)                                                                                   \
  X(hipGetDevice, Status, int*)                                                                                        \
  X(hipSetDevice, Status, int)                                                                                         \
  X(hipGetLastError, Status, void)                                                                                     \
  X(hipGetErrorString, const char*, Status)                                                                            \
  X(hipThreadExchangeStreamCaptureMode, Status, int*)                                                                  \
  X(hipModuleLoadData, Status, void**, const void*)                                                                    \
  X(hipModuleGetFunction, Status, void**, void*, const char*)                                                          \
  X(hipModuleLaunchKernel, Status, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, \
    void**, void**)                                                                                                    \
  X(hipMemcpyAsync, Status, void*, const void*, size_t, int, void*)                                                    \
  X(hipStreamSynchronize, Status, void*)

struct Api {
#define TW_MEMBER(name, Result, ...) Result (*name)(__VA_ARGS__);  // NOLINT(bugprone-macro-parentheses)
  TW_FOR_EACH_HIP_FUNCTION(TW_MEMBER)
#undef TW_MEMBER
};

/// The runtime that the process has already loaded, or else the system's. Throws std::runtime_error if there is none
/// or it is too old, and then tries again on the next call.
const Api& api();

/// Throws std::runtime_error, naming `action`, unless `status` is success.
void check(Status status, const char* action);

}  // namespace tilewright::hip
