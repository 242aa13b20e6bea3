#include "cuda/launch.hpp"

#include <array>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "core/backend.hpp"
#include "cuda/context.hpp"
#include "cuda/routes.hpp"

namespace tilewright::cuda {
namespace {

/// The first time that a context meets a kernel, this raises its limit of shared memory.
const cudaFuncAttributes& prepare(const void* kernel, const DeviceFacts& device) {
  static std::mutex mutex;
  static std::map<std::pair<const void*, uint64_t>, cudaFuncAttributes> prepared;
  const std::pair key(kernel, current_context_id());
  const std::scoped_lock lock(mutex);
  if (const auto found = prepared.find(key); found != prepared.end()) return found->second;
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             device.shared_bytes - static_cast<int>(attributes.sharedSizeBytes)),
        "raising a kernel's shared-memory limit");
  return prepared[key] = attributes;
}

cudaLaunchAttribute clusters_of(int size) {
  cudaLaunchAttribute attribute{.id = cudaLaunchAttributeClusterDimension};
  attribute.val.clusterDim = {static_cast<unsigned>(size), 1, 1};
  return attribute;
}

/// A block that takes all of a multiprocessor's shared memory has it to itself.
int resident_clusters(const DeviceFacts& device, int size) {
  prepare(empty_kernel(), device);
  cudaLaunchAttribute attribute = clusters_of(size);
  const cudaLaunchConfig_t config{.gridDim = dim3(size),
                                  .blockDim = dim3(1),
                                  .dynamicSmemBytes = static_cast<size_t>(device.shared_bytes),
                                  .attrs = &attribute,
                                  .numAttrs = 1};
  int clusters = 0;
  if (cudaOccupancyMaxActiveClusters(&clusters, empty_kernel(), &config) == cudaSuccess) return clusters;
  cudaGetLastError();  // A partition of a device may have no room for this size.
  return 0;
}

cudaError_t enqueue(const void* kernel, const LaunchShape& shape, bool cooperative, const void* argument,
                    const LaunchContext& context) {
  // In code that was built for an older card ptx::pdl_wait() is empty, whichever card runs it.
  const bool waits_for_predecessor = prepare(kernel, context.device).ptxVersion >= 90;
  std::array<cudaLaunchAttribute, 3> attributes{};
  cudaLaunchConfig_t config{.gridDim = shape.grid,
                            .blockDim = shape.block,
                            .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                            .stream = static_cast<cudaStream_t>(context.stream),
                            .attrs = attributes.data(),
                            .numAttrs = 0};
  if (shape.cluster > 1) attributes[config.numAttrs++] = clusters_of(shape.cluster);
  if (shape.use_pdl && waits_for_predecessor) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
  }
  if (cooperative) {
    cudaLaunchAttribute& attribute = attributes[config.numAttrs++];
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
  void* arguments = const_cast<void*>(argument);
  return cudaLaunchKernelExC(&config, kernel, &arguments);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // Otherwise the next call would report the error again.
  throw std::runtime_error(std::string("CUDA failed while ") + action + ": " + cudaGetErrorString(status));
}

const DeviceFacts& with_cluster_counts(const DeviceFacts& device) {
  struct Entry {
    std::once_flag asked;
    DeviceFacts facts;
  };
  static std::vector<Entry> entries(backend().devices().size());
  Entry& entry = entries[device.index];
  std::call_once(entry.asked, [&] {
    entry.facts = device;
    if (device.architecture < 90) return;
    entry.facts.clusters[1] = device.processors;
    on_device(backend(), device.index, [&] {
      for (int size = 2; size <= kMaxClusterSize; ++size)
        entry.facts.clusters.at(size) = resident_clusters(device, size);
    });
  });
  return entry.facts;
}

int threads_beyond_half_of_registers(const void* kernel, const DeviceFacts& device) {
  // Each of a multiprocessor's four schedulers has 512 registers for each lane, and deals them out in eights.
  const cudaFuncAttributes& attributes = prepare(kernel, device);
  const int warps_of_scheduler = (256 / round_up(attributes.numRegs, 8)) + 1;
  return lesser(4 * 32 * warps_of_scheduler, attributes.maxThreadsPerBlock);
}

void launch(const void* kernel, const LaunchShape& shape, const void* argument, const LaunchContext& context) {
  check(enqueue(kernel, shape, /*cooperative=*/false, argument, context), "launching a kernel");
}

bool launch_cooperatively(const void* kernel, const LaunchShape& shape, const void* argument,
                          const LaunchContext& context) {
  const cudaError_t status = enqueue(kernel, shape, /*cooperative=*/true, argument, context);
  if (status != cudaErrorCooperativeLaunchTooLarge) check(status, "launching a kernel");
  if (status != cudaSuccess) cudaGetLastError();
  return status == cudaSuccess;
}

}  // namespace tilewright::cuda
