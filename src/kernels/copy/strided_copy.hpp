// Strided copies with zero padding. Threads move aligned 16-byte chunks whatever the pitch and base of either side.
#pragma once

#include "kernels/common/registers.hpp"

namespace tilewright::strided_copy {

TW_CONSTANT int kMaxAxes = 10;  ///< A tensor has eight. One more halves 8-byte elements, and one has length 1.
TW_CONSTANT int kThreads = 128;
TW_CONSTANT int kChunksPerThread = 2;
TW_CONSTANT int kTileChunks = 8;  ///< A transposed tile is one 128-byte cache line wide on both sides.

struct Axis {
  int64_t extent, source_extent, source_stride, target_stride;
};

/// For `rows`, the target's stride on axis 0 is 1. For `transpose`, that is its least, and the source's on axis 1 is 1.
struct Params {
  const TW_GLOBAL void* source;
  TW_GLOBAL void* target;
  int64_t across;  ///< This counts chunks (`rows`) or tiles (`transpose`) along axis 0.
  int64_t down;    ///< This counts all rows (`rows`), or the tiles along axis 1 (`transpose`).
  int32_t rank;
  Axis axes[kMaxAxes];
};

struct Position {
  int64_t source, target;
  bool padding;
};

/// Entry `index` of the axes from `First` on.
template <int First>
TW_FN Position locate(const TW_THREAD Params& params, int64_t index) {
  Position at{0, 0, false};
  TW_NO_UNROLL
  for (int i = First; i < params.rank; ++i) {
    const Axis axis = params.axes[i];
    const int64_t rest = i + 1 < params.rank ? index / axis.extent : 0;
    const int64_t along = index - (rest * axis.extent);
    at = {at.source + (along * axis.source_stride), at.target + (along * axis.target_stride),
          at.padding || along >= axis.source_extent};
    index = rest;
  }
  return at;
}

/// Bytes [shift, shift + 16) of two chunks.
TW_FN Chunk realign(Chunk low, Chunk high, int shift) {
  Array<uint32_t, 8> words;
  TW_UNROLL
  for (int i = 0; i < 8; ++i) words[i] = i < 4 ? low.word[i % 4] : high.word[i % 4];
  TW_UNROLL
  for (int i = 0; i < 6; ++i) words[i] = (shift & 8) != 0 ? words[i + 2] : words[i];
  TW_UNROLL
  for (int i = 0; i < 5; ++i) words[i] = (shift & 4) != 0 ? words[i + 1] : words[i];
  Chunk chunk;
  TW_UNROLL
  for (int i = 0; i < 4; ++i) {
    chunk.word[i] = static_cast<uint32_t>(((uint64_t{words[i + 1]} << 32) | words[i]) >> ((shift & 3) * 8));
  }
  return chunk;
}

/// A chunk on its way from memory. Realigning it later lets a thread keep several loads in flight.
struct Fetched {
  Chunk low, high;
  int shift;
};

/// The chunk that starts at element `first` of a row of `length`. No byte outside the row is read.
template <int Bytes>
TW_FN Fetched fetch(const TW_GLOBAL Bits<Bytes>* row, int64_t stride, int64_t first, int64_t length) {
  constexpr int kCount = kChunkBytes / Bytes;
  const TW_GLOBAL Bits<Bytes>* source = row + (first * stride);
  const auto shift = static_cast<int>(address_of(source) % kChunkBytes);
  const int64_t aligned_first = first - (shift / Bytes);
  Fetched fetched{};
  if (stride == 1 && aligned_first >= 0 && aligned_first + (shift == 0 ? kCount : 2 * kCount) <= length) {
    fetched.low = load_words<4>(row + aligned_first);
    if (shift != 0) fetched.high = load_words<4>(row + aligned_first + kCount);
    fetched.shift = shift;
  } else if (first < length) {
    fetched.low = gather_words<Bytes, 4>(source, stride, first < 0 ? static_cast<int>(-first) : 0,
                                         static_cast<int>(lesser<int64_t>(kCount, length - first)));
  }
  return fetched;
}

/// Stores the part of a chunk that lies within a row of `length`.
template <int Bytes>
TW_FN void put(TW_GLOBAL Bits<Bytes>* row, int64_t first, int64_t length, Chunk chunk) {
  constexpr int kHalf = kChunkBytes / Bytes / 2;
  TW_GLOBAL Bits<Bytes>* target = row + first;
  const int begin = first < 0 ? static_cast<int>(-first) : 0;
  const auto end = static_cast<int>(lesser<int64_t>(2 * kHalf, length - first));
  if (begin == 0 && end == 2 * kHalf && is_aligned(target, kChunkBytes)) return store_words(target, chunk);
  TW_UNROLL
  for (int from = 0; from < 2 * kHalf; from += kHalf) {
    if (begin <= from && from + kHalf <= end && is_aligned(target, kChunkBytes / 2)) {
      store_words(target + from, Words<2>{{chunk.word[from / kHalf * 2], chunk.word[(from / kHalf * 2) + 1]}});
      continue;
    }
    TW_UNROLL
    for (int i = from; i < from + kHalf; ++i) {
      if (i >= begin && i < end) target[i] = element_of<Bytes>(chunk, i);
    }
  }
}

/// Each thread fills aligned chunks of the target's rows.
template <class Gpu, int Bytes>
TW_DEVICE void rows(const TW_THREAD Params& params, ThreadId id) {
  const Axis inner = params.axes[0];
  Array<Fetched, kChunksPerThread> fetched;
  Array<TW_GLOBAL Bits<Bytes>*, kChunksPerThread> targets;
  Array<int64_t, kChunksPerThread> firsts;
  Gpu::pdl_wait();
  TW_UNROLL
  for (int i = 0; i < kChunksPerThread; ++i) {
    const int64_t index = (((int64_t{id.block} * kChunksPerThread) + i) * kThreads) + id.local;
    const int64_t row = index / params.across;
    const Position at = locate<1>(params, row);
    targets[i] = static_cast<TW_GLOBAL Bits<Bytes>*>(params.target) + at.target;
    const auto lead = static_cast<int64_t>(address_of(targets[i]) % kChunkBytes);
    firsts[i] = row < params.down ? (((index - (row * params.across)) * kChunkBytes) - lead) / Bytes : inner.extent;
    fetched[i] = fetch<Bytes>(static_cast<const TW_GLOBAL Bits<Bytes>*>(params.source) + at.source, inner.source_stride,
                              firsts[i], at.padding ? 0 : inner.source_extent);
  }
  TW_UNROLL
  for (int i = 0; i < kChunksPerThread; ++i) {
    if (firsts[i] >= inner.extent) continue;
    put<Bytes>(targets[i], firsts[i], inner.extent, realign(fetched[i].low, fetched[i].high, fetched[i].shift));
  }
}

template <int Bytes>
struct Tile {
  TW_STATIC int kCount = kChunkBytes / Bytes;
  TW_STATIC int kSide = kTileChunks * kCount;

  /// Lines that one warp reads together keep their chunks in different banks.
  static TW_FN int slot(int line, int chunk) { return (line * kTileChunks) + (chunk ^ (line / kCount)); }

  static TW_FN Bits<Bytes> element(const TW_SHARED Tile* tile, int line, int column) {
    const TW_SHARED void* chunk = tile->chunks + slot(line, column / kCount);
    return static_cast<const TW_SHARED Bits<Bytes>*>(chunk)[column % kCount];
  }

  /// A chunk of one column. After the last line it goes on with the first.
  static TW_FN Chunk turned(const TW_SHARED Tile* tile, int first_line, int column) {
    Chunk chunk{};
    TW_UNROLL
    for (int i = 0; i < kCount; ++i)
      set_element<Bytes>(chunk, i, element(tile, (first_line + i) & (kSide - 1), column));
    return chunk;
  }

  Chunk chunks[kSide * kTileChunks];
};

/// Each block turns one tile through shared memory.
template <class Gpu, int Bytes>
TW_DEVICE void transpose(const TW_THREAD Params& params, ThreadId id, TW_SHARED Tile<Bytes>* tile) {
  constexpr int kCount = Tile<Bytes>::kCount;
  constexpr int kSide = Tile<Bytes>::kSide;
  constexpr int kLinesAtOnce = kThreads / kTileChunks;
  constexpr int kPasses = kSide / kLinesAtOnce;
  const Axis inner = params.axes[0];
  const Axis outer = params.axes[1];
  const auto across = static_cast<uint32_t>(params.across);
  const auto down = static_cast<uint32_t>(params.down);
  const int64_t inner_first = int64_t{id.block % across} * kSide;
  const int64_t outer_first = int64_t{id.block / across % down} * kSide;
  const Position at = locate<2>(params, id.block / across / down);
  const auto chunk = static_cast<int>(id.local % kTileChunks);
  const auto first_line = static_cast<int>(id.local / kTileChunks);
  const auto length = static_cast<int>(lesser<int64_t>(kSide, inner.extent - inner_first));

  Gpu::pdl_wait();
  Array<Fetched, kPasses> fetched;
  TW_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int64_t line = inner_first + first_line + (pass * kLinesAtOnce);
    fetched[pass] = fetch<Bytes>(
        static_cast<const TW_GLOBAL Bits<Bytes>*>(params.source) + (at.source + (line * inner.source_stride)), 1,
        outer_first + (chunk * kCount), at.padding || line >= inner.source_extent ? 0 : outer.source_extent);
  }
  TW_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const Chunk aligned = realign(fetched[pass].low, fetched[pass].high, fetched[pass].shift);
    TW_SHARED Chunk& slot = tile->chunks[Tile<Bytes>::slot(first_line + (pass * kLinesAtOnce), chunk)];
    TW_UNROLL
    for (int i = 0; i < 4; ++i) slot.word[i] = aligned.word[i];
  }
  Gpu::barrier();
  TW_UNROLL
  for (int pass = 0; pass < kPasses; ++pass) {
    const int column = first_line + (pass * kLinesAtOnce);
    if (outer_first + column >= outer.extent) continue;
    TW_GLOBAL Bits<Bytes>* row = static_cast<TW_GLOBAL Bits<Bytes>*>(params.target) +
                                 (at.target + ((outer_first + column) * outer.target_stride));
    const auto lead = static_cast<int>(address_of(row) % kChunkBytes / Bytes);
    if (inner.target_stride != 1) {
      // Neighbouring threads take neighbouring elements, so that their stores share sectors.
      TW_NO_UNROLL
      for (int line = chunk; line < length; line += kTileChunks)
        row[(inner_first + line) * inner.target_stride] = Tile<Bytes>::element(tile, line, column);
    } else if (lead == 0) {
      if (chunk * kCount < length)
        put<Bytes>(row + inner_first, chunk * kCount, length, Tile<Bytes>::turned(tile, chunk * kCount, column));
    } else {
      // Threads take the target's aligned chunks, and the first has both of the parts that are left at the ends.
      const Chunk turned = Tile<Bytes>::turned(tile, (chunk * kCount) - lead, column);
      TW_NO_UNROLL
      for (int first = (chunk * kCount) - lead; first < length; first += kSide)
        put<Bytes>(row + inner_first, first, length, turned);
    }
  }
}

}  // namespace tilewright::strided_copy
