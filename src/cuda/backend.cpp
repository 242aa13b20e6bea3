#include "core/backend.hpp"

#include "cuda/context.hpp"
#include "cuda/launch.hpp"
#include "cuda/routes.hpp"
#include "kernels/conv1d/host/route.hpp"

namespace tilewright::cuda {
namespace {

RouteTable list_routes() {
  RouteTable table;
  table.add(indexed_convolution_route(), strided_convolution_route());
  table.add(depthwise_route(), few_filters_route(), few_channels_route(), indexed_route(), gemv_route());
#ifdef TILEWRIGHT_WITH_HOPPER
  table.add(hopper_route(), pointwise_convolution_route(), folded_convolution_route());
#endif
  table.add(stream_route(), pingpong_route());
  add_direct_routes(table);
  table.add(unsorted_moe_route(), histogram_sort_route());
  table.add(quantize_rows_route(), one_pass_quantize_route());
  add_row_routes(table);
  table.add(slabs_group_norm_route());
  table.add(step_conv1d_route(), short_conv1d_route(), vectors_conv1d_route(), rows_conv1d_route(),
            tiled_conv1d_route(), gpu::sliding_conv1d_route());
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

std::string version_text(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

class CudaBackend final : public Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::cuda; }

  [[nodiscard]] std::span<const DeviceFacts> devices() const override {
    static const std::vector<DeviceFacts> found = list_devices();
    return found;
  }

  [[nodiscard]] std::string why_no_devices() const override {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    cudaGetLastError();
    int driver = 0;
    cudaDriverGetVersion(&driver);  // It gives 0 if there is no driver.
    if (driver == 0) return "no CUDA driver is installed";
    if (status != cudaErrorInsufficientDriver) return std::string("CUDA reports: ") + cudaGetErrorString(status);
    return "the driver supports CUDA " + version_text(driver) + " and Tilewright was built with CUDA " +
           version_text(CUDART_VERSION) + ": update the driver, or build with an older toolkit";
  }

  /// Any context of the right device is kept, such as a green one. Otherwise the device's primary context becomes
  /// current, so the driver's own functions always find one.
  [[nodiscard]] std::optional<intptr_t> select_device(int index) const override {
    const intptr_t previous = current_context();
    if (previous != 0) {
      int device = 0;
      check(cudaGetDevice(&device), "reading the current device");
      if (device == index) return std::nullopt;
    }
    check(cudaSetDevice(index), "selecting a device");
    return previous;
  }

  /// cudaSetDevice could not restore a context of the caller's own, or the lack of one: it would create a primary one.
  void restore_device(intptr_t previous) const override { set_current_context(previous); }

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
