// Adding up the sums of the blocks of a cluster that split k. Each warp's sums go to one block, through its ring.
#pragma once

#include "cuda/hopper/decode.cuh"
#include "cuda/hopper/ring.cuh"
#include "cuda/ptx/opaque.cuh"

namespace tilewright::hopper {

template <Tile T>
class Gather {
 public:
  /// `shared` is where the ring starts.
  TW_DEVICE Gather(const Params& params, Seat seat, uint32_t shared)
      : params_(params),
        seat_(seat),
        shared_(shared),
        barrier_(shared + (params.stages * params.stage_bytes) + T.barriers_offset() + (2 * kMaxStages * 8)) {}

  /// Run by one thread.
  TW_DEVICE void initialise() const {
    const int owned = ceil_div(greater((T.team() * 4) - seat_.k, 0), splits());
    ptx::init_barrier(barrier_, 1);
    ptx::arrive_expecting(barrier_, owned * (splits() - 1) * warp_bytes());
    ptx::publish_barriers();
  }

  /// Returns whether this warp now holds the totals. They are added in a fixed order.
  TW_DEVICE bool run(int warp, Sums<T>& sums) const {
    const int owner = warp % splits();
    const uint32_t slots = shared_ + (warp / splits() * (splits() - 1) * warp_bytes()) + (threadIdx.x % 32 * 16);
    ptx::sync_cluster_relaxed();  // every ring is idle now
    if (owner != seat_.k) {
      send(params_.schedule.rank_of({seat_.p, seat_.q, owner}),
           slots + ((seat_.k < owner ? seat_.k : seat_.k - 1) * warp_bytes()), sums);
      return false;
    }
    ptx::wait_for_phase(barrier_, 0);
    const bool integers = !T.decodes() && !T.promotes() && params_.type == DType::i8;
    TW_NO_UNROLL
    for (int other = 0; other < splits() - 1; ++other) {
      const uint32_t slot = slots + (other * warp_bytes());
      integers ? add<int>(slot, sums) : add<float>(slot, sums);
    }
    return true;
  }

 private:
  static constexpr int kQuads = T.width / 8;

  [[nodiscard]] TW_DEVICE int splits() const { return params_.schedule.cluster_k; }
  [[nodiscard]] TW_DEVICE int warp_bytes() const { return T.warp_sum_bytes(params_.width); }
  /// Quad `i` is of row block `i % T.blocks()`, so those beyond the width in use come last.
  [[nodiscard]] TW_DEVICE bool is_used(int i) const {
    return i / T.blocks() * 8 < T.narrowest() || i / T.blocks() * 8 < params_.width;
  }

  TW_DEVICE void send(int rank, uint32_t slot, const Sums<T>& sums) const {
    const uint32_t target = ptx::address_in(rank, slot);
    const uint32_t barrier = ptx::address_in(rank, barrier_);
    TW_UNROLL
    for (int i = 0; i < T.blocks() * kQuads; ++i) {
      if (is_used(i)) ptx::send_quad(target + (i * 512), &sums[i % T.blocks()][i / T.blocks() * 4], barrier);
    }
  }

  template <class Number>
  TW_DEVICE void add(uint32_t slot, Sums<T>& sums) const {
    TW_UNROLL
    for (int i = 0; i < T.blocks() * kQuads; ++i) {
      const uint4 quad = is_used(i) ? ptx::shared_at<uint4>(slot + (i * 512)) : uint4{};
      TW_UNROLL
      for (int j = 0; j < 4; ++j) {
        uint32_t& sum = sums[i % T.blocks()][(i / T.blocks() * 4) + j];
        sum = ptx::opaque(bit_cast<uint32_t>(bit_cast<Number>(sum) + bit_cast<Number>(word_of(quad, j))));
      }
    }
  }

  const Params& params_;
  Seat seat_;
  uint32_t shared_, barrier_;
};

}  // namespace tilewright::hopper
