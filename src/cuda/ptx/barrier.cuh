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

/// Barrier 0, for the whole block. Unlike with __syncthreads, its warps may come from different branches.
__device__ __forceinline__ void bar_sync_all() { asm volatile("bar.sync 0;" ::: "memory"); }

__device__ __forceinline__ void bar_arrive(int name, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(name), "r"(threads) : "memory");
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

/// This does not order the thread's earlier stores.
__device__ __forceinline__ void barrier_cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

/// Waits until every thread of the cluster has arrived or exited.
__device__ __forceinline__ void barrier_cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// True in one lane of a converged warp. The compiler then keeps that lane's addresses in uniform registers.
__device__ __forceinline__ bool elect_sync() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}" : "=r"(elected));
  return elected != 0;
}

}  // namespace tilewright::ptx
