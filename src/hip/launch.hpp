// Launching a kernel of the code objects that are embedded in the library.
#pragma once

#include <cstring>
#include <span>
#include <string_view>

#include "core/route.hpp"
#include "hip/kernel.hpp"

namespace tilewright::hip {

/// One .hip file, compiled for one target.
struct CodeObject {
  std::string_view source;
  int architecture;
  const void* image;
};

/// The build generates this list.
std::span<const CodeObject> code_objects();

struct Kernel {
  std::string_view source;  ///< This is the stem of its .hip file. Both names must be literals, as they are kept.
  std::string_view name;
  int instance = 0;
};

struct LaunchShape {
  int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
};

/// Loads the kernel's code object if the device has not got it yet.
void launch_kernel(const Kernel& kernel, const LaunchShape& shape, Argument& argument, const LaunchContext& context);

template <class Params>
void launch(const Kernel& kernel, const LaunchShape& shape, const Params& params, const LaunchContext& context) {
  static_assert(sizeof(Params) <= sizeof(Argument));
  Argument argument{};
  std::memcpy(&argument, &params, sizeof(params));
  launch_kernel(kernel, shape, argument, context);
}

}  // namespace tilewright::hip
