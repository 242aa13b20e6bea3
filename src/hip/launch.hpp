// Launching HIP kernels, and the kernels that the back end has.
#pragma once

#include <hip/hip_runtime_api.h>

#include "core/backend.hpp"
#include "kernels/gemm/host/launch.hpp"

namespace tilewright::hip {

/// Throws std::runtime_error, naming `action`, unless `status` is success.
void check(hipError_t status, const char* action);

struct LaunchShape {
  int64_t blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
};

void launch(const void* kernel, const LaunchShape& shape, const void* argument, const LaunchContext& context);

template <class Params>
void launch(void (*kernel)(Params), const LaunchShape& shape, const Params& params, const LaunchContext& context) {
  launch(reinterpret_cast<const void*>(kernel), shape, &params, context);
}

void launch_pingpong(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context);
void launch_direct(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context);
void launch_reduce(const reduce::Params& params, bool integer_acc, const LaunchContext& context);
void launch_copy(const CopyProblem& problem, const LaunchContext& context);
void launch_job(const Job& job, const LaunchContext& context);

}  // namespace tilewright::hip
