// Loads and stores the taps or the state entries of all the channels in one 16-byte chunk of x.
#pragma once

#include "cuda/conv1d/channel.cuh"
#include "cuda/conv1d/grid.cuh"
#include "cuda/ptx/opaque.cuh"

namespace tilewright::conv1d {

enum class Packing : unsigned char {
  scattered,
  vectors,      ///< Each column is one chunk.
  interleaved,  ///< The columns of one channel lie side by side.
};

inline Packing packing_of(const MatrixRef& matrix, int columns, DType dtype) {
  if (matrix.dtype != dtype || alignment_of(matrix, 0) < kChunkBytes) return Packing::scattered;
  if (matrix.row_stride == 1 && (columns == 1 || alignment_of(matrix, matrix.col_stride) == kChunkBytes))
    return Packing::vectors;
  return matrix.row_stride == columns && matrix.col_stride == 1 ? Packing::interleaved : Packing::scattered;
}

/// A matrix's `count` columns take the last of four places. Offsets are in bytes, and choose a slot.
template <DType Type>
struct Columns {
  static constexpr int kPlaces = kShortFilter;
  static constexpr int kChannels = kChunkBytes / size_of(Type);
  using Values = Array<float, kChannels>;
  using Chunks = Array<Chunk, kPlaces>;

  const MatrixRef& matrix;
  Packing packing;
  int count;
  uint32_t channel;

  /// Starts the loads, unless they are scattered; `finish` must follow.
  [[nodiscard]] TW_DEVICE Chunks request(int64_t offset) const {
    Chunks chunks{};
    if (packing != Packing::scattered)
      for_each_chunk(offset, [&](const char* address, int i) { chunks[i] = load_words<4>(address); });
    return chunks;
  }

  TW_DEVICE void finish(int64_t offset, const Chunks& chunks, Values (&columns)[kPlaces]) const {
    if (packing == Packing::vectors) {
      TW_UNROLL
      for (int i = 0; i < kPlaces; ++i) columns[i] = decode<Type, kChannels>(chunks[i]);
    } else if (packing == Packing::interleaved) {
      for_each_interleaved([&](int at, int i, int c) {
        columns[i][c] = decode<Type, kChannels>(chunks[at / kChannels])[at % kChannels];
      });
    } else {
      for_each_channel(offset, [&](const ChannelCursor& cursor, int c) {
        float values[kPlaces];
        load_values(cursor, values, kPlaces - count);
        TW_UNROLL
        for (int i = 0; i < kPlaces; ++i) columns[i][c] = values[i];
      });
    }
  }

  TW_DEVICE void store(int64_t offset, const Values (&columns)[kPlaces]) const {
    if (packing == Packing::scattered) {
      return for_each_channel(offset, [&](const ChannelCursor& cursor, int c) {
        const float values[kPlaces] = {columns[0][c], columns[1][c], columns[2][c], columns[3][c]};
        store_values(cursor, values, kPlaces - count);
      });
    }
    Values packed[kPlaces] = {columns[0], columns[1], columns[2], columns[3]};
    if (packing == Packing::interleaved)
      for_each_interleaved([&](int at, int i, int c) { packed[at / kChannels][at % kChannels] = columns[i][c]; });
    for_each_chunk(offset, [&](char* address, int i) { store_words(address, encode<Type>(packed[i])); });
  }

 private:
  template <class Visit>
  TW_DEVICE void for_each_channel(int64_t offset, Visit visit) const {
    const ChannelCursor first = cursor_at(matrix, 0, channel, count - kPlaces).moved(offset);
    const int64_t pitch = ptx::opaque(matrix.row_stride) * float_bytes(matrix.dtype);
    TW_UNROLL
    for (int c = 0; c < kChannels; ++c) visit(first.moved(c * pitch), c);
  }

  template <class Visit>
  TW_DEVICE void for_each_chunk(int64_t offset, Visit visit) const {
    char* address = reinterpret_cast<char*>(element_at<Bits<size_of(Type)>>(matrix, 0, channel, 0)) + offset;
    const int64_t step = packing == Packing::vectors ? matrix.col_stride * size_of(Type) : kChunkBytes;
    TW_UNROLL
    for (int i = 0; i < kPlaces; ++i) {
      if (i < kPlaces - count) continue;
      visit(address, i);
      address += step;
    }
  }

  /// Calls visit(at, i, c) to say where place i of channel c lies among the elements of the chunks. All are constants.
  template <int Count = kPlaces, class Visit>
  TW_DEVICE void for_each_interleaved(Visit visit) const {
    if constexpr (Count > 2) {
      if (count < Count) return for_each_interleaved<Count - 1>(visit);
    }
    constexpr int kAbsent = kPlaces - Count;
    TW_UNROLL
    for (int n = 0; n < Count * kChannels; ++n) visit((kAbsent * kChannels) + n, kAbsent + (n % Count), n / Count);
  }
};

}  // namespace tilewright::conv1d
