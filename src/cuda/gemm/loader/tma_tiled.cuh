// The loader of operands whose tiles are boxes of a tensor map: matrices, packed weights and convolutions' filters.
#pragma once

#include "cuda/gemm/loader/tma.cuh"

namespace tilewright::cuda {

template <MmaOperand Operand>
class TmaTiledLoader : public TmaLoaderBase<Operand> {
  using Base = TmaLoaderBase<Operand>;

 protected:
  using Base::box_, Base::map_, Base::table_;

 public:
  template <class Params>
  TW_DEVICE TmaTiledLoader(const Params& params, ClusterCoord coord, const WorkTile& work)
      : Base(params.loaders, params.cluster, coord, work), cluster_(params.cluster) {
    box_.z += Base::seek(work) * table_.z_per_tap;
  }

  /// L2 is coherent, so this is safe even while the previous kernel is still writing the operand. It covers only a
  /// kernel's first k-tiles: running ahead of the pipeline all along makes many shapes slower, and none much faster.
  TW_DEVICE void prefetch(const WorkTile& work) const {
    const int turn = Base::kIsA ? work.n_tile >> (cluster_.n / 2) : work.m_tile >> (cluster_.m / 2);
    const int end = lesser(work.k_tiles, table_.prefetch_k_tiles);
    TW_NO_UNROLL
    for (int k_tile = turn & (table_.prefetch_stride - 1); k_tile < end; k_tile += table_.prefetch_stride) {
      int4 box = box_;
      box.x += k_tile * table_.per_k_tile.x;
      box.y += k_tile * table_.per_k_tile.y;
      TW_NO_UNROLL
      for (int left = table_.boxes; left > 0; --left, box.x += table_.per_box.x, box.y += table_.per_box.y)
        ptx::tma_prefetch(map_, box, table_.policy);
    }
  }

  TW_DEVICE void issue(Stage stage) {
    ptx::TmaDst to = Base::arrive(stage);
    int4 box = box_;
    int left = table_.boxes;
    TW_NO_UNROLL
    do {
      ptx::tma_load(map_, box, to, table_.policy);
      box.x += table_.per_box.x;
      box.y += table_.per_box.y;
      to.address += table_.box_pitch;
    } while (--left != 0);
    if (Base::advance()) box_.z += table_.z_per_tap;
  }

 private:
  const ClusterShape& cluster_;
};

}  // namespace tilewright::cuda
