// Warp-level tensor-core instructions (sm_80 and later). Each multiplies 16 rows by 8 columns over 32 bytes of k.
#pragma once

#include "kernels/common/vec.hpp"

namespace tilewright::ptx {

TW_DEVICE uint32_t cvt_rna_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(bit_cast<float>(bits)));
  return bits;
}

/// fp32 operands are rounded to TF32. E4M3 needs sm_89.
template <DType Operand>
struct MmaSync {
  static constexpr DType kOperand = Operand;
  using Acc = typename AccumulatorOf<Operand>::Type;

#define TW_MMA_SYNC(shape_and_types, sum)                                                                             \
  asm volatile("mma.sync.aligned." shape_and_types " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : sum(d0), sum(d1), sum(d2), sum(d3)                                                                   \
               : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b.word[0]), "r"(b.word[1]))

  static TW_DEVICE void run(Acc& d0, Acc& d1, Acc& d2, Acc& d3, Words<4> a, Words<2> b) {
    if constexpr (Operand == DType::bf16) TW_MMA_SYNC("m16n8k16.row.col.f32.bf16.bf16.f32", "+f");
    if constexpr (Operand == DType::f16) TW_MMA_SYNC("m16n8k16.row.col.f32.f16.f16.f32", "+f");
    if constexpr (Operand == DType::e4m3) TW_MMA_SYNC("m16n8k32.row.col.f32.e4m3.e4m3.f32", "+f");
    if constexpr (Operand == DType::i8) TW_MMA_SYNC("m16n8k32.row.col.s32.s8.s8.s32", "+r");
    if constexpr (Operand == DType::f32) {
      for (uint32_t& word : a.word) word = cvt_rna_tf32(word);
      for (uint32_t& word : b.word) word = cvt_rna_tf32(word);
      TW_MMA_SYNC("m16n8k8.row.col.f32.tf32.tf32.f32", "+f");
    }
  }

#undef TW_MMA_SYNC
};

}  // namespace tilewright::ptx
