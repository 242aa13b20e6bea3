// What the TMA loaders share: one elected thread, this CTA's part of a multicast tile, and the bytes to expect.
// A lone thread issues an instruction only every few cycles, so `issue` must stay short.
#pragma once

#include "cuda/gemm/loader/params.hpp"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/scheduler/work_tile.hpp"
#include "cuda/ptx/tma.cuh"

namespace tilewright::cuda {

template <MmaOperand Operand>
class TmaLoaderBase {
 public:
  static constexpr int kWarps = 1, kArrivals = 1, kRegisters = 24;

  static TW_DEVICE bool takes_part() { return ptx::elect_sync(); }

  template <class Params>
  static TW_DEVICE void prefetch_descriptors(const Params& params) {
    ptx::prefetch_tensormap(&table_in(params.loaders).map);
    ptx::prefetch_tensormap(&table_in(params.loaders).edge_map);
  }

 protected:
  static constexpr bool kIsA = Operand == MmaOperand::a;

  static TW_DEVICE const TmaOperand& table_in(const LoaderParams& params) { return kIsA ? params.a : params.b; }

  /// This leaves `box_` at the tile's first k-tile of all.
  TW_DEVICE TmaLoaderBase(const LoaderParams& params, const ClusterShape& cluster, ClusterCoord coord,
                          const WorkTile& work)
      : table_(table_in(params)), im2col_(params.im2col) {
    const int tile = kIsA ? work.m_tile : work.n_tile;
    const int part = kIsA ? coord.n : coord.m;
    const int parts = kIsA ? cluster.n : cluster.m;
    const auto along = [&](int Coordinates::* axis) {
      return (tile * table_.per_tile.*axis) + (part * table_.per_part.*axis) + (work.batch * table_.per_batch.*axis);
    };
    box_ = {along(&Coordinates::x), along(&Coordinates::y), along(&Coordinates::z), along(&Coordinates::w)};
    map_ = box_.y < table_.edge_y ? &table_.map : &table_.edge_map;
    box_.y = lesser(box_.y, table_.edge_y);
    offset_ = table_.offset + (part * table_.part_pitch);
    if (parts > 1) multicast_mask_ = kIsA ? cluster.sharers_of_a(coord) : cluster.sharers_of_b(coord);
    // The barrier counts the other CTAs' parts too.
    TW_NO_UNROLL
    for (int left = parts, y = tile * table_.per_tile.y; left > 0; --left, y += table_.per_part.y) {
      bytes_ += y < table_.edge_y ? table_.part_bytes : table_.edge_bytes;
    }
  }

  /// Moves the box to the work's first k-tile within its filter tap, and returns that tap.
  TW_DEVICE int seek(const WorkTile& work) {
    int tap = work.k_tile_begin;
    const int within = im2col_.k_tiles_per_tap.divmod(tap);
    left_in_tap_ = static_cast<int>(im2col_.k_tiles_per_tap.value) - within;
    box_.x += within * table_.per_k_tile.x;
    box_.y += work.k_tile_begin * table_.per_k_tile.y;
    return tap;
  }

  /// Moves the box to the next k-tile, and returns whether that starts a new filter tap.
  TW_DEVICE bool advance() {
    box_.x += table_.per_k_tile.x;
    box_.y += table_.per_k_tile.y;
    if (--left_in_tap_ != 0) return false;
    left_in_tap_ = static_cast<int>(im2col_.k_tiles_per_tap.value);
    box_.x -= left_in_tap_ * table_.per_k_tile.x;
    return true;
  }

  /// Makes this loader's arrival, and returns where its first box goes.
  [[nodiscard]] TW_DEVICE ptx::TmaDst arrive(Stage stage) const {
    ptx::mbarrier_arrive_expect_tx(stage.full_barrier, bytes_);
    return {stage.data + offset_, stage.full_barrier, multicast_mask_};
  }

  const TmaOperand& table_;
  const Im2colParams& im2col_;
  const TensorMap* map_;
  int4 box_;
  int bytes_ = 0;  ///< The full barrier expects this many for each k-tile.

 private:
  int offset_;
  int left_in_tap_ = 0;
  uint16_t multicast_mask_ = 0;
};

}  // namespace tilewright::cuda
