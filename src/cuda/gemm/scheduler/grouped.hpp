// The persistent scheduler for rows in groups, each of which meets its own expert. Only the device knows their sizes,
// so a small kernel first lists the tiles of tokens, and a CTA finds any tile in one load. It is plain C++, so that
// tests can run it on the host.
#pragma once

#include "cuda/gemm/scheduler/persistent.hpp"

namespace tilewright::cuda {

/// A raster group is a few tiles of one expert's tokens. They are walked together across that expert's weight.
struct alignas(16) TokenTile {
  uint16_t expert;
  uint16_t group_tiles;        ///< The raster group has this many tiles.
  int32_t first_in_group;      ///< This is the index of its first.
  int32_t first_row, end_row;  ///< Its rows start at the first. The expert's end at the second.
};

/// The number of tiles, and then each of them.
struct TokenTiles {
  alignas(16) int32_t count;

  [[nodiscard]] TW_FN TokenTile* list() { return reinterpret_cast<TokenTile*>(this + 1); }
  [[nodiscard]] TW_FN const TokenTile* list() const { return reinterpret_cast<const TokenTile*>(this + 1); }

  /// No offsets make more tiles than this.
  static TW_FN int64_t most(int64_t rows, int64_t experts, int tile_rows) {
    return (rows / tile_rows) + lesser(experts, rows);
  }

  /// Writes one expert's tiles from index `first` on, in raster groups of equal size, give or take one.
  TW_FN void write(int expert, int first, int first_row, int end_row, int tile_rows, int raster_group) {
    const int tiles = ceil_div(end_row - first_row, tile_rows);
    const int each = tiles > 0 ? ceil_div(tiles, ceil_div(tiles, raster_group)) : 1;
    for (int group = 0; group < tiles; group += each) {
      const int size = lesser(each, tiles - group);
      const TokenTile tile{static_cast<uint16_t>(expert), static_cast<uint16_t>(size), first + group,
                           first_row + (group * tile_rows), end_row};
      for (int i = 0; i < size; ++i) list()[first + group + i] = tile;
    }
  }
};

/// It takes no splits. A cluster lies along the weight, so its CTAs share one tile of tokens. Along the tokens' axis a
/// tile's index is its first row, since groups start anywhere.
template <bool TokensAlongN>
class GroupedScheduler {
 public:
  using Params = PersistentScheduler::Params;
  static constexpr bool kReadsDeviceData = true;

  TW_FN GroupedScheduler(const Params& params, const ClusterShape& cluster, ClusterCoord coord, int cluster_index,
                         int tile_m)
      : params_(params),
        cluster_(cluster),
        coord_(TokensAlongN ? coord.m : coord.n),
        index_(cluster_index),
        tiles_(params.token_tiles->count * static_cast<int>(params.weight_tiles.value)),
        tile_m_(tile_m) {}

  [[nodiscard]] TW_FN bool has_work() const { return index_ < tiles_; }
  [[nodiscard]] TW_FN bool has_next() const { return index_ + params_.clusters < tiles_; }
  TW_FN void advance() { index_ += params_.clusters; }
  [[nodiscard]] TW_FN bool is_among_first(int limit) const { return index_ < limit * params_.clusters; }

  [[nodiscard]] TW_FN WorkTile work() const {
    int any_in_group = index_;
    params_.weight_tiles.divmod(any_in_group);
    const TokenTile group = params_.token_tiles->list()[any_in_group];
    const auto within =
        static_cast<uint32_t>(index_ - (group.first_in_group * static_cast<int>(params_.weight_tiles.value)));
    const int weight_tile =
        (static_cast<int>(within / group.group_tiles) * (TokensAlongN ? cluster_.m : cluster_.n)) + coord_;
    const int row =
        group.first_row + (static_cast<int>(within % group.group_tiles) * (TokensAlongN ? params_.tile_n : tile_m_));
    return {.m_tile = TokensAlongN ? weight_tile : row,
            .n_tile = TokensAlongN ? row : weight_tile,
            .m_begin = TokensAlongN ? weight_tile * tile_m_ : row,
            .n_begin = TokensAlongN ? row : weight_tile * params_.tile_n,
            .m_end = TokensAlongN ? params_.m : group.end_row,
            .n_end = TokensAlongN ? group.end_row : params_.n,
            .batch = group.expert,
            .out_batch = 0,
            .k_tile_begin = 0,
            .k_tiles = params_.k_tiles_each};
  }

 private:
  const Params& params_;
  const ClusterShape& cluster_;
  int coord_;
  int index_, tiles_;
  int tile_m_;
};

}  // namespace tilewright::cuda
