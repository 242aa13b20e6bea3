// How the prefill kernels cut x into tiles.
#pragma once

#include <algorithm>
#include <charconv>
#include <stdexcept>

#include "cuda/divisor.hpp"
#include "cuda/launch.hpp"
#include "cuda/routes.hpp"

namespace tilewright::conv1d {

inline constexpr int kTileThreads = 128;
inline constexpr int kShortFilter = 4;

/// For the kernels that keep a channel's whole filter and state in registers.
inline std::string_view filter_refusal(const Conv1dParams& conv) {
  const bool fits =
      conv.width <= kShortFilter && conv.state_length <= kShortFilter && conv.ring_positions.data == nullptr;
  return fits ? "" : "it takes filters and linear states of at most 4 entries";
}

/// One of the caller's index arrays, in the form that is cheapest to load.
struct IndexColumn {
  const char* data;
  int bytes;  ///< of an element; 0 if the array is absent
  int64_t step;

  explicit IndexColumn(const IndexRef& indices)
      : data(static_cast<const char*>(indices.data)),
        bytes(data == nullptr ? 0 : size_of(indices.dtype)),
        step(indices.stride * bytes) {}
};

/// What every block would otherwise work out for itself. Blocks run along the dense axis first: those in flight then
/// cover one stretch of memory, which is a tenth faster.
struct Grid {
  int tile_channels, tile_tokens;
  bool channel_last;
  int64_t blocks;
  Divisor inner, outer;
  float sequences_per_token;
  IndexColumn offsets, read_slots, write_slots, resumes;
  unsigned wave = 0;  ///< blocks that run at once

  Grid(const Conv1dParams& conv, int tile_channels, int tile_tokens, bool channel_last)
      : tile_channels(tile_channels),
        tile_tokens(tile_tokens),
        channel_last(channel_last),
        sequences_per_token(static_cast<float>(conv.sequences) / static_cast<float>(greater<int64_t>(conv.tokens, 1))),
        offsets(conv.offsets),
        read_slots(conv.read_slots),
        write_slots(conv.write_slots),
        resumes(conv.has_initial_state) {
    const int64_t channel_tiles = greater<int64_t>(ceil_div(conv.channels, tile_channels), 1);
    const int64_t token_tiles = greater<int64_t>(ceil_div(conv.tokens, tile_tokens), 1);
    blocks = channel_tiles * token_tiles * (conv.offsets.data != nullptr ? 1 : conv.sequences);
    if (!refusal(conv).empty()) return;
    inner = Divisor::of(channel_last ? channel_tiles : token_tiles);
    outer = Divisor::of(channel_last ? token_tiles : channel_tiles);
  }

  [[nodiscard]] Grid with_residents(int residents, const DeviceFacts& device) const {
    Grid grid = *this;
    grid.wave = residents * device.processors;
    return grid;
  }

  [[nodiscard]] std::string_view refusal(const Conv1dParams& conv) const {
    constexpr int64_t kMost = INT32_MAX - UINT16_MAX;  // tiles overhang
    return std::max({blocks, conv.tokens, conv.channels, conv.sequences}) <= kMost ? "" : "its counts are 32-bit";
  }

  [[nodiscard]] cuda::LaunchShape launch_shape(int shared_bytes) const {
    return {
        .grid = static_cast<unsigned>(blocks), .block = kTileThreads, .shared_bytes = shared_bytes, .overlaps = true};
  }
};

/// This block's tile.
struct Tile {
  int batch, channel, token;
  int channels, tokens;

  TW_DEVICE Tile(const Conv1dParams& conv, const Grid& grid, unsigned block = blockIdx.x)
      : batch(static_cast<int>(block)) {
    const int inner = grid.inner.take(batch);
    const int outer = grid.outer.take(batch);
    channel = (grid.channel_last ? inner : outer) * grid.tile_channels;
    token = (grid.channel_last ? outer : inner) * grid.tile_tokens;
    channels = lesser(grid.tile_channels, static_cast<int>(conv.channels) - channel);
    tokens = lesser(grid.tile_tokens, static_cast<int>(conv.tokens) - token);
  }
};

/// A route whose variants are the lengths of its tiles, in multiples of 8 tokens.
class TileRoute : public Conv1dRoute {
 public:
  [[nodiscard]] Plan plan(const Conv1dParams& conv, const DeviceFacts& device, std::string_view variant) const final {
    if (variant.empty()) return {.choices = {best_length(conv, device)}};
    int tokens = 0;
    const bool parsed = std::from_chars(variant.begin(), variant.end(), tokens).ptr == variant.end();
    if (!parsed || tokens <= 0 || tokens % kShortest != 0 || tokens > longest(conv)) {
      throw std::invalid_argument("there is no tile of that many tokens");
    }
    return {.choices = {tokens}};
  }

  [[nodiscard]] std::vector<std::string> variants(const Conv1dParams& conv, const DeviceFacts& device) const final {
    const int best = best_length(conv, device);
    std::vector<std::string> names{std::to_string(best)};
    for (int tokens = kShortest; tokens <= longest(conv); tokens *= 2) {
      if (tokens != best) names.push_back(std::to_string(tokens));
    }
    return names;
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const final { return std::to_string(plan.choices[0]); }

 protected:
  static constexpr int kShortest = 8;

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
