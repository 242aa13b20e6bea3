// A dequantizer turns one 64 x 64 block of the `fragments` layout, in shared memory, into wgmma's register operand.
#pragma once

#include "cuda/gemm/sm90/tile.hpp"
#include "cuda/ptx/half2.cuh"
#include "cuda/ptx/shared.cuh"
#include "kernels/common/registers.hpp"
#include "kernels/formats/layout.hpp"

namespace tilewright::cuda::sm90 {

/// One word for each of a thread's two rows, which its format needs in order to decode them.
using RowTerms = Array<uint32_t, 2>;

/// Each format specialises this, so one that does not fails to compile. A specialisation has:
///
///   load(block, thread)               Reads the thread's part of the block.
///   decode(k_step, terms, fragment)   Gives the four registers of an MMA k-step, as pairs of `Type`.
///   kPrescale                         The power of two by which those values are too small, the same for both types.
///   row_term(word)                    Only with affine groups: a row's term, from its group's word.
///
/// The values are exact. So they hold a scale only if that fits `Type`, and others go to accumulator_scale.cuh.
template <class Format, DType Type>
class Dequantizer;

TW_DEVICE constexpr uint32_t both_halves(uint32_t half) { return half * 0x10001U; }

template <DType Type>
TW_DEVICE constexpr uint32_t power_of_two_x2(int exponent) {
  return both_halves(Type == DType::bf16 ? (127 + exponent) << 7 : (15 + exponent) << 10);
}

/// Loads the thread's 16 bytes of a plane.
TW_DEVICE Chunk load_plane(uint32_t plane, int thread) {
  return bit_cast<Chunk>(ptx::shared_at<uint4>(plane + (thread * kChunkBytes)));
}

}  // namespace tilewright::cuda::sm90
