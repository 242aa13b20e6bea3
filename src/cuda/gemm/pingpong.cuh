// What the `pingpong` body asks of an NVIDIA GPU. Addresses count bytes from the start of dynamic shared memory.
#pragma once

#include "cuda/gpu.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "kernels/gemm/pingpong/host/catalogue.hpp"

namespace tilewright::cuda {

struct PingpongGpu : gpu::nvidia::Traits {
  static constexpr int kThreads = pingpong::kWaves * kLanes;

  /// Tells the compiler that the whole wave has this value.
  static TW_DEVICE int uniform(int value) { return __shfl_sync(~0U, value, 0); }

  static TW_DEVICE void copy(int address, const void* source, int bytes) {
    ptx::cp_async_16(window(address), source, bytes);
  }
  static TW_DEVICE void close_half() { ptx::cp_async_commit_group(); }

  /// Leaves in flight the thread's latest `Halves`, which are `Copies` instructions.
  template <int Halves, int Copies>
  static TW_DEVICE void wait_for_copies() {
    ptx::cp_async_wait_group<Halves>();
  }

  static TW_DEVICE void write(int address, Chunk chunk) {
    *reinterpret_cast<uint4*>(pipeline() + address) = bit_cast<uint4>(chunk);
  }
  static TW_DEVICE void read_fragment(Chunk& fragment, int address) { ptx::ldmatrix_x4(fragment, window(address)); }

  /// A barrier orders these accesses by itself.
  static TW_DEVICE void wait_for_shared_memory() {}

  static TW_DEVICE void meet() { __syncthreads(); }

  /// Each group waits for its turn at a barrier of its own.
  static TW_DEVICE void await_turn(int group, bool joins) {
    if (joins) ptx::bar_sync_1_or_2<kThreads>(group != 0);
  }
  static TW_DEVICE void pass_turn(int group, bool joins) {
    if (joins) ptx::bar_arrive_1_or_2<kThreads>(group == 0);
  }

  template <int Priority>
  static TW_DEVICE void set_priority() {}

 private:
  static TW_DEVICE uint8_t* pipeline() {
    extern __shared__ __align__(128) uint8_t pingpong_ring[];
    return pingpong_ring;
  }

  static TW_DEVICE uint32_t window(int address) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pipeline())) + address;
  }
};

template <int Instance>
__global__ __launch_bounds__(PingpongGpu::kThreads, 1) void pingpong_kernel(const __grid_constant__ GemmParams params) {
  Gpu::pdl_wait();
  pingpong::body<gpu::nvidia::Parts<PingpongGpu, ptx::MmaSync, gpu::nvidia::kKinds[Instance]>>(params,
                                                                                               Gpu::thread_id());
}

using PingpongKernel = void (*)(GemmParams);

/// Those of one translation unit: with the FP8 instruction, or without. The others are null.
template <bool Fp8, int Instance = 0>
PingpongKernel find_pingpong_kernel(int instance) {
  if constexpr (Instance == gpu::nvidia::kKinds.size()) {
    return nullptr;
  } else {
    if constexpr ((gpu::nvidia::kKinds[Instance].operand() == DType::e4m3) == Fp8) {
      if (instance == Instance) return pingpong_kernel<Instance>;
    }
    return find_pingpong_kernel<Fp8, Instance + 1>(instance);
  }
}

PingpongKernel find_fp8_pingpong_kernel(int instance);

}  // namespace tilewright::cuda
