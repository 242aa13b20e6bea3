// One operand's way from global memory, an element at a time, through shared memory to MMA fragments.
#pragma once

#include "cuda/gemm/indexed/tables.cuh"
#include "cuda/gemm/split_pair.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma_sync.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/ptx/predicated.cuh"
#include "cuda/ptx/shared.cuh"

namespace tilewright::cuda::indexed {

/// Lanes follow the axis that is dense in global memory, and each thread takes a run of the other one. That run is
/// dense in shared memory, so it is stored in whole chunks. fp32 is split into `Parts` of bf16, or first rounded to
/// TF32 if those are two.
template <Tile T, int Parts, bool IsWeight>
class OperandTile {
 public:
  static constexpr int kRows = IsWeight ? T.n : T.m;
  static constexpr int kBytes = Parts * T.part_bytes(kRows);

  /// The first row and k are those of the warp's fragments.
  TW_DEVICE OperandTile(const Operand& operand, int64_t offset, Table<Entry> rows, Table<Entry> ks, uint32_t tile,
                        int first_row, int first_k)
      : source_(static_cast<const Element*>(operand.data) + offset), along_k_(operand.lanes_along_cols) {
    const uint32_t own = along_k_ ? threadIdx.x % T.k : threadIdx.x % kRows;
    const uint32_t run = (along_k_ ? threadIdx.x / T.k : threadIdx.x / kRows) * kRun;
    own_entry_ = {ptx::opaque((along_k_ ? ks : rows).from(own).address)};
    run_entries_ = (along_k_ ? rows : ks).from(run);
    target_ = ptx::opaque(tile + (own * pitch(along_k_)) + (run * 2));

    // The MMA takes the four matrices of A with rows as the faster index, and those of B with k.
    const uint32_t line = threadIdx.x % 8, low = threadIdx.x & 8, high = (threadIdx.x & 16) / 2;
    const uint32_t corner = distance(along_k_, first_row + (IsWeight ? high : low), first_k + (IsWeight ? low : high));
    fragments_ = ptx::opaque(tile + (line * pitch(along_k_)) + corner);
  }

  /// Starts the loads of a k-tile. What lies outside the operand is zero.
  TW_DEVICE void load() {
    const Entry own = own_entry_[0];
    const Element* const source = ptx::opaque(source_ + own.offset);
    TW_UNROLL
    for (int i = 0; i < kRun; i += 2) {
      const auto pair = run_entries_.pair(i);
      TW_UNROLL
      for (int j = 0; j < 2; ++j) {
        const Entry other = pair.items[j];
        loaded_[i + j] = ptx::ld_global_if(source + other.offset, (own.mask & other.mask) == 0, Parts > 1);
      }
    }
  }

  TW_DEVICE void store() const {
    TW_UNROLL
    for (int first = 0; first < kRun; first += 8) {
      Chunk chunks[Parts];
      TW_UNROLL
      for (int word = 0; word < 4; ++word) {
        const uint32_t low = loaded_[first + (2 * word)], high = loaded_[first + (2 * word) + 1];
        if constexpr (Parts == 1) {
          chunks[0].word[word] = (high << 16) + low;
        } else {
          const auto value = [](uint32_t bits) { return bit_cast<float>(Parts == 2 ? ptx::cvt_rna_tf32(bits) : bits); };
          const Array<uint32_t, Parts> parts = split::parts_of<Parts>(value(low), value(high));
          for (int part = 0; part < Parts; ++part) chunks[part].word[word] = parts[part];
        }
      }
      TW_UNROLL
      for (int part = 0; part < Parts; ++part)
        ptx::shared_at<Chunk>(target_ + (part * T.part_bytes(kRows)) + (first * 2)) = chunks[part];
    }
  }

  /// These are 16 rows and 16 k, counted from the warp's first.
  [[nodiscard]] TW_DEVICE Array<Chunk, Parts> fragment(int row, int k) const {
    Array<Chunk, Parts> parts;
    TW_UNROLL
    for (int part = 0; part < Parts; ++part) {
      const uint32_t first = fragments_ + (part * T.part_bytes(kRows));
      ptx::ldmatrix_x4_either(parts[part], along_k_, first + distance(true, row, k), first + distance(false, row, k));
    }
    return parts;
  }

 private:
  using Element = Bits<Parts == 1 ? 2 : 4>;
  static constexpr int kRun = kRows * T.k / T.threads();
  static_assert(kRun % 8 == 0 && T.threads() >= greater(kRows, T.k));

  static TW_DEVICE uint32_t pitch(bool along_k) { return 2 * ((along_k ? kRows : T.k) + Tile::kOperandPadding); }

  static TW_DEVICE uint32_t distance(bool along_k, uint32_t rows, uint32_t ks) {
    return along_k ? (ks * pitch(true)) + (rows * 2) : (rows * pitch(false)) + (ks * 2);
  }

  const Element* source_;
  bool along_k_;
  Table<Entry> own_entry_, run_entries_;
  uint32_t target_, fragments_;
  uint32_t loaded_[kRun];
};

}  // namespace tilewright::cuda::indexed
