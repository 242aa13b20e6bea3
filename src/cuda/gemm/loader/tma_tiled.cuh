// The producers: one thread for each operand, which fills its part of the ring by TMA.
// A lone thread issues an instruction every few cycles, so the loop over steps must stay short.
#pragma once

#include "cuda/gemm/pipeline.cuh"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/ptx/tma.cuh"

namespace tilewright::hopper {

/// The coordinates of one operand's box, from step to step.
class TmaCoordIterator {
 public:
  TW_DEVICE TmaCoordIterator(const OperandLoad& load, const Im2colParams& taps, int tile, int slice,
                             const WorkTile& work)
      : load_(load), taps_(taps), step_x_(load.per_step.x), step_y_(load.per_step.y) {
    const auto along = [&](int Coordinates::* axis) {
      return (tile * load.per_tile.*axis) + (slice * load.per_slice.*axis) + (work.batch * load.per_batch.*axis);
    };
    at_ = {along(&Coordinates::x), along(&Coordinates::y), along(&Coordinates::z), along(&Coordinates::w)};
    at_edge_ = at_.y >= load.edge_y;
    at_.y = lesser(at_.y, load.edge_y);
    if (load.pixels) {
      at_.w = at_.y;
      at_.y = (taps.out_width.divmod(at_.w) * taps.stride_w) - taps.pad_left;
      at_.z = (taps.out_height.divmod(at_.w) * taps.stride_h) - taps.pad_top;
    }
    int tap = work.first_step;
    const int step = taps.tap_steps.divmod(tap);
    left_in_tap_ = static_cast<int>(taps.tap_steps.value) - step;
    at_ = {at_.x + (step * step_x_), at_.y + (step * step_y_), at_.z + (tap * load.z_per_tap), at_.w};
    tap_x_ = taps.filter_width.divmod(tap);
    shift_ = (tap_x_ * taps.dilation_w) + ((tap * taps.dilation_h) << 16);
  }

  [[nodiscard]] TW_DEVICE const TensorMap* map() const { return &load_.map + (at_edge_ ? 1 : 0); }
  [[nodiscard]] TW_DEVICE int4 box() const { return at_; }
  /// The filter tap's offset in pixels: rightwards in the low half, and downwards in the high half.
  [[nodiscard]] TW_DEVICE uint32_t shift() const { return shift_; }

  TW_DEVICE void advance() {
    at_.x += step_x_;
    at_.y += step_y_;
    if (--left_in_tap_ != 0) return;
    left_in_tap_ = static_cast<int>(taps_.tap_steps.value);
    at_.x -= left_in_tap_ * step_x_;
    at_.z += load_.z_per_tap;
    shift_ += taps_.dilation_w;
    if (++tap_x_ != static_cast<int>(taps_.filter_width.value)) return;
    tap_x_ = 0;
    shift_ = (shift_ & 0xFFFF0000U) + (taps_.dilation_h << 16);
  }

 private:
  const OperandLoad& load_;
  const Im2colParams& taps_;
  int step_x_, step_y_;
  int4 at_;
  int left_in_tap_, tap_x_;
  uint32_t shift_;
  bool at_edge_;
};

class Producer {
 public:
  /// `operand` is 0 for P and 1 for Q.
  TW_DEVICE Producer(const Params& params, Pipeline pipeline, ClusterCoord cluster_coord, int operand)
      : params_(params),
        load_(params.loads[operand]),
        pipeline_(pipeline),
        cluster_coord_(cluster_coord),
        is_p_(operand == 0) {
    const Schedule& schedule = params.schedule;
    const uint32_t along_q =
        (1U << schedule.rank_of({cluster_coord.p, 0, cluster_coord.k})) * ((1U << schedule.cluster_p) + 1);
    const uint32_t along_p = ((1U << schedule.cluster_p) - 1)
                             << schedule.rank_of({0, cluster_coord.q, cluster_coord.k});
    if (slices() > 1) peers_ = is_p_ ? along_q : along_p;
  }

  TW_DEVICE void run() {
    const Schedule& schedule = params_.schedule;
    const int first = static_cast<int>(ptx::clusterid_x());
    for (int unit = first; unit < schedule.units; unit += schedule.clusters) {
      const WorkTile work = schedule.work_of(unit, cluster_coord_);
      const int tile = is_p_ ? work.p : work.q;
      const TmaCoordIterator walker(load_, params_.taps, tile, slice(), work);
      bytes_ = bytes_of(tile);
      const int admit_at =
          unit + schedule.clusters < schedule.units ? 0 : lesser(params_.pdl_trigger_distance + 1, work.steps);
      if (unit == first) {
        const int turn = is_p_ ? work.q >> (schedule.cluster_q / 2) : work.p >> (schedule.cluster_p / 2);
        prefetch(walker, turn & (load_.prefetch_stride - 1), lesser(work.steps, load_.prefetch_steps));
        ptx::pdl_wait();
      }
      load_steps(walker, work.steps, admit_at);
    }
    if (!schedule.multicasts()) return;
    // A release that reaches a block which has exited is a fault, so wait for the peers' last ones.
    TW_NO_UNROLL
    for (int stage = 0; stage < params_.stages; ++stage, pipeline_.advance()) pipeline_.producer_acquire();
  }

 private:
  [[nodiscard]] TW_DEVICE int slice() const { return is_p_ ? cluster_coord_.q : cluster_coord_.p; }
  [[nodiscard]] TW_DEVICE int slices() const { return is_p_ ? params_.schedule.cluster_q : params_.schedule.cluster_p; }

  [[nodiscard]] TW_DEVICE int bytes_of(int tile) const {
    int bytes = 0;
    TW_NO_UNROLL
    for (int left = slices(), y = tile * load_.per_tile.y; left > 0; --left, y += load_.per_slice.y)
      bytes += y < load_.edge_y ? load_.slice_bytes : load_.edge_bytes;
    return bytes;
  }

  /// L2 is coherent, so this is safe even while the previous kernel is still writing the operand.
  TW_DEVICE void prefetch(const TmaCoordIterator& walker, int step, int steps) const {
    TW_NO_UNROLL
    for (; step < steps; step += load_.prefetch_stride) {
      int4 at = walker.box();
      at.x += step * load_.per_step.x;
      at.y += step * load_.per_step.y;
      TW_NO_UNROLL
      for (int box = 0; box < load_.boxes; ++box, at.x += 64) ptx::tma_prefetch(walker.map(), at, load_.policy);
    }
  }

  TW_DEVICE void load_steps(const TmaCoordIterator& walker, int steps, int admit_at) {
    const int boxes = load_.boxes;
    const int box_pitch = load_.box_pitch;
    const uint64_t policy = load_.policy;
    const void* const map = walker.map();
    const auto load_boxes = [&](const TmaCoordIterator& now, ptx::TmaDst to) {
      int4 at = now.box();
      TW_NO_UNROLL
      for (int box = 0; box < boxes; ++box, at.x += 64, to.address += box_pitch) ptx::tma_load(map, at, to, policy);
    };
    const auto tma_load = [&](const TmaCoordIterator& now, ptx::TmaDst to) {
      ptx::tma_load(map, now.box(), to, policy);
    };
    const auto tma_load_im2col = [&](const TmaCoordIterator& now, ptx::TmaDst to) {
      ptx::tma_load_im2col(map, now.box(), now.shift() & 0xFFFFU, now.shift() >> 16, to);
    };
    if (load_.pixels) {
      repeat(walker, steps, admit_at, tma_load_im2col);
    } else if (boxes == 1) {
      repeat(walker, steps, admit_at, tma_load);
    } else {
      repeat(walker, steps, admit_at, load_boxes);
    }
  }

  template <class Load>
  TW_DEVICE void repeat(TmaCoordIterator walker, int steps, int admit_at, Load load) {
    const int offset = load_.offset + (slice() * load_.slice_pitch);
    TW_NO_UNROLL
    for (int left = steps; left > 0; --left) {
      if (left == admit_at) ptx::pdl_launch_dependents();
      pipeline_.producer_acquire();
      ptx::mbarrier_arrive_expect_tx(pipeline_.full_barrier(), bytes_);
      load(walker, {pipeline_.data() + offset, pipeline_.full_barrier(), peers_});
      walker.advance();
      pipeline_.advance();
    }
  }

  const Params& params_;
  const OperandLoad& load_;
  Pipeline pipeline_;
  ClusterCoord cluster_coord_;
  bool is_p_;
  uint16_t peers_ = 0;
  int bytes_ = 0;  ///< that a step of the current tile brings
};

}  // namespace tilewright::hopper
