// Moving a tile between global and shared memory. A line is a dense run of elements, aligned to nothing more than one.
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

/// A line in shared memory. `key` permutes the chunks within each 128 bytes.
struct SharedLine {
  uint32_t start;
  uint32_t key = 0;

  [[nodiscard]] TW_DEVICE uint32_t address(int byte) const { return (start + byte) ^ key; }

  template <class Element>
  [[nodiscard]] TW_DEVICE Element& at(int index) const {
    return ptx::shared_at<Element>(address(index * static_cast<int>(sizeof(Element))));
  }
};

/// Which ends of a line move back to the start of a chunk.
struct Rounding {
  bool front = false, back = false;
};

/// Every thread of a block takes part. There are at most `Most` lines, and `place(line)` is the SharedLine of one.
template <int Most, class Element, class Place>
struct Lines {
  Element* global;
  int64_t pitch;
  int count, length;
  Place place;

  TW_DEVICE void prefetch() const {
    for_each_line<kLoaders>([&](const char* from, SharedLine /*to*/, int lane) {
      if (lane * kCacheLine < bytes()) ptx::prefetch_l2(from + (lane * kCacheLine));
    });
  }

  /// Whole chunks are copied, so lines must be aligned alike at both ends, with room around them in shared memory.
  /// No copy crosses `limit`, if there is one. They are left in flight.
  TW_DEVICE void load(const void* limit) const {
    for_each_line<kLoaders>([&](const char* from, SharedLine to, int lane) {
      int whole = bytes();
      if (limit != nullptr && from + bytes() > static_cast<const char*>(limit) - kChunkBytes) {
        whole -= static_cast<int>(address_of(from + bytes()) % kChunkBytes);
        TW_NO_UNROLL
        for (int at = greater(whole, 0) + (lane * kBytes); at < bytes(); at += kLoaders * kBytes)
          ptx::shared_at<Element>(to.address(at)) = *reinterpret_cast<const Element*>(from + at);
      }
      for_each_chunk<kLoaders>(from, to, 1 - kChunkBytes, whole, [](const char* chunk, SharedLine place, int ahead) {
        ptx::cp_async_16(place.address(0) + ahead, chunk, kChunkBytes);
      });
    });
    ptx::cp_async_commit_group();
  }

  /// Lines may be aligned differently at the two ends, unless they are rounded.
  TW_DEVICE void store(Rounding rounding = {}) const {
    for_each_line<kStorers>([&](char* to, SharedLine from, int lane) {
      const int least = rounding.front ? 1 - kChunkBytes : 0;
      const int end = bytes() - kChunkBytes + 1;
      if ((from.start - address_of(to)) % kChunkBytes == 0) {
        for_each_chunk<kStorers>(to, from, least, end, [](char* chunk, SharedLine place, int ahead) {
          store_words(chunk, ptx::shared_at<Chunk>(place.address(0) + ahead));
        });
      } else {
        for_each_chunk<kStorers>(to, from, least, end, [](char* chunk, SharedLine place, int ahead) {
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
  /// Lanes to a line. Fewer mean fewer lines for each to set up, but stores do best in whole cache lines.
  static constexpr int kLoaders = 4, kStorers = kCacheLine / kChunkBytes;

  [[nodiscard]] TW_DEVICE int bytes() const { return length * kBytes; }

  /// The chunk `ahead` bytes into a line that is aligned only to an element. No word wholly outside it is read.
  static TW_DEVICE Chunk gather(SharedLine place, int ahead) {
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
  static TW_DEVICE void for_each_chunk(Byte* line, SharedLine place, int least, int end, Visit visit) {
    constexpr int kStride = Lanes * kChunkBytes;
    constexpr int kRound = (4 * kCacheLine) + kStride;  // covers a usual line, wherever it starts
    const int at = static_cast<int>((threadIdx.x % Lanes * kChunkBytes) - (address_of(line) % kStride));
    place.start += at;
    line = ptx::opaque(line + at);
    bool begun = at >= least;
    int left = end - at;
    TW_NO_UNROLL
    do {
      TW_UNROLL
      for (int ahead = 0; ahead < kRound; ahead += kStride) {
        const int within = ahead % kCacheLine;
        if ((ahead > 0 || begun) && ahead < left)
          visit(line + ahead, SharedLine{place.start + within, place.key}, ahead - within);
      }
      begun = true;
      line += kRound;
      place.start += kRound;
      left -= kRound;
    } while (left > 0);
  }

  /// Calls visit(global, shared, lane) for this thread's lines.
  template <int Lanes, class Visit>
  TW_DEVICE void for_each_line(Visit visit) const {
    constexpr int kAtOnce = kTileThreads / Lanes;
    uint32_t line = threadIdx.x / Lanes;
    char* first = reinterpret_cast<char*>(global + (line * pitch));
    TW_NO_UNROLL
    for (; static_cast<int>(line) < count; line += kAtOnce, first += pitch * kAtOnce * kBytes) {
      first = ptx::opaque(first);
      visit(first, place(line), static_cast<int>(threadIdx.x % Lanes));
      if (Most <= kAtOnce) break;
    }
  }
};

template <int Most, class Element, class Place>
TW_DEVICE Lines<Most, Element, Place> lines_at(Element* global, int64_t pitch, int count, int length, Place place) {
  return {global, pitch, count, length, place};
}

}  // namespace tilewright::conv1d
