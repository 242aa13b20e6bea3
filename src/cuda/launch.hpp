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
  int cluster = 1;  ///< blocks along x
  /// The kernel may start before its predecessor ends, so it must run ptx::pdl_wait() before it touches
  /// global memory. Ignored before sm_90.
  bool use_pdl = false;
};

/// Launches a kernel that takes one argument, and raises its shared-memory limit on this device if it must.
void launch(const void* kernel, const LaunchShape& shape, const void* argument, const LaunchContext& context);

template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params, const LaunchContext& context) {
  launch(reinterpret_cast<const void*>(kernel), shape, &params, context);
}

/// How many clusters of `size` blocks can run at once on the current device.
int resident_clusters(const void* kernel, int threads, int size);

void copy(const CopyProblem& problem, const LaunchContext& context);

}  // namespace tilewright::cuda
