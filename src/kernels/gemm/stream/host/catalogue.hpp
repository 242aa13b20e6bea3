// The kernels that the `stream` routes choose from.
#pragma once

#include <array>
#include <type_traits>
#include <utility>

#include "kernels/gemm/stream/body.hpp"
#include "kernels/gemm/stream/fragments_loader.hpp"
#include "kernels/gemm/stream/mma_ops.hpp"

namespace tilewright::gpu {

struct StreamKind {
  DType input = DType::bf16;
  bool packed = false;
  WeightFormat format = WeightFormat::fp8;
  bool short_groups = false;  ///< In `fragments`, affine groups of 32 have a kernel of their own.
  int tokens = 16, fragments = 2, k_tiles = 2;
  bool overlaps = false;
};

constexpr StreamKind X(int f, int t, int fr, int s, bool o = false, bool sg = false) {
  return {DType::bf16, f >= 0, f < 0 ? WeightFormat::fp8 : WeightFormat(f), sg, t, fr, s, o};
}
inline constexpr int I4 = int(WeightFormat::int4), N4 = int(WeightFormat::nvfp4), F8 = int(WeightFormat::fp8),
                     M4 = int(WeightFormat::mxfp4);
inline constexpr std::array kFragmentsStreamKinds = {
    X(-1, 16, 1, 2), X(-1, 16, 1, 2, 1), X(-1, 16, 2, 2),   X(-1, 8, 1, 4),        X(-1, 8, 1, 2),  X(I4, 16, 2, 2),
    X(I4, 16, 2, 4), X(I4, 16, 2, 2, 1), X(I4, 16, 4, 1),   X(I4, 16, 2, 1, 1),    X(I4, 8, 1, 4),  X(I4, 8, 1, 8),
    X(I4, 8, 2, 2),  X(I4, 8, 2, 4),     X(I4, 8, 2, 2, 1), X(I4, 16, 2, 2, 0, 1), X(N4, 16, 2, 2), X(N4, 8, 2, 4),
    X(M4, 16, 2, 2), X(M4, 8, 2, 2),     X(F8, 16, 2, 2),   X(F8, 8, 2, 2),        X(F8, 8, 1, 4),
};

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
                                  Kind.fragments, Kind.k_tiles, Kind.overlaps>;

}  // namespace tilewright::gpu
