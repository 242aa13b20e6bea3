// Where the `pingpong` body's chunks come from. A source serves one thread, and walks k one stage at a time.
//
// The thread's chunk in pass p of a half is that of `cell`, p * kPassRows rows further on. `Bytes` is what the chunk
// takes in global memory. Every chunk is aligned.
#pragma once

#include "kernels/conv/im2col.hpp"
#include "kernels/gemm/pingpong/tile.hpp"

namespace tilewright::pingpong {

struct GlobalChunk {
  const uint8_t* address;
  int bytes;  ///< This many belong to the operand, and zeros stand for the rest.
};

template <class Tile, DType Stored, int Bytes, bool IsWeight>
class MatrixSource {
 public:
  static constexpr int kPasses = (IsWeight ? Tile::kHalfCols : Tile::kHalfRows) / Tile::kPassRows;

  TW_DEVICE MatrixSource(const GemmParams& params, const Block& block, ChunkCoord cell)
      : bytes_left_(static_cast<int>(block.k_end - block.k_begin) * size_of(Stored)), first_byte_(cell.chunk * Bytes) {
    const MatrixRef& matrix = IsWeight ? params.w : params.a;
    const int64_t first = IsWeight ? block.col : block.row;
    const int rows = IsWeight ? at_most(params.cols - first, 2 * kHalf) : block.rows;
    next_ = static_cast<const uint8_t*>(matrix.data) + first_byte_ +
            (offset_of(matrix, block.batch, first + cell.row, block.k_begin) * size_of(Stored));
    rows_left_ = rows - cell.row;
  }

  /// Whether some of the block's pieces in this stage are neither full nor empty.
  [[nodiscard]] TW_DEVICE bool cut() const {
    return bytes_left_ > 0 && bytes_left_ < kStep && bytes_left_ % Bytes != 0;
  }

  [[nodiscard]] TW_DEVICE GlobalChunk global_chunk(const GemmParams& params, int half, int pass) const {
    const int row = pass * Tile::kPassRows;
    const int offset = (half * (IsWeight ? static_cast<int>(second_half_offset(params, kHalf)) : kHalf)) + row;
    const int pitch = static_cast<int>((IsWeight ? params.w : params.a).row_stride) * size_of(Stored);
    const bool present = (half * second_half(params)) + row < rows_left_;
    return {next_ + (int64_t{offset} * pitch), present ? greater(0, lesser(bytes_left_ - first_byte_, Bytes)) : 0};
  }

  TW_DEVICE void advance(const GemmParams& /*params*/) {
    next_ += kStep;
    bytes_left_ -= kStep;
  }

 private:
  static constexpr int kHalf = kPasses * Tile::kPassRows;
  static constexpr int kStep = Tile::kRowChunks * Bytes;

  /// The output row or column at which the second half starts.
  static TW_DEVICE int second_half(const GemmParams& params) { return IsWeight && params.gated ? 0 : kHalf; }

  const uint8_t* next_;
  int bytes_left_, first_byte_, rows_left_;
};

/// No chunk crosses a filter tap.
template <class Tile, DType Stored>
class Im2colSource {
 public:
  static constexpr int kPasses = Tile::kHalfRows / Tile::kPassRows;

  TW_DEVICE Im2colSource(const GemmParams& params, const Block& block, ChunkCoord cell)
      : image_(static_cast<const uint8_t*>(params.a.data) + (block.batch * params.a.batch_stride * size_of(Stored))),
        tap_(im2col::tap_of(params.conv, block.k_begin + (cell.chunk * kChunkBytes / size_of(Stored)))) {
    TW_UNROLL
    for (int i = 0; i < 2 * kPasses; ++i)
      anchors_[i] = im2col::anchor_of(params.conv, block.row + cell.row + (i * Tile::kPassRows));
  }

  [[nodiscard]] static TW_DEVICE bool cut() { return false; }

  [[nodiscard]] TW_DEVICE GlobalChunk global_chunk(const GemmParams& params, int half, int pass) const {
    const im2col::Anchor anchor = anchors_[(half * kPasses) + pass];
    return {image_ + ((anchor.offset + im2col::offset_of(params.conv, tap_)) * size_of(Stored)),
            im2col::in_image(params.conv, anchor, tap_) ? kChunkBytes : 0};
  }

  TW_DEVICE void advance(const GemmParams& params) {
    tap_ = im2col::advance(params.conv, tap_, Tile::kRowBytes / size_of(Stored));
  }

 private:
  const uint8_t* image_;
  im2col::Tap tap_;
  Array<im2col::Anchor, 2 * kPasses> anchors_;
};

}  // namespace tilewright::pingpong
