// Warpgroup matrix multiplication (sm_90a). Accumulators are held as bits, so that int32 and fp32 share one body.
#pragma once

#include <stdint.h>

#include <tilewright/types.hpp>

namespace tilewright::ptx {

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ __forceinline__ void wgmma_commit_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
__device__ __forceinline__ void wgmma_wait_group() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

/// Stops the compiler from moving uses of these registers across a fence or a wait.
template <int Count>
__device__ __forceinline__ void fence_operand(uint32_t (&registers)[Count]) {
#pragma unroll
  for (int i = 0; i < Count; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

template <int Registers>
__device__ __forceinline__ void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
__device__ __forceinline__ void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

/// Describes a swizzled tile. If it is transposed, there are 8,192 bytes between groups of 64 columns. Adding 1 moves
/// the start by 16 bytes.
__device__ __forceinline__ uint32_t make_smem_desc(uint32_t address) {
  return ((address & 0x3FFFFU) >> 4) | (512U << 16);
}

/// The tile's rows have `Swizzle` bytes, 128 or 64, and its groups of eight rows lie `GroupBytes` apart.
template <int Swizzle, int GroupBytes = 8 * Swizzle>
__device__ __forceinline__ uint64_t full_descriptor(uint32_t tile) {
  return (uint64_t{Swizzle == 128 ? 0x40000000U : 0x80000000U} << 32) | (uint64_t{GroupBytes / 16} << 32) | tile;
}

// clang-format off
// The accumulators of a width of N, after the first four.
#define TW_EACH_8(F)
#define TW_EACH_16(F) TW_EACH_8(F) F(4, 5, 6, 7)
#define TW_EACH_24(F) TW_EACH_16(F) F(8, 9, 10, 11)
#define TW_EACH_32(F) TW_EACH_24(F) F(12, 13, 14, 15)
#define TW_EACH_40(F) TW_EACH_32(F) F(16, 17, 18, 19)
#define TW_EACH_48(F) TW_EACH_40(F) F(20, 21, 22, 23)
#define TW_EACH_56(F) TW_EACH_48(F) F(24, 25, 26, 27)
#define TW_EACH_64(F) TW_EACH_56(F) F(28, 29, 30, 31)
#define TW_EACH_72(F) TW_EACH_64(F) F(32, 33, 34, 35)
#define TW_EACH_80(F) TW_EACH_72(F) F(36, 37, 38, 39)
#define TW_EACH_88(F) TW_EACH_80(F) F(40, 41, 42, 43)
#define TW_EACH_96(F) TW_EACH_88(F) F(44, 45, 46, 47)
#define TW_EACH_104(F) TW_EACH_96(F) F(48, 49, 50, 51)
#define TW_EACH_112(F) TW_EACH_104(F) F(52, 53, 54, 55)
#define TW_EACH_120(F) TW_EACH_112(F) F(56, 57, 58, 59)
#define TW_EACH_128(F) TW_EACH_120(F) F(60, 61, 62, 63)
#define TW_EACH_136(F) TW_EACH_128(F) F(64, 65, 66, 67)
#define TW_EACH_144(F) TW_EACH_136(F) F(68, 69, 70, 71)
#define TW_EACH_152(F) TW_EACH_144(F) F(72, 73, 74, 75)
#define TW_EACH_160(F) TW_EACH_152(F) F(76, 77, 78, 79)
#define TW_EACH_168(F) TW_EACH_160(F) F(80, 81, 82, 83)
#define TW_EACH_176(F) TW_EACH_168(F) F(84, 85, 86, 87)
#define TW_EACH_184(F) TW_EACH_176(F) F(88, 89, 90, 91)
#define TW_EACH_192(F) TW_EACH_184(F) F(92, 93, 94, 95)
#define TW_EACH_200(F) TW_EACH_192(F) F(96, 97, 98, 99)
#define TW_EACH_208(F) TW_EACH_200(F) F(100, 101, 102, 103)
#define TW_EACH_216(F) TW_EACH_208(F) F(104, 105, 106, 107)
#define TW_EACH_224(F) TW_EACH_216(F) F(108, 109, 110, 111)
#define TW_EACH_232(F) TW_EACH_224(F) F(112, 113, 114, 115)
#define TW_EACH_240(F) TW_EACH_232(F) F(116, 117, 118, 119)
#define TW_EACH_248(F) TW_EACH_240(F) F(120, 121, 122, 123)
#define TW_EACH_256(F) TW_EACH_248(F) F(124, 125, 126, 127)
#define TW_NAME_ACC(a, b, c, e) ",%" #a ",%" #b ",%" #c ",%" #e
#define TW_BIND_ACC(a, b, c, e) , "+r"(d[a]), "+r"(d[b]), "+r"(d[c]), "+r"(d[e])

#define TW_WGMMA(N, KIND, KEEP, OPERANDS, ...)                                                         \
  asm volatile("{\n.reg .pred keep;\nsetp.ne.b32 keep, %" #KEEP ", 0;\n"                               \
               "wgmma.mma_async.sync.aligned.m64n" #N KIND                                             \
               " {%0,%1,%2,%3" TW_EACH_##N(TW_NAME_ACC) "}, " OPERANDS ";\n}"                         \
               : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) TW_EACH_##N(TW_BIND_ACC)              \
               : "r"(static_cast<uint32_t>(keep)), __VA_ARGS__)

// I0 to I5 number the operands that follow the accumulators.
#define TW_DEFINE_WGMMA(N, I0, I1, I2, I3, I4, I5)                                                     \
  template <DType Type, bool TransposeA = false, bool TransposeB = false, int SwizzleA = 128, int SwizzleB = 128> \
  __device__ __forceinline__ void wgmma(uint32_t (&d)[(N) / 2], uint32_t tile_a, uint32_t tile_b, bool keep) { \
    const uint64_t a = full_descriptor<SwizzleA>(tile_a);                                              \
    const uint64_t b = full_descriptor<SwizzleB>(tile_b);                                              \
    if constexpr (Type == DType::bf16) {                                                               \
      TW_WGMMA(N, "k16.f32.bf16.bf16", I0, "%" #I1 ", %" #I2 ", keep, 1, 1, %" #I3 ", %" #I4,          \
               "l"(a), "l"(b), "n"(int{TransposeA}), "n"(int{TransposeB}));                            \
    } else if constexpr (Type == DType::f16) {                                                         \
      TW_WGMMA(N, "k16.f32.f16.f16", I0, "%" #I1 ", %" #I2 ", keep, 1, 1, %" #I3 ", %" #I4,            \
               "l"(a), "l"(b), "n"(int{TransposeA}), "n"(int{TransposeB}));                            \
    } else if constexpr (Type == DType::f32) {                                                         \
      TW_WGMMA(N, "k8.f32.tf32.tf32", I0, "%" #I1 ", %" #I2 ", keep, 1, 1", "l"(a), "l"(b));           \
    } else if constexpr (Type == DType::e4m3) {                                                        \
      TW_WGMMA(N, "k32.f32.e4m3.e4m3", I0, "%" #I1 ", %" #I2 ", keep, 1, 1", "l"(a), "l"(b));          \
    } else {                                                                                           \
      TW_WGMMA(N, "k32.s32.s8.s8", I0, "%" #I1 ", %" #I2 ", keep", "l"(a), "l"(b));                    \
    }                                                                                                  \
  }                                                                                                    \
  template <DType Type, int Swizzle = 128, int GroupBytes = 8 * Swizzle>                               \
  __device__ __forceinline__ void wgmma(uint32_t (&d)[(N) / 2], const uint32_t (&a)[4], uint32_t tile_b, bool keep) { \
    const uint64_t b = full_descriptor<Swizzle, GroupBytes>(tile_b);                                   \
    if constexpr (Type == DType::bf16) {                                                               \
      TW_WGMMA(N, "k16.f32.bf16.bf16", I0, "{%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5 ", keep, 1, 1, 0", \
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                                    \
    } else {                                                                                           \
      TW_WGMMA(N, "k16.f32.f16.f16", I0, "{%" #I1 ", %" #I2 ", %" #I3 ", %" #I4 "}, %" #I5 ", keep, 1, 1, 0", \
               "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));                                    \
    }                                                                                                  \
  }

// d = a * b + (keep ? d : 0) for 64 rows, N columns and 32 bytes of k. `a` is a described tile or four registers.
TW_DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13)
TW_DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21)
TW_DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37)
TW_DEFINE_WGMMA(72, 36, 37, 38, 39, 40, 41)
TW_DEFINE_WGMMA(80, 40, 41, 42, 43, 44, 45)
TW_DEFINE_WGMMA(88, 44, 45, 46, 47, 48, 49)
TW_DEFINE_WGMMA(96, 48, 49, 50, 51, 52, 53)
TW_DEFINE_WGMMA(104, 52, 53, 54, 55, 56, 57)
TW_DEFINE_WGMMA(112, 56, 57, 58, 59, 60, 61)
TW_DEFINE_WGMMA(120, 60, 61, 62, 63, 64, 65)
TW_DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69)
TW_DEFINE_WGMMA(136, 68, 69, 70, 71, 72, 73)
TW_DEFINE_WGMMA(144, 72, 73, 74, 75, 76, 77)
TW_DEFINE_WGMMA(152, 76, 77, 78, 79, 80, 81)
TW_DEFINE_WGMMA(160, 80, 81, 82, 83, 84, 85)
TW_DEFINE_WGMMA(168, 84, 85, 86, 87, 88, 89)
TW_DEFINE_WGMMA(176, 88, 89, 90, 91, 92, 93)
TW_DEFINE_WGMMA(184, 92, 93, 94, 95, 96, 97)
TW_DEFINE_WGMMA(192, 96, 97, 98, 99, 100, 101)
TW_DEFINE_WGMMA(200, 100, 101, 102, 103, 104, 105)
TW_DEFINE_WGMMA(208, 104, 105, 106, 107, 108, 109)
TW_DEFINE_WGMMA(216, 108, 109, 110, 111, 112, 113)
TW_DEFINE_WGMMA(224, 112, 113, 114, 115, 116, 117)
TW_DEFINE_WGMMA(232, 116, 117, 118, 119, 120, 121)
TW_DEFINE_WGMMA(240, 120, 121, 122, 123, 124, 125)
TW_DEFINE_WGMMA(248, 124, 125, 126, 127, 128, 129)
TW_DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133)
// clang-format on

}  // namespace tilewright::ptx
