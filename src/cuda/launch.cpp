#include "cuda/launch.hpp"

#include <array>
#include <mutex>
#include <set>
#include <stdexcept>
#include <string>
#include <utility>

namespace tilewright::cuda {
namespace {

void raise_shared_limit(const void* kernel, const DeviceFacts& device) {
  static std::mutex mutex;
  static std::set<std::pair<const void*, int>> raised;
  const std::scoped_lock lock(mutex);
  if (raised.contains({kernel, device.index})) return;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
        "raising a kernel's shared-memory limit");
  raised.emplace(kernel, device.index);
}

cudaLaunchAttribute clusters_of(int size) {
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  return attribute;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that the next call does not report it again
  throw std::runtime_error(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status));
}

int resident_clusters(const void* kernel, int threads, int size) {
  cudaLaunchAttribute attribute = clusters_of(size);
  const cudaLaunchConfig_t config{.gridDim = dim3(size), .blockDim = dim3(threads), .attrs = &attribute, .numAttrs = 1};
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, kernel, &config) == cudaSuccess) return clusters;
  cudaGetLastError();  // a partition of a device may have no room for this size
  return 0;
}

void launch(const void* kernel, const LaunchShape& shape, const void* argument, const LaunchContext& context) {
  // The default limit counts static shared memory too, whose size is not known here.
  if (shape.shared_bytes > 0) raise_shared_limit(kernel, context.device);
  std::array<cudaLaunchAttribute, 2> attributes{};
  cudaLaunchConfig_t config{.gridDim = shape.grid,
                            .blockDim = shape.block,
                            .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                            .stream = static_cast<cudaStream_t>(context.stream),
                            .attrs = attributes.data(),
                            .numAttrs = 0};
  if (shape.cluster > 1) attributes[config.numAttrs++] = clusters_of(shape.cluster);
  if (shape.use_pdl && context.device.architecture >= 90) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  void* arguments = const_cast<void*>(argument);
  check(cudaLaunchKernelExC(&config, kernel, &arguments), "launching a kernel");
}

}  // namespace tilewright::cuda
