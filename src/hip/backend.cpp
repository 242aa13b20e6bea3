#include "core/backend.hpp"

#include <charconv>
#include <limits>
#include <stdexcept>

#include "hip/launch.hpp"
#include "kernels/gemm/direct/host/routes.hpp"
#include "kernels/gemm/pingpong/host/route.hpp"

namespace tilewright::hip {
namespace {

RouteTable list_routes() {
  static const gpu::PingpongRoute pingpong({launch_pingpong, launch_reduce});
  static const gpu::DirectRoutes direct({launch_direct, launch_reduce});
  RouteTable table;
  table.add(pingpong);
  direct.add_to(table);
  return table;
}

/// "gfx942:sramecc+:xnack-" gives 942.
int architecture_of(std::string_view target) {
  int architecture = 0;
  if (target.starts_with("gfx")) std::from_chars(target.data() + 3, target.data() + target.size(), architecture);
  return architecture;
}

std::vector<DeviceFacts> list_devices() {
  int count = 0;
  if (hipGetDeviceCount(&count) != hipSuccess) {
    std::ignore = hipGetLastError();
    return {};
  }
  std::vector<DeviceFacts> devices;
  for (int index = 0; index < count; ++index) {
    hipDeviceProp_t properties{};
    check(hipGetDeviceProperties(&properties, index), "reading a device's properties");
    devices.push_back({.kind = DeviceKind::hip,
                       .index = index,
                       .architecture = architecture_of(properties.gcnArchName),
                       .processors = properties.multiProcessorCount,
                       .shared_bytes = static_cast<int>(properties.sharedMemPerBlock),
                       .name = std::string(properties.name) + " (" + properties.gcnArchName + ")"});
  }
  return devices;
}

class HipBackend final : public Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::hip; }

  [[nodiscard]] std::span<const DeviceFacts> devices() const override {
    static const std::vector<DeviceFacts> found = list_devices();
    return found;
  }

  [[nodiscard]] std::optional<intptr_t> select_device(int index) const override {
    int previous = 0;
    check(hipGetDevice(&previous), "reading the current device");
    if (previous == index) return std::nullopt;
    check(hipSetDevice(index), "selecting a device");
    return previous;
  }

  void restore_device(intptr_t previous) const override {
    check(hipSetDevice(static_cast<int>(previous)), "restoring the current device");
  }

  [[nodiscard]] const RouteTable& routes() const override { return routes_; }
  void copy(const CopyProblem& problem, const LaunchContext& context) const override { launch_copy(problem, context); }
  void for_each(const Job& job, const LaunchContext& context) const override { launch_job(job, context); }

  void read_back(void* host, const void* device, size_t bytes, const LaunchContext& context) const override {
    auto* const stream = static_cast<hipStream_t>(context.stream);
    if (bytes > 0) check(hipMemcpyAsync(host, device, bytes, hipMemcpyDeviceToHost, stream), "copying to the host");
    check(hipStreamSynchronize(stream), "waiting for the stream");
  }

 private:
  RouteTable routes_ = list_routes();
};

}  // namespace

void check(hipError_t status, const char* action) {
  if (status == hipSuccess) return;
  std::ignore = hipGetLastError();  // Otherwise the next call would report the error again.
  throw std::runtime_error(std::string("HIP failed while ") + action + ": " + hipGetErrorString(status));
}

void launch(const void* kernel, const LaunchShape& shape, const void* argument, const LaunchContext& context) {
  if (shape.blocks == 0) return;
  // Some runtimes abort when a kernel has no code for the device.
  if (gpu::pingpong_kinds(context.device).empty()) {
    throw std::runtime_error("the HIP back end has kernels for gfx942 and gfx950, not for " + context.device.name);
  }
  if (shape.blocks * shape.threads > std::numeric_limits<uint32_t>::max()) {
    throw std::runtime_error("the call needs more than the 2^32 threads that one HIP launch may have");
  }
  void* arguments = const_cast<void*>(argument);
  check(hipLaunchKernel(kernel, dim3(static_cast<uint32_t>(shape.blocks)), dim3(shape.threads), &arguments,
                        shape.shared_bytes, static_cast<hipStream_t>(context.stream)),
        "launching a kernel");
}

const Backend& backend() {
  static const HipBackend instance;
  return instance;
}

}  // namespace tilewright::hip
