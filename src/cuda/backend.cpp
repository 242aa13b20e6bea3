#include "core/backend.hpp"

#include "cuda/launch.hpp"
#include "cuda/routes.hpp"

namespace tilewright::cuda {
namespace {

RouteTable list_routes() {
  RouteTable table;
  table.add(depthwise_route(), few_filters_route(), few_channels_route());
#ifdef TILEWRIGHT_WITH_HOPPER
  table.add(hopper_route());
#endif
  table.add(pingpong_route());
  add_direct_routes(table);
  table.add(quantize_rows_route());
  table.add(step_conv1d_route(), short_conv1d_route(), vectors_conv1d_route(), rows_conv1d_route(),
            tiled_conv1d_route());
  return table;
}

std::vector<DeviceFacts> list_devices() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  std::vector<DeviceFacts> devices;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index), "reading a device's properties");
    int memory_kilohertz = 0;
    check(cudaDeviceGetAttribute(&memory_kilohertz, cudaDevAttrMemoryClockRate, index),
          "reading a device's properties");
    devices.push_back({.kind = DeviceKind::cuda,
                       .index = index,
                       .architecture = (properties.major * 10) + properties.minor,
                       .processors = properties.multiProcessorCount,
                       .shared_bytes = static_cast<int>(properties.sharedMemPerBlockOptin),
                       .name = properties.name,
                       .memory_bandwidth = 2e3 * memory_kilohertz * properties.memoryBusWidth / 8});
  }
  return devices;
}

class CudaBackend final : public Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::cuda; }

  [[nodiscard]] std::span<const DeviceFacts> devices() const override {
    static const std::vector<DeviceFacts> found = list_devices();
    return found;
  }

  [[nodiscard]] int exchange_device(int index) const override {
    // A thread has no context until it first sets a device, and the driver's tensor-map encoder needs one.
    thread_local bool has_context = false;
    int previous = 0;
    check(cudaGetDevice(&previous), "reading the current device");
    if (previous != index || !has_context) check(cudaSetDevice(index), "selecting a device");
    has_context = true;
    return previous;
  }

  [[nodiscard]] const DeviceFacts& facts_for_planning(int index) const override {
    return with_cluster_counts(devices()[index]);
  }

  [[nodiscard]] const RouteTable& routes() const override { return routes_; }

  [[nodiscard]] WeightLayout weight_layout() const override { return WeightLayout::fragments; }

  void copy(const CopyProblem& problem, const LaunchContext& context) const override { cuda::copy(problem, context); }

  void for_each(const Job& job, const LaunchContext& context) const override { cuda::for_each(job, context); }

  void read_back(void* host, const void* device, size_t bytes, const LaunchContext& context) const override {
    auto* const stream = static_cast<cudaStream_t>(context.stream);
    if (bytes > 0) check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream), "copying to the host");
    check(cudaStreamSynchronize(stream), "waiting for the stream");
  }

 private:
  RouteTable routes_ = list_routes();
};

}  // namespace

const Backend& backend() {
  static const CudaBackend instance;
  return instance;
}

}  // namespace tilewright::cuda
