// A thread's two passes over its run in the route "slabs". The second walks backwards, to start with what is nearest.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/shared.cuh"
#include "kernels/group_norm/runs.hpp"

namespace tilewright::moments {

/// A thread has this many chunks of shared memory.
inline constexpr int kRingSlots = 24;

/// Chunks pass through the thread's own ring of slots, so many are in flight and no barrier is needed. The first pass
/// leaves the run's end there, and so a short run is read only once.
template <DType Type>
class ChunkPasses {
 public:
  using Vector = ChunkOf<Type>;
  static constexpr int kCount = Vector::kCount, kBlocksPerSm = 1;

  TW_DEVICE ChunkPasses(const GroupNormProblem& problem, const Run& run, int pixel_step, uint32_t ring)
      : problem_(problem),
        run_(run),
        pixel_step_(pixel_step),
        first_slot_(ring + (threadIdx.x * kChunkBytes)),
        slot_step_(blockDim.x * kChunkBytes) {}

  TW_DEVICE void start_first_pass(bool is_only_read) const { is_only_read ? fill<1, true>(0) : fill<1, false>(0); }

  /// This is for a launch that did not run the first pass.
  TW_DEVICE void start_second_pass() const { fill<-1, true>(run_.length - 1); }

  /// Stores the moments of each `per_part` places, a power of two, `step` apart. The places of a part share a shift, so
  /// their sums simply add.
  TW_DEVICE void sum(int per_part, Moments* target, int step) const {
    constexpr int kFirst = 4;
    ptx::cp_async_wait_group<kRingSlots - kFirst>();
    Array<Chunk, kFirst> first;
    TW_UNROLL
    for (int i = 0; i < kFirst; ++i) first[i] = read(slot_of(0) + (lesser(i, run_.length - 1) * slot_step_));
    Array<ShiftedSums, kCount> sums = empty_sums(mean_of<Vector>(first), run_.length);
    TW_UNROLL
    for (int j = 1; j < kCount; ++j) sums[j].shift = (j & (per_part - 1)) == 0 ? sums[j].shift : sums[j - 1].shift;
    walk<1>(0, [&](Chunk chunk) { add_vector(sums, Vector::widen(chunk)); });
    TW_UNROLL
    for (int j = 0; j < kCount; ++j) {
      if (((j + 1) & (per_part - 1)) == 0) {
        *target = sums[j].moments();
        target += step;
      } else if (j + 1 < kCount) {
        sums[j + 1].count += sums[j].count;
        sums[j + 1].sum += sums[j].sum;
        sums[j + 1].squares += sums[j].squares;
      }
    }
  }

  /// SiLU is the usual activation, and has a loop with no branch.
  TW_DEVICE void normalize(const RunTerms<kCount>& terms) const {
    Item* target = place_in(problem_.out, run_.length - 1);
    const int64_t step = pixel_step_ * problem_.out.row_stride;
    const auto walk_with = [&](Activation activation) {
      walk<-1>(run_.length - 1, [&](Chunk chunk) {
        store_words(target, encode<Type>(terms.apply(Vector::widen(chunk), activation)));
        target -= step;
      });
    };
    problem_.activation == Activation::silu ? walk_with(Activation::silu) : walk_with(problem_.activation);
  }

 private:
  using Item = Bits<size_of(Type)>;

  [[nodiscard]] TW_DEVICE Item* place_in(const MatrixRef& matrix, int vector) const {
    return static_cast<Item*>(matrix.data) +
           offset_of(matrix, run_.image, run_.pixel + (vector * pixel_step_), run_.channel);
  }

  [[nodiscard]] TW_DEVICE uint32_t slot_of(unsigned vector) const {
    return first_slot_ + (vector % kRingSlots * slot_step_);
  }

  [[nodiscard]] TW_DEVICE uint32_t next_slot(uint32_t slot, int direction) const {
    const uint32_t last_slot = slot_of(kRingSlots - 1);
    if (direction > 0) return slot == last_slot ? first_slot_ : slot + slot_step_;
    return slot == first_slot_ ? last_slot : slot - slot_step_;
  }

  static TW_DEVICE Chunk read(uint32_t slot) { return bit_cast<Chunk>(ptx::shared_at<uint4>(slot)); }

  /// A vector outside the run makes an empty group, so that every wait leaves the same number in flight.
  template <bool IsLastRead>
  static TW_DEVICE void request(bool exists, uint32_t slot, const Item* source) {
    if (exists) IsLastRead ? ptx::cp_async_once(slot, source) : ptx::cp_async_16(slot, source, kChunkBytes);
    ptx::cp_async_commit_group();
  }

  template <int Direction, bool IsLastRead>
  TW_DEVICE void fill(int first) const {
    const int64_t step = Direction * pixel_step_ * problem_.x.row_stride;
    const Item* source = place_in(problem_.x, first);
    uint32_t slot = slot_of(first);
#pragma unroll 4
    for (int i = 0; i < kRingSlots; ++i, source += step, slot = next_slot(slot, Direction))
      request<IsLastRead>(i < run_.length, slot, source);
  }

  /// Each slot that has been read is given the vector that is a whole ring further on.
  template <int Direction>
  TW_DEVICE void walk(int first, auto visit) const {
    const int64_t step = Direction * pixel_step_ * problem_.x.row_stride;
    const Item* source = place_in(problem_.x, first) + (kRingSlots * step);
    uint32_t slot = slot_of(first);
    TW_NO_UNROLL
    for (int left = run_.length; left > 0; --left, source += step, slot = next_slot(slot, Direction)) {
      ptx::cp_async_wait_group<kRingSlots - 1>();
      visit(read(slot));
      request<(Direction < 0)>(left > kRingSlots, slot, source);
    }
  }

  const GroupNormProblem& problem_;
  Run run_;
  int pixel_step_;
  uint32_t first_slot_, slot_step_;
};

/// These take any strides, and find x in the cache the second time.
template <DType Type>
class ElementPasses {
 public:
  static constexpr int kCount = 1, kBlocksPerSm = 2;

  TW_DEVICE ElementPasses(const GroupNormProblem& problem, const Run& run, int pixel_step, uint32_t /*ring*/)
      : problem_(problem), run_(run), pixel_step_(pixel_step) {}

  TW_DEVICE void start_first_pass(bool /*is_only_read*/) const {}
  TW_DEVICE void start_second_pass() const {}

  TW_DEVICE void sum(int /*per_part*/, Moments* target, int /*step*/) const {
    *target = sum_run<Typed, kInFlight>(problem_.x, run_, pixel_step_)[0].moments();
  }

  TW_DEVICE void normalize(const RunTerms<1>& terms) const {
    Run backwards = run_;
    backwards.pixel += (run_.length - 1) * pixel_step_;
    normalize_run<Typed, kInFlight>(problem_, backwards, -pixel_step_, terms);
  }

 private:
  static constexpr int kInFlight = 12;

  /// With a known type, no load waits for a branch.
  struct Typed : Element {
    static TW_FN Raw load(MatrixRef x, int64_t offset) { return load_float(x.data, Type, offset); }
    static TW_FN void store(MatrixRef out, int64_t offset, Array<float, 1> values) {
      store_float(out.data, Type, offset, values[0]);
    }
  };

  const GroupNormProblem& problem_;
  Run run_;
  int pixel_step_;
};

}  // namespace tilewright::moments
