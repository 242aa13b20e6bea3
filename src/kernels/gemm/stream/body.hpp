// The `stream` GEMM body, for a few tokens. The weights take the MMA's wide side, and go from memory straight to
// registers. Waves take turns along k, and meet only at the end, to add their sums in a fixed order.
#pragma once

#include "kernels/gemm/stream/epilogue.hpp"
#include "kernels/gemm/stream/mainloop.hpp"

namespace tilewright::stream {

/// A wave multiplies `Fragments` times 16 weight rows by `Tokens` tokens.
template <class GpuType, class MmaOp, class Loader, int Tokens, int Fragments>
struct Parts {
  using Gpu = GpuType;
  using Op = MmaOp;
  using WLoader = Loader;
  TW_STATIC int kTokens = Tokens, kFragments = Fragments;
};

/// `shared` has room for `waves * kTokens * sums_pitch(kFragments)` floats.
template <class Parts>
TW_DEVICE void body(const TW_THREAD Params& params, ThreadId id, TW_SHARED float* shared) {
  using Gpu = typename Parts::Gpu;
  constexpr int kLanes = Parts::Op::kLanes;
  // Blocks that read the same weights are neighbours, so that they meet in L2.
  auto batch = static_cast<int>(id.block);
  const int row_tile = params.row_tiles.divmod(batch);
  const int col_tile = params.col_tiles.divmod(batch);
  const int wave = Gpu::uniform(static_cast<int>(id.local / kLanes));
  const int team = wave / params.k_waves;
  const bool sums_slots = params.pairs.sums_slots();

  if (!params.knows_rows_early) {
    if (params.pairs.routing.slots > 0) Gpu::prefetch(params.pairs.routing.ids.data);
    Gpu::wait_then_release();
  }
  const Rows rows =
      find_rows(params, batch, sums_slots ? (row_tile * params.pairs.routing.slots) + team : row_tile, Parts::kTokens);
  if (rows.count <= 0 && !sums_slots) return Gpu::wait_then_release();
  const LaneCoord coord{static_cast<int>(id.local % kLanes), greater(rows.weight, 0),
                        ((col_tile * params.row_waves) + (sums_slots ? 0 : team)) * Parts::kFragments * kFragmentRows};
  Mainloop<Parts> mainloop(params, coord, wave - (team * params.k_waves));
  if (rows.count > 0) mainloop.prefetch(params);
  Epilogue<Parts>::prefetch(params, coord);
  Gpu::wait_then_release();

  if (rows.count > 0) mainloop.run(params, rows);
  mainloop.store(shared + (wave * Parts::kTokens * sums_pitch(Parts::kFragments)));
  if (sums_slots) {
    const SlotsEpilogue<Parts> epilogue(params, rows, coord, row_tile);
    Gpu::barrier();
    epilogue.finish(params, wave, shared);
  } else {
    const Epilogue<Parts> epilogue(params, rows, col_tile, static_cast<int>(id.local));
    Gpu::barrier();
    epilogue.finish(params, rows, static_cast<int>(id.local), shared);
  }
}

}  // namespace tilewright::stream
