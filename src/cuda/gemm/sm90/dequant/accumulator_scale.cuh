// Scales that change along k and stay out of the operand: those of blocks, and int4's unless the tile rounds them in.
//
// Rounding them into the weights would lose bits, and a second set of accumulators would halve the tile. So a row's
// accumulators count in a unit, which is the present group's scale. Between groups they are multiplied by the old unit
// over the new one, and at the end by the last unit.
#pragma once

#include "cuda/gemm/sm90/dequant/dequantizer.cuh"
#include "cuda/gemm/sm90/params.hpp"
#include "cuda/ptx/divide.cuh"
#include "kernels/common/arithmetic.hpp"

namespace tilewright::cuda::sm90 {

/// It serves one MMA tile. Four lanes share two rows, so even lanes work out the first row's units, and odd lanes the
/// second's.
class AccumulatorScale {
 public:
  /// `first_row` is the MMA tile's, and `k` is where the CTA's share of k starts.
  TW_DEVICE void begin(const PackedScales& scales, int first_row, int k) {
    const int thread = static_cast<int>(threadIdx.x % kWarpgroupThreads);
    const int row = first_row + (thread / 32 * 16) + (thread % 32 / 4) + (thread % 2 * 8);
    if (scales.blocks != nullptr) {
      // Rows past the edge read the last row's scales.
      const int original = scales.gated ? gating::deinterleave(row, scales.weight_rows / 2) : row;
      next_block_ = (lesser(original, scales.weight_rows - 1) / kScaleBlock * scales.block_pitch) + (k / kScaleBlock);
      pending_ = scales.blocks[next_block_++];
    }
    if (scales.row_max_scales != nullptr) {
      // A row's largest scale becomes 2^13, so that six times it fits fp16. Its unit never changes.
      constexpr int kShift = 13;
      const uint32_t exponent =
          greater<uint32_t>(scales.row_max_scales[lesser(row, scales.last_stored_row)], kShift + 1) - kShift;
      unit_ = bit_cast<float>(exponent << 23);
      for (int i = 0; i < 2; ++i) terms_[i] = of_row(i, (254 - exponent) << 23);
    }
  }

  /// Starts a group whose words are in shared memory.
  template <class Decoder>
  TW_DEVICE void enter_group(uint32_t words) {
    const auto both = ptx::shared_at<uint2>(words + (threadIdx.x % kWarpgroupThreads / 4 * 8));
    terms_ = {Decoder::term(both.x), Decoder::term(both.y)};
    change_unit(bit_cast<float>((threadIdx.x % 2 == 0 ? both.x : both.y) & ~15U));
  }

  /// Passes over a group beyond the end of k. Tiles pad k to different lengths, and must still round alike.
  TW_DEVICE void skip_group() { ratio_ = 1.0F; }

  /// Starts a block. The next one's scale is loaded a whole block early, to hide its latency.
  TW_DEVICE void enter_block(const PackedScales& scales) {
    change_unit(pending_);
    pending_ = scales.blocks[lesser(next_block_++, scales.last_block)];
  }

  [[nodiscard]] TW_DEVICE const RowTerms& terms() const { return terms_; }

  /// This comes before the MMAs of the group that was entered last, when no MMA is in flight.
  template <int Count>
  TW_DEVICE void convert(uint32_t (&acc)[Count]) const {
    multiply(acc, ratio_);
  }

  template <int Count>
  TW_DEVICE void finish(uint32_t (&acc)[Count]) const {
    multiply(acc, unit_);
  }

 private:
  template <class Value>
  static TW_DEVICE Value of_row(int row, Value own) {
    return __shfl_sync(0xFFFFFFFFU, own, row, 2);
  }

  template <int Count>
  static TW_DEVICE void multiply(uint32_t (&acc)[Count], float own) {
    const float factors[2] = {of_row(0, own), of_row(1, own)};
    TW_UNROLL
    for (int i = 0; i < Count; ++i)
      acc[i] = __float_as_uint(unfused_multiply(__uint_as_float(acc[i]), factors[i / 2 % 2]));
  }

  /// A unit of zero, or nearly, could not hold the accumulators so far. So none is under 2^-60 of the largest before
  /// it, which errs by far less than fp32's rounding does. While every scale has been zero, a ratio of zero discards
  /// the accumulators.
  TW_DEVICE void change_unit(float scale) {
    floor_ = fmaxf(floor_, fabsf(scale) * 0x1p-60F);
    const float unit = fabsf(scale) >= floor_ ? scale : floor_;
    // One Newton step makes the quotient exact for equal scales, whose errors would otherwise add up.
    const float quotient = ptx::div_full(unit_, unit);
    ratio_ = unit == 0.0F ? 0.0F : quotient + ptx::div_full(fmaf(-quotient, unit, unit_), unit);
    unit_ = unit;
  }

  float unit_ = 0.0F, floor_ = 0.0F, ratio_ = 0.0F;
  RowTerms terms_{};
  int next_block_ = 0;
  float pending_ = 0.0F;
};

}  // namespace tilewright::cuda::sm90
