// How the prefill kernels cut x into tiles.
#pragma once

#include <algorithm>
#include <bit>
#include <charconv>
#include <stdexcept>

#include "cuda/conv1d/indices.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/routes.hpp"
#include "kernels/common/fast_divmod.hpp"
#include "kernels/common/registers.hpp"
#include "kernels/conv1d/accessor.hpp"

namespace tilewright::conv1d {

inline constexpr int kTileThreads = 128;
inline constexpr int kShortFilter = 4;
inline constexpr int kWarpLanes = 32;
inline constexpr int kTileWarps = kTileThreads / kWarpLanes;
inline constexpr int kCacheLine = 128;  // This is in bytes.

TW_DEVICE int lane() { return static_cast<int>(threadIdx.x % kWarpLanes); }
TW_DEVICE int warp() { return static_cast<int>(threadIdx.x / kWarpLanes); }

/// The bytes, up to a chunk's, to which all rows of a matrix are aligned if they are `pitch` elements apart.
inline int alignment_of(const MatrixRef& matrix, int64_t pitch) {
  const auto strides = static_cast<uint64_t>((matrix.batch_stride | pitch) * size_of(matrix.dtype));
  return 1 << std::countr_zero(address_of(matrix.data) | strides | kChunkBytes);
}

/// This is the limit of the kernels that keep a channel's whole filter and state in registers.
inline std::string_view filter_refusal(const Conv1dParams& conv) {
  const bool fits = conv.width <= kShortFilter && conv.state_length <= kShortFilter;
  return fits ? "" : "it takes filters and states of at most 4 entries";
}

/// What every block would otherwise work out for itself. Blocks run along the dense axis first: those in flight then
/// cover one stretch of memory, which is a tenth faster.
struct Grid {
  int tile_channels, tile_tokens;
  int64_t blocks;
  FastDivmod inner, outer;
  float sequences_per_token;
  IndexColumn offsets, read_slots, write_slots, resumes;
  int shared_bytes = 0;
  unsigned wave = 0;  ///< This many blocks run at once.
  float delay = 0;    ///< The blocks of the first wave start this many cycles apart.

  Grid(const Conv1dParams& conv, int tile_channels, int tile_tokens, bool channel_last)
      : tile_channels(tile_channels),
        tile_tokens(tile_tokens),
        sequences_per_token(static_cast<float>(conv.sequences) / static_cast<float>(greater<int64_t>(conv.tokens, 1))),
        offsets(conv.offsets),
        read_slots(conv.read_slots),
        write_slots(conv.write_slots),
        resumes(conv.has_initial_state) {
    const int64_t channel_tiles = greater<int64_t>(ceil_div(conv.channels, tile_channels), 1);
    const int64_t token_tiles = greater<int64_t>(ceil_div(conv.tokens, tile_tokens), 1);
    blocks = channel_tiles * token_tiles * (conv.offsets.data != nullptr ? 1 : conv.sequences);
    if (!why_unsupported(conv).empty()) return;
    inner = FastDivmod::of(channel_last ? channel_tiles : token_tiles);
    outer = FastDivmod::of(channel_last ? token_tiles : channel_tiles);
  }

  /// Sizes the first wave of a kernel whose registers allow `blocks_per_sm` blocks, each with `shared_bytes`.
  /// Before Hopper no kernel starts early, so the wave stays empty.
  [[nodiscard]] Grid on(const DeviceFacts& device, int blocks_per_sm, int shared_bytes, int element_bytes) const {
    constexpr float kBytesPerCycle = 24;  // A multiprocessor takes in this much while all are loading.
    Grid grid = *this;
    grid.shared_bytes = shared_bytes;
    if (device.architecture >= 90)
      grid.wave = lesser(blocks_per_sm, device.shared_bytes / shared_bytes) * device.processors;
    grid.delay = static_cast<float>(tile_channels * tile_tokens * element_bytes) /
                 (kBytesPerCycle * static_cast<float>(device.processors));
    return grid;
  }

  /// Waits for the previous kernel. Blocks of the first wave may start long before it ends, so they call `prefetch`,
  /// which is safe because L2 is coherent. They then set off one by one: together, all would load and then all filter.
  template <class Prefetch>
  TW_DEVICE void wait_and_stagger(Prefetch prefetch) const {
    const bool early = blockIdx.x < wave;
    if (early) prefetch();
    ptx::pdl_wait();
    ptx::pdl_launch_dependents();
    if (early) ptx::nanosleep_cycles(static_cast<uint32_t>(static_cast<float>(blockIdx.x) * delay));
  }

  [[nodiscard]] std::string_view why_unsupported(const Conv1dParams& conv) const {
    constexpr int64_t kMost = INT32_MAX - UINT16_MAX;  // The last tile may overhang.
    return std::max({blocks, conv.tokens, conv.channels, conv.sequences}) <= kMost ? "" : "its counts are 32-bit";
  }

  [[nodiscard]] cuda::LaunchShape launch_shape(unsigned threads = kTileThreads) const {
    return {.grid = static_cast<unsigned>(blocks), .block = threads, .shared_bytes = shared_bytes, .use_pdl = true};
  }
};

/// This block's tile.
struct BlockTile {
  uint32_t batch, channel, token;
  int channels, tokens;

  TW_DEVICE BlockTile(const Conv1dParams& conv, const Grid& grid, bool channel_last) {
    int rest = static_cast<int>(blockIdx.x);
    const int inner = grid.inner.divmod(rest);
    const int outer = grid.outer.divmod(rest);
    batch = rest;
    channel = (channel_last ? inner : outer) * grid.tile_channels;
    token = (channel_last ? outer : inner) * grid.tile_tokens;
    channels = lesser(grid.tile_channels, static_cast<int>(conv.channels - channel));
    tokens = lesser(grid.tile_tokens, static_cast<int>(conv.tokens - token));
  }

  /// The tile's first channel in x or out, at this position. Unsigned coordinates multiply in fewer instructions.
  template <class Element>
  [[nodiscard]] TW_DEVICE Element* at(const MatrixRef& matrix, int position) const {
    return element_at<Element>(matrix, batch, channel, token + position);
  }
};

/// A route whose variants are the lengths of its tiles, in tokens.
class TileRoute : public Conv1dRoute {
 public:
  [[nodiscard]] Plan plan(const Conv1dParams& conv, const DeviceFacts& device, std::string_view variant) const final {
    if (variant.empty()) return {0, best_length(conv, device)};
    int tokens = 0;
    const bool parsed = std::from_chars(variant.begin(), variant.end(), tokens).ptr == variant.end();
    if (!parsed || tokens < kShortest || tokens % granule() != 0 || tokens > longest(conv)) {
      throw std::invalid_argument("there is no tile of that many tokens");
    }
    return {0, tokens};
  }

  [[nodiscard]] std::vector<std::string> variants(const Conv1dParams& conv, const DeviceFacts& device) const final {
    const int best = best_length(conv, device);
    std::vector<std::string> names{std::to_string(best)};
    for (int tokens = kShortest; tokens <= longest(conv); tokens *= 2) {
      if (tokens != best) names.push_back(std::to_string(tokens));
    }
    return names;
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const final { return std::to_string(plan.settings<int>()); }

 protected:
  static constexpr int kShortest = 8;

  /// Lengths are multiples of this.
  [[nodiscard]] virtual int granule() const { return kShortest; }
  [[nodiscard]] virtual int longest(const Conv1dParams& conv) const = 0;
  [[nodiscard]] virtual Grid grid(const Conv1dParams& conv, int tile_tokens) const = 0;
  /// The length that suits a large problem.
  [[nodiscard]] virtual int usual_length(const Conv1dParams& conv, const DeviceFacts& device) const = 0;
  /// How many tiles a multiprocessor should have.
  [[nodiscard]] virtual int enough_tiles() const = 0;

 private:
  /// The longest tile, up to the usual one, that still gives each multiprocessor enough.
  [[nodiscard]] int best_length(const Conv1dParams& conv, const DeviceFacts& device) const {
    int tokens = usual_length(conv, device);
    while (tokens > kShortest &&
           (grid(conv, tokens).blocks < int64_t{enough_tiles()} * device.processors || tokens >= 2 * conv.tokens)) {
      tokens = round_up(tokens / 2, kShortest);
    }
    return tokens;
  }
};

}  // namespace tilewright::conv1d
