// The kernel that lists a grouped product's tiles for its scheduler.
#pragma once

#include "core/route.hpp"
#include "cuda/gemm/scheduler/grouped.hpp"

namespace tilewright::cuda {

struct TokenTilesParams {
  RowGroups groups;
  TokenTiles* tiles;
  int tile_rows, raster_group;
};

void list_token_tiles(const TokenTilesParams& params, const LaunchContext& context);

}  // namespace tilewright::cuda
