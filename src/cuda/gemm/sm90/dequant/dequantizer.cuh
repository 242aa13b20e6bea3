// A dequantizer turns one 64 x 64 block of the `fragments` layout, in shared memory, into wgmma's register operand.
#pragma once

#include "cuda/gemm/sm90/tile.hpp"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/shared.cuh"
#include "kernels/formats/layout.hpp"
#include "kernels/formats/pair_decoders.hpp"

namespace tilewright::cuda::sm90 {

/// One word for each of a thread's two rows. It is an affine group's term. For a format that exceeds fp16's range, it
/// is the power of two that brings the row's largest scale within it.
using RowTerms = Array<uint32_t, 2>;

/// With `Rounds`, the scales of affine groups are multiplied into the operand.
template <class Format, DType Type, bool Rounds>
class Dequantizer {
 public:
  using Decoder = pairs::Decoder<Format, Type>;

  /// ldmatrix deals the four words of each chunk out to the four lanes that share its rows.
  TW_DEVICE void load(uint32_t block, int thread) {
    const int matrix = thread % 32 / 8;
    if constexpr (kInfo.bits == 8) {
      const int offset = fragments::chunk_offset((thread / 32 * 16) + (thread % 16), matrix / 2);
      ptx::ldmatrix_x4(codes_[0], block + offset);
      ptx::ldmatrix_x4(codes_[1], block + (offset ^ (2 * kChunkBytes)));
    } else {
      ptx::ldmatrix_x4(codes_[0], block + fragments::chunk_offset((thread / 32 * 8) + (thread % 8), matrix));
    }
    const uint32_t scales = block + fragments::code_bytes(kInfo);
    // Those four lanes each widen the scales of one k-step.
    if constexpr (kScalesEachStep)
      scales_ = Decoder::terms(ptx::shared_at<uint32_t>(scales + (thread / 2 * 4)), thread % 2);
    if constexpr (kScalesAreExponents) scales_ = ptx::shared_at<uint32_t>(scales + (thread / 4 * 4));
  }

  /// Takes the group words, in shared memory, of one half of the block's k.
  TW_DEVICE void load_groups(int half, uint32_t words, int thread) {
    groups_[half] = bit_cast<RowTerms>(ptx::shared_at<uint2>(words + (thread / 4 * 8)));
  }

  /// Gives the four registers of an MMA k-step.
  TW_DEVICE void decode(int k_step, const RowTerms& row_terms, uint32_t (&fragment)[4]) const {
    const uint32_t scales = scales_of(k_step, row_terms);
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int row = i % 2;
      if constexpr (kInfo.bits == 8) {
        fragment[i] = Decoder::pair(codes_[k_step / 2].word[(k_step % 2 * 2) + row], i / 2, 0);
      } else {
        const uint32_t word = codes_[0].word[(k_step % 2 * 2) + (i / 2)];
        const int reg = (k_step / 2 * 2) + row;
        if constexpr (Rounds) {
          fragment[i] = Decoder::rounded_pair(word, reg, groups_[k_step / 2][row]);
        } else {
          fragment[i] = Decoder::pair(word, reg, kScalesEachStep ? pairs::repeat_half(scales, row) : row_terms[row]);
        }
      }
      if constexpr (kScalesAreExponents)
        fragment[i] = pairs::multiply<Type>(fragment[i], pairs::repeat_half(scales, row));
    }
  }

 private:
  static constexpr FormatInfo kInfo = Format::info();
  static constexpr bool kScalesEachStep = kInfo.scaling == Scaling::group_bytes && kInfo.scale_type == DType::e4m3;
  static constexpr bool kScalesAreExponents = kInfo.scaling == Scaling::group_bytes && !kScalesEachStep;

  /// Each half is the scale of one row.
  [[nodiscard]] TW_DEVICE uint32_t scales_of(int k_step, const RowTerms& row_terms) const {
    if constexpr (kScalesEachStep) return __shfl_sync(0xFFFFFFFFU, scales_, k_step, kStepsPerAtom);
    if constexpr (!kScalesAreExponents) return 0;
    // A scale byte is a bf16's exponent, except that 0 means 2^-127, which is a subnormal.
    const uint32_t exponents = (k_step < 2 ? scales_ << 7 : scales_ >> 1) & pairs::both_halves(0x7F80);
    const uint32_t scales = __vmaxu2(exponents, pairs::both_halves(0x0040));
    if constexpr (Type == DType::bf16) return scales;
    return encode_pair<Type>(from_bf16(scales) * bit_cast<float>(row_terms[0]),
                             from_bf16(scales >> 16) * bit_cast<float>(row_terms[1]));
  }

  Chunk codes_[kInfo.bits / 4];
  uint32_t scales_;
  RowTerms groups_[2];
};

}  // namespace tilewright::cuda::sm90
