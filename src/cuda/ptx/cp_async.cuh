// cp.async, ldmatrix and loads with cache hints (sm_80 and later). Addresses are 32-bit ones in shared memory.
#pragma once

#include "kernels/common/registers.hpp"

namespace tilewright::ptx {

inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

/// Copies the first `bytes` of a chunk and writes zeros for the rest. compute-sanitizer checks all 16 unless `bytes` is
/// 0.
TW_DEVICE void cp_async_16(uint32_t target, const void* source, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(bytes)
               : "memory");
}

/// The same for a whole chunk that no one will read again, so that it is the first to leave L2.
TW_DEVICE void cp_async_once(uint32_t target, const void* source) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "l"(kEvictFirst)
               : "memory");
}

/// Copies 4 or 8 bytes if they are `wanted`, and otherwise writes zeros.
template <int Bytes>
TW_DEVICE void cp_async(uint32_t target, const void* source, bool wanted) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(target), "l"(source), "n"(Bytes),
               "r"(wanted ? Bytes : 0)
               : "memory");
}

/// Makes one of the barrier's counted arrivals once this thread's earlier copies have landed.
TW_DEVICE void cp_async_mbarrier_arrive_noinc(uint32_t barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

TW_DEVICE void prefetch_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

/// Loads what no one will read again, so that it pushes nothing else out of L1 or L2.
TW_DEVICE Chunk ld_global_once(const void* address) {
  Chunk chunk;
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::128B.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(chunk.word[0]), "=r"(chunk.word[1]), "=r"(chunk.word[2]), "=r"(chunk.word[3])
               : "l"(address), "l"(kEvictFirst));
  return chunk;
}

TW_DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int Groups>
TW_DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Groups) : "memory");
}

/// Loads four 8x8 matrices of 16-bit values. Lane l gives the address of row l % 8 of matrix l / 8.
TW_DEVICE void ldmatrix_x4(Chunk& matrices, uint32_t address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices.word[0]), "=r"(matrices.word[1]), "=r"(matrices.word[2]), "=r"(matrices.word[3])
               : "r"(address)
               : "memory");
}

/// The same, or with each matrix transposed if the whole warp says so. Each way has an address of its own.
TW_DEVICE void ldmatrix_x4_either(Chunk& matrices, bool transposes, uint32_t transposed, uint32_t plain) {
  matrices = {};  // ptxas would otherwise keep the registers for ever, since it sees no write that is certain.
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %4, 0;\n"
      "@p ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%5];\n"
      "@!p ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%6];\n}"
      : "+r"(matrices.word[0]), "+r"(matrices.word[1]), "+r"(matrices.word[2]), "+r"(matrices.word[3])
      : "r"(static_cast<uint32_t>(transposes)), "r"(transposed), "r"(plain)
      : "memory");
}

}  // namespace tilewright::ptx
