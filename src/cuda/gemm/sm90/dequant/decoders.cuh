// Weight decoders: from a block of the `fragments` layout in shared memory to wgmma's register operand.
// Codes are moved into the low exponent bits of a 16-bit float, and one exact multiplication rescales them.
#pragma once

#include <type_traits>

#include "cuda/gemm/sm90/tile.hpp"
#include "cuda/ptx/half2.cuh"
#include "cuda/ptx/shared.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "kernels/formats/layout.hpp"

namespace tilewright::hopper {

TW_DEVICE constexpr uint32_t twice(uint32_t half) { return half * 0x10001U; }

TW_DEVICE constexpr uint32_t bf16_power_of_two(int exponent) { return twice((127 + exponent) << 7); }

TW_DEVICE uint32_t word_of(uint4 words, int index) {
  if (index < 2) return index == 0 ? words.x : words.y;
  return index == 2 ? words.z : words.w;
}

template <WeightFormat Format, DType Type>
class ByteDecoder {
 public:
  TW_DEVICE void read(uint32_t block, int thread) {
    planes_[0] = ptx::shared_at<uint4>(block + (thread * 16));
    planes_[1] = ptx::shared_at<uint4>(block + (thread * 16) + fragments::kPlaneBytes);
  }

  TW_DEVICE void decode(int slice, uint32_t (&fragment)[4]) const {
    TW_UNROLL
    for (int i = 0; i < 4; ++i) fragment[i] = pair(word_of(planes_[slice / 2], (slice % 2 * 2) + (i / 2)), i % 2 == 1);
  }

 private:
  static TW_DEVICE uint32_t pair(uint32_t codes, bool upper) {
    if constexpr (Format == WeightFormat::fp8 && Type == DType::f16) {
      return ptx::cvt_f16x2_e4m3x2(static_cast<uint16_t>(upper ? codes >> 16 : codes));
    } else if constexpr (Format == WeightFormat::fp8) {
      const uint32_t sign_extended = ptx::prmt(codes, 0, upper ? 0xB3A2 : 0x9180);
      return ptx::mul_x2<Type>((sign_extended << 4) & twice(0x87F0), bf16_power_of_two(120));
    } else if constexpr (Type == DType::f16) {
      // 0x6400 is 1024, whose last place is 1.
      const uint32_t offset = ptx::prmt(codes ^ 0x80808080U, 0x64, upper ? 0x4342 : 0x4140);
      return ptx::sub_x2<Type>(offset, twice(0x6480));
    } else {
      // 0x4300 is 128, whose last place is 1: (128 + low seven bits) - (128 or 256).
      const uint32_t both = ptx::prmt(codes, 0x43, upper ? 0x4342 : 0x4140);
      return ptx::sub_x2<Type>(both & twice(0xFF7F), both & twice(0xFF80));
    }
  }

  uint4 planes_[2];
};

/// nvfp4 comes out 2^7 too small, since its largest scale would overflow otherwise. The epilogue makes up for it.
template <WeightFormat Format, DType Type>
class NibbleDecoder {
 public:
  TW_DEVICE void read(uint32_t block, int thread) {
    codes_ = ptx::shared_at<uint4>(block + (thread * 16));
    if constexpr (Format == WeightFormat::nvfp4) {
      scales_ = widened(ptx::shared_at<uint32_t>(block + fragments::kPlaneBytes + (thread / 2 * 4)), thread % 2);
    } else {
      scales_ = ptx::shared_at<uint32_t>(block + fragments::kPlaneBytes + (thread / 4 * 4));
    }
  }

  TW_DEVICE void decode(int slice, uint32_t (&fragment)[4]) const {
    const uint32_t scales = scales_of(slice);
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      uint32_t pair = tiny_pair(word_of(codes_, slice), i);
      if constexpr (Format == WeightFormat::mxfp4) pair = ptx::mul_x2<Type>(pair, bf16_power_of_two(126));
      fragment[i] = ptx::mul_x2<Type>(pair, ptx::repeat_half(scales, i % 2));
    }
  }

 private:
  /// Two values, times 2^-126 in bf16 or 2^-14 in fp16. The product gathers the last register's scattered bits.
  static TW_DEVICE uint32_t tiny_pair(uint32_t word, int reg) {
    const uint32_t moved = reg < 3 ? word << (3 * reg) : ((word >> 10) & twice(0x1B)) * (8 + 256 + 16384);
    if constexpr (Type == DType::bf16) return moved & twice(0x81C0);
    return (moved & twice(0x8000)) | ((moved << 3) & twice(0x0E00));
  }

  /// The scales of this thread's two rows.
  [[nodiscard]] TW_DEVICE uint32_t scales_of(int slice) const {
    if constexpr (Format == WeightFormat::mxfp4) {
      // The byte 0 means 2^-127, which is a subnormal.
      return __vmaxu2((slice < 2 ? scales_ << 7 : scales_ >> 1) & twice(0x7F80), twice(0x0040));
    }
    return __shfl_sync(0xFFFFFFFFU, scales_, slice, kSlices);
  }

  /// Four lanes share their rows, so each widens the E4M3 scales of one slice: the even or the odd bytes of `bytes`.
  static TW_DEVICE uint32_t widened(uint32_t bytes, int odd) {
    const uint32_t moved = __funnelshift_l(bytes, bytes, (Type == DType::f16 ? 7 : 4) - (8 * odd));
    if constexpr (Type == DType::f16) return ptx::mul_x2<Type>(moved & twice(0x3F80), twice(0x7800));
    const uint32_t tiny = moved & twice(0x07F0);
    return ptx::mul_x2<Type>(ptx::mul_x2<Type>(tiny, bf16_power_of_two(127)), bf16_power_of_two(112));
  }

  uint4 codes_;
  uint32_t scales_;
};

/// One consumer's packed weights for one step, which it decodes and multiplies in two halves.
template <Tile T, WeightFormat Format, DType Type>
class PackedStep {
 public:
  explicit TW_DEVICE PackedStep(int first_block) : offset_(T.q_bytes() + (first_block * T.depth() * kPackedBytes)) {}

  TW_DEVICE void read(uint32_t stage) {
    TW_UNROLL
    for (int i = 0; i < T.blocks() * T.depth(); ++i) {
      decoders_[i / T.depth()][i % T.depth()].read(stage + offset_ + (i * kPackedBytes), threadIdx.x % kWarpgroup);
    }
  }

  TW_DEVICE void decode(int half) {
    TW_UNROLL
    for (int i = 0; i < kHalf * T.blocks(); ++i) {
      const int slice = (half * kHalf) + (i / T.blocks());
      decoders_[i % T.blocks()][slice / kSlices].decode(slice % kSlices, fragments_[half][i]);
      ptx::fence_operand(fragments_[half][i]);
    }
  }

  TW_DEVICE void multiply(int half, Accumulators<T>& acc, uint32_t tokens, bool keep) const {
    ptx::wgmma_fence();
    TW_UNROLL
    for (int i = 0; i < kHalf * T.blocks(); ++i) {
      const int slice = (half * kHalf) + (i / T.blocks());
      const int offset = (slice / kSlices * T.width * kRowBytes / 16) + (slice % kSlices * 2);
      ptx::wgmma<Type>(acc[i % T.blocks()], fragments_[half][i], tokens + offset, keep || slice > 0);
    }
    ptx::wgmma_commit_group();
  }

 private:
  using Decoder = std::conditional_t<is_fp4(Format), NibbleDecoder<Format, Type>, ByteDecoder<Format, Type>>;
  static constexpr int kPackedBytes = fragments::block_bytes(Format);
  static constexpr int kHalf = kSlices * T.depth() / 2;

  int offset_;
  Decoder decoders_[T.blocks()][T.depth()];
  uint32_t fragments_[2][kHalf * T.blocks()][4];
};

}  // namespace tilewright::hopper
