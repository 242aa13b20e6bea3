// Named barriers; and, from sm_90, barriers in shared memory and across a cluster.
#pragma once

#include <stdint.h>

namespace tilewright::ptx {

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ __forceinline__ void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

__device__ __forceinline__ void mbarrier_wait_parity(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

/// `barrier` may lie in any block of the cluster.
__device__ __forceinline__ void mbarrier_arrive_cluster_if(bool condition, uint32_t barrier) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %1, 0;\n@p mbarrier.arrive.shared::cluster.b64 _, [%0];\n}" ::"r"(barrier),
      "r"(static_cast<uint32_t>(condition))
      : "memory");
}

__device__ __forceinline__ void bar_sync(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

__device__ __forceinline__ void bar_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

template <int Threads>
__device__ __forceinline__ void bar_sync_if(bool condition, int name) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p bar.sync %1, %2;\n}" ::"r"(static_cast<uint32_t>(condition)),
      "r"(name), "n"(Threads)
      : "memory");
}

template <int Threads>
__device__ __forceinline__ void bar_arrive_if(bool condition, int name) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p bar.arrive %1, %2;\n}" ::"r"(static_cast<uint32_t>(condition)),
      "r"(name), "n"(Threads)
      : "memory");
}

/// Barrier 1, or else 2. A name in a register would wait until earlier loads had let go of that register.
template <int Threads>
__device__ __forceinline__ void bar_sync_1_or_2(bool second) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p bar.sync 2, %1;\n@!p bar.sync 1, %1;\n}" ::"r"(
                   static_cast<uint32_t>(second)),
               "n"(Threads)
               : "memory");
}

template <int Threads>
__device__ __forceinline__ void bar_arrive_1_or_2(bool second) {
  asm volatile("{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p bar.arrive 2, %1;\n@!p bar.arrive 1, %1;\n}" ::"r"(
                   static_cast<uint32_t>(second)),
               "n"(Threads)
               : "memory");
}

/// Waits for the threads that have not exited, but not for their earlier stores.
__device__ __forceinline__ void barrier_cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

/// True in one lane of a converged warp. The compiler then keeps that lane's addresses in uniform registers.
__device__ __forceinline__ bool elect_sync() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected != 0;
}

}  // namespace tilewright::ptx
