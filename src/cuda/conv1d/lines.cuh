// Moving a tile between global and shared memory. A line is a dense run of elements, aligned to nothing more than one.
#pragma once

#include "cuda/conv1d/grid.cuh"
#include "cuda/ptx/async_copy.cuh"
#include "cuda/ptx/shared.cuh"

namespace tilewright::conv1d {

/// Whether every line of x starts a chunk, if they are `pitch` elements apart.
inline bool has_aligned_lines(const Conv1dParams& conv, int64_t pitch) {
  return is_aligned(conv.x.data, kChunkBytes) &&
         (pitch | conv.x.batch_stride) * size_of(conv.x.dtype) % kChunkBytes == 0;
}

/// Just past the last element of x in memory.
inline const void* end_of_x(const Conv1dParams& conv) {
  const MatrixRef& x = conv.x;
  const int64_t last = offset_of(x, x.batch_stride > 0 ? conv.sequences - 1 : 0,
                                 x.row_stride > 0 ? conv.channels - 1 : 0, x.col_stride > 0 ? conv.tokens - 1 : 0);
  return static_cast<const char*>(x.data) + ((last + 1) * size_of(x.dtype));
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

/// Every thread of a block takes part. Eight lanes move one cache line at a time.
/// `place(line)` is the SharedLine of a line.
template <class Element, class Place>
struct Lines {
  Element* global;
  int64_t pitch;
  int count, length;
  Place place;

  /// Whole chunks are copied, so lines must be aligned alike at both ends, with room around them in shared memory.
  /// No copy crosses `limit`. They are left in flight.
  TW_DEVICE void load(const void* limit) const {
    for_each_line([&](const char* from, SharedLine to) {
      const int cut =
          from + bytes() + kChunkBytes > limit ? static_cast<int>(address_of(from + bytes()) % kChunkBytes) : 0;
      const auto copy = [](const char* chunk, uint32_t shared) { ptx::copy_chunk_async(shared, chunk, kChunkBytes); };
      for_each_chunk(from, to, 1 - kChunkBytes, bytes() - cut, copy);
      if (const int at = bytes() - cut + (lane() * kBytes); at >= 0 && at < bytes())
        ptx::shared_at<Element>(to.address(at)) = *reinterpret_cast<const Element*>(from + at);
    });
    ptx::commit_async_copies();
  }

  TW_DEVICE void store() const {
    for_each_line([&](char* to, SharedLine from) {
      const auto copy_before = [&](int stop, int byte) {
        if (byte < stop) *reinterpret_cast<Element*>(to + byte) = ptx::shared_at<Element>(from.address(byte));
      };
      if ((from.start - address_of(to)) % kChunkBytes != 0) {
        for (int at = lane() * kBytes; at < bytes(); at += kLanes * kBytes) copy_before(bytes(), at);
        return;
      }
      const auto copy = [](char* chunk, uint32_t shared) { store_words(chunk, ptx::shared_at<Chunk>(shared)); };
      for_each_chunk(to, from, 0, bytes() - kChunkBytes + 1, copy);
      if ((address_of(to) | bytes()) % kChunkBytes == 0) return;
      // Lanes take one element each of both ragged ends.
      const int head = lesser(static_cast<int>(-address_of(to) % kChunkBytes), bytes());
      copy_before(head, lane() * kBytes);
      copy_before(bytes(), head + ((bytes() - head) & -kChunkBytes) + (lane() * kBytes));
    });
  }

 private:
  static constexpr int kBytes = sizeof(Element);
  static constexpr int kLanes = 8;
  static constexpr int kStride = kLanes * kChunkBytes;
  static constexpr int kLinesAtOnce = kTileThreads / kLanes;

  static TW_DEVICE int lane() { return static_cast<int>(threadIdx.x % kLanes); }
  [[nodiscard]] TW_DEVICE int bytes() const { return length * kBytes; }

  /// Calls visit(global, shared) for this lane's chunks that start in [least, end). The compiler's own unrolling would
  /// put lanes out of step, and so split their requests.
  template <class Byte, class Visit>
  static TW_DEVICE void for_each_chunk(Byte* line, SharedLine place, int least, int end, Visit visit) {
    constexpr int kUnrolled = 4;
    const int at = (lane() * kChunkBytes) - static_cast<int>(address_of(line) % kStride);
    uint32_t shared = place.address(at);
    line += at;
    if (at >= least && at < end) visit(line, shared);
    TW_NO_UNROLL
    for (int left = end - at; left > kStride; left -= kUnrolled * kStride) {
      TW_UNROLL
      for (int i = 1; i <= kUnrolled; ++i) {
        if (i * kStride < left) visit(line + (i * kStride), shared + (i * kStride));
      }
      line += kUnrolled * kStride;
      shared += kUnrolled * kStride;
    }
  }

  template <class Visit>
  TW_DEVICE void for_each_line(Visit visit) const {
    int line = static_cast<int>(threadIdx.x / kLanes);
    char* first = reinterpret_cast<char*>(global + (line * pitch));
    TW_NO_UNROLL
    for (; line < count; line += kLinesAtOnce, first += pitch * kLinesAtOnce * kBytes) visit(first, place(line));
  }
};

template <class Element, class Place>
TW_DEVICE Lines<Element, Place> lines_at(Element* global, int64_t pitch, int count, int length, Place place) {
  return {global, pitch, count, length, place};
}

}  // namespace tilewright::conv1d
