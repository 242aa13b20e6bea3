// Where the route "few_channels" is the fastest one that has a tuned kernel.
#pragma once

#include <cstdint>

namespace tilewright::conv2d_thin {

inline constexpr int kMostChannels = 32;

/// From half a GEMM step of channels and a whole tile of filters, a GEMM body wastes too little to beat. Hopper's wins
/// sooner, most of all where large filters leave room for few of this kernel's blocks. The sizes are those of a group,
/// and an fp32 channel counts twice.
constexpr bool suits_few_channels(int64_t groups, int64_t channels, int64_t filters, int64_t taps, bool has_hopper) {
  if (channels > kMostChannels) return false;
  if (groups > 1 || channels <= 16) return true;
  if (!has_hopper) return channels < kMostChannels || filters < 128;
  if (channels == kMostChannels) return filters <= 32;
  return filters <= (channels * taps > 500 ? 64 : 128);
}

}  // namespace tilewright::conv2d_thin
