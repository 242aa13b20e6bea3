// Finding the expert of a row, or of a tile of rows, from offsets that lie on the device.
#pragma once

#include "kernels/common/operands.hpp"

namespace tilewright {

/// Group e starts at row tile offsets[e] / tile_rows + e, which leaves room for its partial last tile. So this many
/// row tiles serve any offsets, with no scan over the groups.
TW_FN int64_t group_tile_count(RowGroups groups, int64_t m, int tile_rows) { return (m / tile_rows) + groups.count; }

struct GroupTile {
  int32_t expert;
  int32_t first_row;
  int32_t end_row;  ///< The group ends here. A surplus tile has `first_row >= end_row`.
};

TW_FN GroupTile find_group_tile(RowGroups groups, uint32_t row_tile, uint32_t tile_rows) {
  uint32_t low = 0;
  for (auto high = static_cast<uint32_t>(groups.count); high - low > 1;) {
    const uint32_t middle = (low + high) / 2;
    if ((static_cast<uint32_t>(groups.offsets[middle]) / tile_rows) + middle <= row_tile) {
      low = middle;
    } else {
      high = middle;
    }
  }
  const int32_t begin = groups.offsets[low];
  const int32_t end = groups.offsets[low + 1];
  const int64_t within = int64_t{row_tile} - low - (static_cast<uint32_t>(begin) / tile_rows);
  const int64_t first = within < 0 ? end : lesser<int64_t>(begin + (within * tile_rows), end);
  return {static_cast<int32_t>(low), static_cast<int32_t>(first), end};
}

TW_FN bool is_in_a_group(RowGroups groups, int64_t row) {
  return row >= groups.offsets[0] && row < groups.offsets[groups.count];
}

/// The row must be in a group.
TW_FN int32_t group_of_row(RowGroups groups, int64_t row) {
  int32_t low = 0;
  for (int32_t high = groups.count; high - low > 1;) {
    const int32_t middle = (low + high) / 2;
    if (groups.offsets[middle] <= row) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace tilewright
