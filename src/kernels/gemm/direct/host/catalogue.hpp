// The kernels that the `direct` routes choose from. A back end may serve several of them with one.
#pragma once

#include <array>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "kernels/gemm/direct/body.hpp"
#include "kernels/gemm/direct/fma_op.hpp"
#include "kernels/gemm/direct/mma_sync_op.hpp"

namespace tilewright::gpu {

struct DirectKind {
  DType input;
  GemmSource source = GemmSource::dense;
  bool narrow = false;   ///< Offsets are 32-bit.
  bool tf32 = false;     ///< Operands in fp32 may be rounded to TF32.
  bool widened = false;  ///< The weight's range needs fp32 operands.

  friend constexpr bool operator==(const DirectKind&, const DirectKind&) = default;

  /// What tensor cores are given. E4M3 is exact in fp16.
  [[nodiscard]] constexpr DType operand() const {
    if (widened) return DType::f32;
    return input == DType::e4m3 ? DType::f16 : input;
  }

  [[nodiscard]] constexpr bool needs_full_fp32() const { return operand() == DType::f32 && !tf32; }
};

inline constexpr std::array kDirectKinds = std::to_array<DirectKind>({
    {.input = DType::bf16},
    {.input = DType::f16},
    {.input = DType::f32},
    {.input = DType::i8},
    {.input = DType::e4m3},
    {.input = DType::f32, .tf32 = true},
    {.input = DType::bf16, .narrow = true},
    {.input = DType::f16, .narrow = true},
    {.input = DType::f32, .narrow = true},
    {.input = DType::i8, .narrow = true},
    {.input = DType::bf16, .source = GemmSource::conv},
    {.input = DType::f16, .source = GemmSource::conv},
    {.input = DType::f32, .source = GemmSource::conv},
    {.input = DType::bf16, .source = GemmSource::aligned_conv},
    {.input = DType::f16, .source = GemmSource::aligned_conv},
    {.input = DType::f32, .source = GemmSource::aligned_conv},
    {.input = DType::bf16, .source = GemmSource::packed},
    {.input = DType::f16, .source = GemmSource::packed},
    {.input = DType::bf16, .source = GemmSource::block_scaled},
    {.input = DType::f16, .source = GemmSource::block_scaled},
    {.input = DType::f16, .source = GemmSource::block_scaled, .widened = true},
    {.input = DType::e4m3, .source = GemmSource::dense_blocks},
});

using DirectIndices = std::make_index_sequence<kDirectKinds.size()>;

template <DirectKind Kind>
using IndexOf = std::conditional_t<Kind.narrow, int32_t, int64_t>;

/// NVIDIA's parts, given its instruction. One packed kernel serves weights with and without block scales.
template <template <DType> class Mma, DirectKind Kind>
using MmaSyncParts = direct::Parts<
    std::conditional_t<Kind.needs_full_fp32(), direct::FmaOp<float>, direct::MmaSyncOp<Mma<Kind.operand()>>>,
    Kind.input, Kind.source == GemmSource::packed ? GemmSource::block_scaled : Kind.source, IndexOf<Kind>,
    WeightLayout::fragments>;

constexpr GemmSource most_general(GemmSource source) {
  if (source == GemmSource::aligned_conv) return GemmSource::conv;
  return source == GemmSource::packed ? GemmSource::block_scaled : source;
}

/// Plain arithmetic and the fewest kernels, for back ends on which `direct` is only the last resort.
template <DirectKind Kind>
using PlainParts =
    direct::Parts<direct::FmaOp<typename AccumulatorOf<Kind.input>::Type>, Kind.input, most_general(Kind.source)>;

}  // namespace tilewright::gpu
