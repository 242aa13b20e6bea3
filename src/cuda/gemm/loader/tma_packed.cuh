// The loader of packed weights. Beside the codes it brings the words of the k-tile's affine groups, if there are any.
#pragma once

#include "cuda/gemm/loader/tma_tiled.cuh"

namespace tilewright::cuda {

// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): a loader is only ever called as its own type.
class TmaPackedLoader : public TmaTiledLoader<MmaOperand::a> {
  using Codes = TmaTiledLoader<MmaOperand::a>;

 public:
  static TW_DEVICE void prefetch_descriptors(const auto& params) {
    Codes::prefetch_descriptors(params);
    if (params.loaders.group_words.bytes != 0) ptx::prefetch_tensormap(&params.loaders.group_words.map);
  }

  TW_DEVICE TmaPackedLoader(const auto& params, ClusterCoord coord, const WorkTile& work)
      : Codes(params, coord, work),
        words_(params.loaders.group_words),
        row_block_(work.m_tile * table_.per_tile.z),
        k_(work.k_tile_begin * words_.tile_k) {
    bytes_ += words_.bytes;
  }

  TW_DEVICE void prefetch(const WorkTile& work) const {
    Codes::prefetch(work);
    if (words_.bytes == 0) return;
    TW_NO_UNROLL
    for (int k_tile = 0; k_tile < lesser(work.k_tiles, table_.prefetch_k_tiles); ++k_tile) {
      ptx::tma_prefetch(&words_.map, box_at(k_ + (k_tile * words_.tile_k)), table_.policy);
    }
  }

  /// The words are few, so each CTA loads its own and none is multicast.
  TW_DEVICE void issue(Stage stage) {
    Codes::issue(stage);
    if (words_.bytes == 0) return;
    ptx::tma_load(&words_.map, box_at(k_), {stage.data + words_.offset, stage.full_barrier, 0}, table_.policy);
    k_ += words_.tile_k;
  }

 private:
  [[nodiscard]] TW_DEVICE int4 box_at(int k) const { return {0, k >> words_.span_shift, row_block_, box_.w}; }

  const GroupWordsOperand& words_;
  int row_block_, k_;
};
// NOLINTEND(bugprone-derived-method-shadowing-base-method)

}  // namespace tilewright::cuda
