// A team is the threads that share a row. A block holds one team or several, whose sums meet in shared memory.
#pragma once

#include "kernels/common/fast_divmod.hpp"
#include "kernels/common/vec.hpp"
#include "kernels/rows/elements.hpp"

namespace tilewright::rows {

TW_CONSTANT int kThreads = 256;

/// Sums meet in two rounds, of up to this many each.
TW_CONSTANT int kRadix = 16;

struct Teams {
  int32_t rows;
  int32_t thread_bits;  ///< 2 to this power is the number of threads in a team.

  [[nodiscard]] TW_FN int64_t blocks() const { return ceil_div(int64_t{rows}, kThreads >> thread_bits); }
};

/// A thread's place. The last block may have teams with no row, which must still come to every barrier.
struct Member {
  int row, place, threads;
  bool has_row;
};

TW_DEVICE Member member_of(Teams teams, ThreadId id) {
  const auto local = static_cast<int>(id.local);
  const int threads = 1 << teams.thread_bits;
  const int row = (static_cast<int>(id.block) * (kThreads >> teams.thread_bits)) + (local >> teams.thread_bits);
  return {row, local & (threads - 1), threads, row < teams.rows};
}

struct alignas(kChunkBytes) Sums {
  float of_threads[kThreads];
  float of_groups[kThreads / kRadix];
};

/// The sum of the aligned `count` values around `place`, where `count` is a power of two up to kRadix.
TW_DEVICE float sum_around(const TW_SHARED float* values, int place, int count) {
  const int first = place & -count;
  if (count < 4) return count == 1 ? values[first] : values[first] + values[first + 1];
  float total = 0;
  TW_UNROLL
  for (int i = 0; i < kRadix; i += 4) {
    const TW_SHARED float* const four = values + (first & -4) + i;
    if (i < count) total += (four[0] + four[1]) + (four[2] + four[3]);
  }
  return total;
}

template <class Gpu>
TW_DEVICE float sum_of_team(float own, ThreadId id, int threads, TW_SHARED Sums* sums) {
  const auto local = static_cast<int>(id.local);
  sums->of_threads[local] = own;
  Gpu::barrier();
  if (threads <= kRadix) return sum_around(sums->of_threads, local, threads);
  if (local < kThreads / kRadix) sums->of_groups[local] = sum_around(sums->of_threads, local * kRadix, kRadix);
  Gpu::barrier();
  return sum_around(sums->of_groups, local / kRadix, threads / kRadix);
}

/// A dense, aligned row, as 16-byte chunks.
template <DType Type>
TW_DEVICE TW_GLOBAL Chunk* chunks_of(RowRef row) {
  return reinterpret_cast<TW_GLOBAL Chunk*>(static_cast<TW_GLOBAL Bits<size_of(Type)>*>(row.data) + row.start);
}

}  // namespace tilewright::rows
