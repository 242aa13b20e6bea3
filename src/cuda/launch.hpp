// Launching CUDA kernels, and the helper kernels that routes share.
#pragma once

#include <cuda_runtime_api.h>

#include "core/route.hpp"

namespace tilewright::cuda {

/// Throws std::runtime_error, naming `action`, unless `status` is success.
void check(cudaError_t status, const char* action);

struct LaunchShape {
  dim3 grid;
  dim3 block;
  int shared_bytes = 0;
  int cluster = 1;  ///< A cluster has this many blocks along x.
  /// With programmatic dependent launch (PDL) the kernel may start before its predecessor ends, so it must run
  /// ptx::pdl_wait() before it touches global memory. This is ignored for a kernel that was built for less than sm_90.
  bool use_pdl = false;
};

/// Launches a kernel that takes one argument, and raises its shared-memory limit on this device if it must.
void launch(const void* kernel, const LaunchShape& shape, const void* argument, const LaunchContext& context);

/// The same with all blocks resident at once, so that they can wait for each other. It launches nothing and returns
/// false if they do not fit, as in a context that has only part of the device.
bool launch_cooperatively(const void* kernel, const LaunchShape& shape, const void* argument,
                          const LaunchContext& context);

template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params, const LaunchContext& context) {
  launch(reinterpret_cast<const void*>(kernel), shape, &params, context);
}

/// The fewest threads with which two blocks cannot share a multiprocessor, or else the most that the kernel takes.
int threads_beyond_half_of_registers(const void* kernel, const DeviceFacts& device);

/// The same facts, with the cluster counts that the driver reports. Asking makes a context on that device, so it is
/// left until the device is used.
const DeviceFacts& with_cluster_counts(const DeviceFacts& device);

void copy(const CopyProblem& problem, const LaunchContext& context);

}  // namespace tilewright::cuda
