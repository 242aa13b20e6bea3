// The kernels that the `stream` route chooses from.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include <tilewright/tensor.hpp>

#include "kernels/gemm/stream/body.hpp"
#include "kernels/gemm/stream/fragments_loader.hpp"
#include "kernels/gemm/stream/mma_ops.hpp"

namespace tilewright::gpu {

struct StreamKind {
  DType input = DType::bf16;
  bool packed = false;
  WeightFormat format = WeightFormat::fp8;
  bool short_groups = false;  ///< In `fragments`, affine groups of 32 have a kernel of their own.
  int tokens = 16;

  bool operator==(const StreamKind&) const = default;

  /// Decoding leaves less time to load tokens, so a wave then uses them twice, if it has the registers.
  [[nodiscard]] constexpr int fragments() const { return packed && (!short_groups || tokens <= 8) ? 2 : 1; }
};

/// Every weight that a layout can hold, for both input types and each number of tokens.
template <WeightLayout Layout, int... Tokens>
inline constexpr auto kStreamKinds = [] {
#define TW_KIND(name, Definition) StreamKind{.packed = true, .format = WeightFormat::name},
  constexpr std::array kWeights{StreamKind{}, TW_FOR_EACH_FORMAT(TW_KIND) StreamKind{
                                                  .packed = true, .format = WeightFormat::int4, .short_groups = true}};
#undef TW_KIND
  constexpr size_t kCount = kWeights.size() - (Layout == WeightLayout::rows ? 1 : 0);
  std::array<StreamKind, 2 * kCount * sizeof...(Tokens)> kinds;
  for (size_t i = 0; i < kinds.size(); ++i) {
    kinds[i] = kWeights[i / 2 % kCount];
    kinds[i].input = i % 2 == 0 ? DType::bf16 : DType::f16;
    kinds[i].tokens = std::array{Tokens...}[i / 2 / kCount];
  }
  return kinds;
}();

inline constexpr auto kNvidiaStreamKinds = kStreamKinds<WeightLayout::fragments, 8, 16>;
inline constexpr auto kAmdStreamKinds = kStreamKinds<WeightLayout::rows, 16>;
inline constexpr auto kAppleStreamKinds = kStreamKinds<WeightLayout::rows, 8>;

/// A block has at most this many waves, which leaves each lane 128 registers on NVIDIA, and 256 on AMD.
constexpr int most_stream_waves(DeviceKind kind) { return kind == DeviceKind::cuda ? 16 : 8; }

template <class Gpu, class Op, StreamKind Kind, WeightLayout Layout>
constexpr auto stream_loader() {
  if constexpr (!Kind.packed) return std::type_identity<stream::DenseLoader<Gpu, Op, Kind.input>>{};
#define TW_CASE(name, Definition)                                                                          \
  if constexpr (Kind.packed && Kind.format == WeightFormat::name) {                                        \
    return std::type_identity<                                                                             \
        std::conditional_t<Layout == WeightLayout::rows, stream::RowsLoader<Gpu, Op, formats::Definition>, \
                           stream::FragmentsLoader<Gpu, Op, formats::Definition, Kind.short_groups>>>{};   \
  }
  TW_FOR_EACH_FORMAT(TW_CASE)
#undef TW_CASE
}

template <class Gpu, class Op, StreamKind Kind, WeightLayout Layout>
using StreamParts = stream::Parts<Gpu, Op, typename decltype(stream_loader<Gpu, Op, Kind, Layout>())::type, Kind.tokens,
                                  Kind.fragments()>;

}  // namespace tilewright::gpu
