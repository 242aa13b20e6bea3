// Copies a tile between global and shared memory. Its rows are dense, and need be aligned only to an element.
#pragma once

#include "cuda/conv1d/grid.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/opaque.cuh"
#include "cuda/ptx/shared.cuh"

namespace tilewright::conv1d {

/// Just past the last element of x in memory, if that cuts a chunk; otherwise null.
inline const void* ragged_end_of_x(const Conv1dParams& conv) {
  const MatrixRef& x = conv.x;
  const int64_t last = offset_of(x, x.batch_stride > 0 ? conv.sequences - 1 : 0,
                                 x.row_stride > 0 ? conv.channels - 1 : 0, x.col_stride > 0 ? conv.tokens - 1 : 0);
  const void* const end = static_cast<const char*>(x.data) + ((last + 1) * size_of(x.dtype));
  return is_aligned(end, kChunkBytes) ? nullptr : end;
}

/// A row in shared memory. `swizzle` permutes the chunks within each 128 bytes.
struct SharedRow {
  uint32_t start;
  uint32_t swizzle = 0;

  [[nodiscard]] TW_DEVICE uint32_t address(int byte) const { return (start + byte) ^ swizzle; }

  template <class Element>
  [[nodiscard]] TW_DEVICE Element& at(int index) const {
    return ptx::shared_at<Element>(address(index * static_cast<int>(sizeof(Element))));
  }
};

/// These say which ends of a row move back to the start of a chunk.
struct Rounding {
  bool front = false, back = false;
};

/// Every thread of a block takes part. There are at most `Most` rows, and `place(row)` is the SharedRow of one.
template <int Most, class Element, class Place>
struct TileCopy {
  Element* global;
  int64_t pitch;
  int count, length;
  Place place;

  TW_DEVICE void prefetch() const {
    for_each_row<kLoaders>([&](const char* from, SharedRow /*to*/, int lane) {
      if (lane * kCacheLine < bytes()) ptx::prefetch_l2(from + (lane * kCacheLine));
    });
  }

  /// Whole chunks are copied, so rows must be aligned alike at both ends, with room around them in shared memory.
  /// No copy crosses `limit`, if there is one. The copies are left in flight.
  TW_DEVICE void load(const void* limit) const {
    for_each_row<kLoaders>([&](const char* from, SharedRow to, int lane) {
      int whole = bytes();
      if (limit != nullptr && from + bytes() > static_cast<const char*>(limit) - kChunkBytes) {
        whole -= static_cast<int>(address_of(from + bytes()) % kChunkBytes);
        TW_NO_UNROLL
        for (int at = greater(whole, 0) + (lane * kBytes); at < bytes(); at += kLoaders * kBytes)
          ptx::shared_at<Element>(to.address(at)) = *reinterpret_cast<const Element*>(from + at);
      }
      for_each_chunk<kLoaders>(from, to, 1 - kChunkBytes, whole, [](const char* chunk, SharedRow place, int ahead) {
        ptx::cp_async_16(place.address(0) + ahead, chunk, kChunkBytes);
      });
    });
    ptx::cp_async_commit_group();
  }

  /// Rows may be aligned differently at the two ends, unless they are rounded.
  TW_DEVICE void store(Rounding rounding = {}) const {
    for_each_row<kStorers>([&](char* to, SharedRow from, int lane) {
      const int least = rounding.front ? 1 - kChunkBytes : 0;
      const int end = bytes() - kChunkBytes + 1;
      if ((from.start - address_of(to)) % kChunkBytes == 0) {
        for_each_chunk<kStorers>(to, from, least, end, [](char* chunk, SharedRow place, int ahead) {
          store_words(chunk, ptx::shared_at<Chunk>(place.address(0) + ahead));
        });
      } else {
        for_each_chunk<kStorers>(to, from, least, end, [](char* chunk, SharedRow place, int ahead) {
          store_words(chunk, gather(place, ahead));
        });
      }
      if ((rounding.front && rounding.back) || (address_of(to) | bytes()) % kChunkBytes == 0) return;
      // Lanes take one element each of both ragged ends.
      const auto copy_before = [&](int stop, int at) {
        if (at < stop) *reinterpret_cast<Element*>(to + at) = ptx::shared_at<Element>(from.address(at));
      };
      const int front = rounding.front ? least : lesser(static_cast<int>(-address_of(to) % kChunkBytes), bytes());
      const int back = greater(bytes() - static_cast<int>(address_of(to + bytes()) % kChunkBytes), front);
      copy_before(front, lane * kBytes);
      if (!rounding.back) copy_before(bytes(), back + (lane * kBytes));
    });
  }

 private:
  static constexpr int kBytes = sizeof(Element);
  /// This many lanes share a row. With fewer, each sets up fewer rows, but stores do best in whole cache lines.
  static constexpr int kLoaders = 4, kStorers = kCacheLine / kChunkBytes;

  [[nodiscard]] TW_DEVICE int bytes() const { return length * kBytes; }

  /// The chunk `ahead` bytes into a row that is aligned only to an element. No word wholly outside it is read.
  static TW_DEVICE Chunk gather(SharedRow place, int ahead) {
    const int odd = kBytes < 4 ? static_cast<int>(place.start % 4) : 0;
    const auto word_at = [&](int byte) { return ptx::shared_at<uint32_t>(place.address(byte) + ahead); };
    Chunk chunk;
    uint32_t low = word_at(-odd);
    TW_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t high = word_at(i < 3 ? (4 * i) + 4 - odd : 12 + odd);
      chunk.word[i] = __funnelshift_r(low, high, 8 * odd);
      low = high;
    }
    return chunk;
  }

  /// Calls visit(global, place, ahead) for this lane's chunks that start in [least, end). Each is `ahead` bytes into
  /// `place`, a constant that costs no address arithmetic. The compiler's own unrolling would put lanes out of step,
  /// and so split their requests.
  template <int Lanes, class Byte, class Visit>
  static TW_DEVICE void for_each_chunk(Byte* row, SharedRow place, int least, int end, Visit visit) {
    constexpr int kStride = Lanes * kChunkBytes;
    constexpr int kRound = (4 * kCacheLine) + kStride;  // This covers a usual row, wherever it starts.
    const int at = static_cast<int>((threadIdx.x % Lanes * kChunkBytes) - (address_of(row) % kStride));
    place.start += at;
    row = ptx::opaque(row + at);
    bool begun = at >= least;
    int left = end - at;
    TW_NO_UNROLL
    do {
      TW_UNROLL
      for (int ahead = 0; ahead < kRound; ahead += kStride) {
        const int within = ahead % kCacheLine;
        if ((ahead > 0 || begun) && ahead < left)
          visit(row + ahead, SharedRow{place.start + within, place.swizzle}, ahead - within);
      }
      begun = true;
      row += kRound;
      place.start += kRound;
      left -= kRound;
    } while (left > 0);
  }

  /// Calls visit(global, shared, lane) for this thread's rows.
  template <int Lanes, class Visit>
  TW_DEVICE void for_each_row(Visit visit) const {
    constexpr int kAtOnce = kTileThreads / Lanes;
    uint32_t row = threadIdx.x / Lanes;
    char* first = reinterpret_cast<char*>(global + (row * pitch));
    TW_NO_UNROLL
    for (; static_cast<int>(row) < count; row += kAtOnce, first += pitch * kAtOnce * kBytes) {
      first = ptx::opaque(first);
      visit(first, place(row), static_cast<int>(threadIdx.x % Lanes));
      if (Most <= kAtOnce) break;
    }
  }
};

template <int Most, class Element, class Place>
TW_DEVICE TileCopy<Most, Element, Place> make_tile_copy(Element* global, int64_t pitch, int count, int length,
                                                        Place place) {
  return {global, pitch, count, length, place};
}

}  // namespace tilewright::conv1d
