// The kernels that the `pingpong` route chooses from, for each vendor. Tiles fit the target's shared memory.
#pragma once

#include <array>
#include <utility>

#include "kernels/gemm/pingpong/body.hpp"
#include "kernels/gemm/pingpong/mfma_op.hpp"
#include "kernels/gemm/pingpong/mma_sync_op.hpp"

namespace tilewright::gpu {

struct PingpongKind {
  pingpong::TileShape shape;
  DType input;
  GemmSource source = GemmSource::dense;
  bool widened = false;  ///< E4M3 goes to the tensor cores as fp16, in which it is exact
  int least_architecture = 0;

  [[nodiscard]] constexpr DType operand() const { return widened ? DType::f16 : input; }
};

namespace nvidia {

struct Traits {
  static constexpr int kLanes = 32;
  static constexpr int kBankRowBytes = 128;  ///< The banks of shared memory repeat after this many bytes.
  static constexpr bool kCopiesAsynchronously = true;
  static constexpr bool kCopiesPartOfChunk = true;
  static constexpr bool kPassesWithoutWaiting = true;
};

inline constexpr pingpong::TileShape kLarge{128, 256};
inline constexpr pingpong::TileShape kMedium{128, 128};
inline constexpr pingpong::TileShape kSmall{64, 128};
inline constexpr int kFirstWithFp8 = 89;

/// The large tile leaves no registers for a loader's state.
inline constexpr std::array kKinds = std::to_array<PingpongKind>({
    {kLarge, DType::bf16},
    {kLarge, DType::f16},
    {kLarge, DType::i8},
    {kMedium, DType::bf16},
    {kMedium, DType::f16},
    {kMedium, DType::i8},
    {kSmall, DType::bf16},
    {kSmall, DType::f16},
    {kSmall, DType::i8},
    {kMedium, DType::bf16, GemmSource::aligned_conv},
    {kMedium, DType::f16, GemmSource::aligned_conv},
    {kMedium, DType::bf16, GemmSource::block_scaled},
    {kMedium, DType::f16, GemmSource::block_scaled},
    {kSmall, DType::bf16, GemmSource::block_scaled},
    {kSmall, DType::f16, GemmSource::block_scaled},
    {.shape = kMedium, .input = DType::e4m3, .widened = true},
    {.shape = kMedium, .input = DType::e4m3, .least_architecture = kFirstWithFp8},
    {.shape = kSmall, .input = DType::e4m3, .least_architecture = kFirstWithFp8},
});

template <class Gpu, template <DType> class Mma, PingpongKind Kind>
using Parts = pingpong::Parts<Gpu, pingpong::MmaSyncOp<Mma<Kind.operand()>>, Kind.shape, Kind.input, Kind.source,
                              WeightLayout::fragments>;

}  // namespace nvidia

namespace amd {

inline constexpr int kCdna3 = 942;
inline constexpr int kCdna4 = 950;

/// CDNA 3 can copy only 4 bytes a lane to shared memory, so it goes through registers.
template <int Architecture>
struct Traits {
  static constexpr int kLanes = 64;
  static constexpr int kBankRowBytes = Architecture == kCdna3 ? 128 : 256;
  static constexpr bool kCopiesAsynchronously = Architecture != kCdna3;
  static constexpr bool kCopiesPartOfChunk = false;
  static constexpr bool kPassesWithoutWaiting = false;
};

/// CDNA 3 has 64 KiB of shared memory, so its large tile is half as deep.
constexpr auto kinds_of(int architecture) {
  const pingpong::TileShape large{256, 256, architecture == kCdna3 ? 64 : 128};
  const pingpong::TileShape small{128, 128};
  return std::to_array<PingpongKind>({
      {large, DType::bf16},
      {large, DType::f16},
      {large, DType::i8},
      {large, DType::e4m3},
      {small, DType::bf16},
      {small, DType::f16},
      {small, DType::i8},
      {small, DType::e4m3},
      {small, DType::bf16, GemmSource::aligned_conv},
      {small, DType::f16, GemmSource::aligned_conv},
      {small, DType::bf16, GemmSource::block_scaled},
      {small, DType::f16, GemmSource::block_scaled},
  });
}

template <int Architecture>
inline constexpr std::array kKinds = kinds_of(Architecture);

using Indices = std::make_index_sequence<kKinds<kCdna3>.size()>;

template <class Gpu, template <DType> class Mfma, int Architecture, int Instance>
struct Kernel {
  static constexpr PingpongKind kKind = kKinds<Architecture>[Instance];
  static constexpr pingpong::TileShape kShape = kKind.shape;
  using Parts = pingpong::Parts<Gpu, pingpong::MfmaOp<Mfma<kKind.input>>, kShape, kKind.input, kKind.source>;
};

}  // namespace amd

}  // namespace tilewright::gpu
