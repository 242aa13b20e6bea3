// The AMD instructions that the kernels use, for the architecture being compiled. No ROCm device library is needed.
#pragma once

#include <array>
#include <utility>

#include "hip/kernel.hpp"
#include "hip/mfma_shape.hpp"

#define TW_HIP_KERNEL(threads) __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void

/// Puts the instances that a std::index_sequence lists into the code object, by naming them in host code.
#define TW_HIP_INSTANCES(kernel, ...)                                                                                  \
  auto instances_of_##kernel() {                                                                                       \
    return                                                                                                             \
        []<size_t... Index>(std::index_sequence<Index...>) { return std::array{&(kernel<Index>)...}; }(__VA_ARGS__()); \
  }

namespace tilewright::hip {

#if defined(__gfx942__)
inline constexpr int kArchitecture = gpu::amd::kCdna3;
#else
inline constexpr int kArchitecture = gpu::amd::kCdna4;
#endif

template <class T, int N>
using Vector = T __attribute__((ext_vector_type(N)));

template <DType Operand>
struct Mfma : MfmaShape<kArchitecture, Operand> {
  using Acc = typename AccumulatorOf<Operand>::Type;
  using Operands = Words<MfmaShape<kArchitecture, Operand>::kWords>;

  static TW_DEVICE void run(Array<Acc, 4>& acc, [[maybe_unused]] Operands p, [[maybe_unused]] Operands q) {
    auto d = bit_cast<Vector<Acc, 4>>(acc);
#define TW_MFMA(name, ...) d = __builtin_amdgcn_mfma_##name(bit_cast<Packed>(p), bit_cast<Packed>(q), d, __VA_ARGS__)
#if defined(__gfx942__)
    using Packed = std::conditional_t<size_of(Operand) == 1, int64_t,
                                      Vector<std::conditional_t<Operand == DType::f16, _Float16, int16_t>, 4>>;
    if constexpr (Operand == DType::bf16) TW_MFMA(f32_16x16x16bf16_1k, 0, 0, 0);
    if constexpr (Operand == DType::f16) TW_MFMA(f32_16x16x16f16, 0, 0, 0);
    if constexpr (Operand == DType::e4m3) TW_MFMA(f32_16x16x32_fp8_fp8, 0, 0, 0);
    if constexpr (Operand == DType::i8) TW_MFMA(i32_16x16x32_i8, 0, 0, 0);
#elif defined(__gfx950__)
    using Packed = std::conditional_t<size_of(Operand) == 1, Vector<int32_t, sizeof(Operands) / 4>,
                                      Vector<std::conditional_t<Operand == DType::f16, _Float16, __bf16>, 8>>;
    if constexpr (Operand == DType::bf16) TW_MFMA(f32_16x16x32_bf16, 0, 0, 0);
    if constexpr (Operand == DType::f16) TW_MFMA(f32_16x16x32_f16, 0, 0, 0);
    // Format 0 is E4M3, and constant zero scales select the instruction that has none.
    if constexpr (Operand == DType::e4m3) TW_MFMA(scale_f32_16x16x128_f8f6f4, 0, 0, 0, 0, 0, 0);
    if constexpr (Operand == DType::i8) TW_MFMA(i32_16x16x64_i8, 0, 0, 0);
#endif
#undef TW_MFMA
    acc = bit_cast<Array<Acc, 4>>(d);
  }
};

/// The kernel's one argument, read where it is used. Naming it would load all of it into scalar registers at once.
/// A call inside a loop also keeps the loads inside it.
template <class Params>
TW_DEVICE const Params& argument() {
  auto* segment = __builtin_amdgcn_kernarg_segment_ptr();
  asm volatile("" : "+s"(segment));
  return *(const Params*)segment;
}

/// What the portable kernel bodies ask of an AMD GPU.
struct Gpu {
  static TW_DEVICE ThreadId thread_id() {
    return {__builtin_amdgcn_workgroup_id_x(), __builtin_amdgcn_workitem_id_x()};
  }
  static TW_DEVICE void pdl_wait() {}

  static TW_DEVICE void barrier() {
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
  }
};

/// Addresses count bytes from the start of LDS, all of which is the ring.
struct PingpongGpu : gpu::amd::Traits<kArchitecture> {
  static TW_DEVICE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

  /// A whole chunk, or zeros. It is assembly because the compiler drains the copies it knows of before any LDS read.
  static TW_DEVICE void copy([[maybe_unused]] int address, [[maybe_unused]] const void* source,
                             [[maybe_unused]] int bytes) {
#if defined(__gfx950__)
    static constexpr Chunk kZeros{};
    asm volatile("s_nop 0\n\tglobal_load_lds_dwordx4 %0, off" ::"v"(bytes > 0 ? source : &kZeros),
                 "{m0}"(uniform(address))
                 : "memory");
#endif
  }

  static TW_DEVICE void close_half() {}

  /// With nothing to leave in flight, a kernel that loads through registers would lose its prefetch.
  template <int Halves, int Copies>
  static TW_DEVICE void wait_for_copies() {
    if constexpr (Copies > 0 || (Halves == 0 && kCopiesAsynchronously))
      asm volatile("s_waitcnt vmcnt(%0)" ::"n"(Copies) : "memory");
  }

  static TW_DEVICE void write(int address, Chunk chunk) { *lds(address) = bit_cast<Vector<uint32_t, 4>>(chunk); }
  static TW_DEVICE void read_fragment(Chunk& fragment, int address) { fragment = bit_cast<Chunk>(*lds(address)); }
  static TW_DEVICE void wait_for_shared_memory() { asm volatile("s_waitcnt lgkmcnt(0)" ::: "memory"); }

  /// A bare barrier, which waits for no memory, and across which the compiler moves nothing.
  static TW_DEVICE void meet(bool joins = true) {
    __builtin_amdgcn_sched_barrier(0);
    if (joins) asm volatile("s_barrier" ::: "memory");
    __builtin_amdgcn_sched_barrier(0);
  }

  /// CDNA has no way to arrive without waiting.
  static TW_DEVICE void await_turn(int /*group*/, bool joins) { meet(joins); }
  static TW_DEVICE void pass_turn(int /*group*/, bool joins) { meet(joins); }

  template <int Priority>
  static TW_DEVICE void set_priority() {
    __builtin_amdgcn_s_setprio(Priority);
  }

 private:
  using LdsChunk = __attribute__((address_space(3))) Vector<uint32_t, 4>;

  static TW_DEVICE LdsChunk* lds(int address) {
    extern __attribute__((shared)) Vector<uint32_t, 4> ring[];
    return (LdsChunk*)ring + (static_cast<uint32_t>(address) / kChunkBytes);
  }
};

}  // namespace tilewright::hip
