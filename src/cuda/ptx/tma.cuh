// The tensor memory accelerator (sm_90). Every map has four dimensions, but for that of a 3-D convolution.
#pragma once

#include <stdint.h>

namespace tilewright::ptx {

__device__ __forceinline__ void prefetch_tensormap(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

/// Where a box lands. With `peers` set it lands at the same address in each block of that mask.
struct TmaDst {
  uint32_t address;
  uint32_t barrier;
  uint16_t peers;
};

__device__ __forceinline__ void tma_load(const void* map, int4 at, TmaDst to, uint64_t policy) {
  if (to.peers == 0) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to.address),
        "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(to.barrier), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to.address),
        "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(to.barrier), "h"(to.peers), "l"(policy)
        : "memory");
  }
}

/// Loads a run of pixels that starts at (channel, x, y, image), each moved by one filter tap's offset.
__device__ __forceinline__ void tma_load_im2col(const void* map, int4 at, uint16_t right, uint16_t down, TmaDst to) {
  if (to.peers == 0) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(to.address),
        "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(to.barrier), "h"(right), "h"(down)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8}, %9;" ::"r"(to.address),
        "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(to.barrier), "h"(right), "h"(down), "h"(to.peers)
        : "memory");
  }
}

/// The same from (channel, x, y, z) of one image.
__device__ __forceinline__ void tma_load_im2col(const void* map, int4 at, int image, uint16_t right, uint16_t down,
                                                uint16_t back, TmaDst to) {
  if (to.peers == 0) {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10};" ::"r"(to.address),
        "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(image), "r"(to.barrier), "h"(right), "h"(down),
        "h"(back)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], {%8, %9, %10}, %11;" ::"r"(to.address),
        "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(image), "r"(to.barrier), "h"(right), "h"(down),
        "h"(back), "h"(to.peers)
        : "memory");
  }
}

__device__ __forceinline__ void tma_prefetch(const void* map, int4 at, uint64_t policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global.L2::cache_hint [%0, {%1, %2, %3, %4}], %5;" ::"l"(map),
               "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "l"(policy)
               : "memory");
}

/// Makes this thread's shared-memory writes visible to TMA and wgmma.
__device__ __forceinline__ void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// Each store is a group of its own.
__device__ __forceinline__ void tma_store(const void* map, int4 at, uint32_t address) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];\n"
      "cp.async.bulk.commit_group;" ::"l"(map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(address)
      : "memory");
}

/// Waits until at most `Pending` of this thread's stores still read shared memory.
template <int Pending>
__device__ __forceinline__ void tma_store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

}  // namespace tilewright::ptx
