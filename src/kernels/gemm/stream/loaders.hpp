// The `stream` body's loaders, which go from memory straight to registers. A loader of weights serves one lane, and
// has:
//
//   kSteps, first_k(quarter, step)   A k-tile's steps, and where in it each quarter of the lanes has its run.
//   load<Bounded>(params, k, ahead)  Starts the loads of a fragment's k-tile at k plus a constant, and uses none.
//   prefetch(params, k, ahead)       Asks L2 for the same.
//   decode(tile, step)               Gives the lane's runs.
//   kStepsPerScale, scale(...)       Unless it is 0, the products of so many steps lack a scale for each eight rows.
//   kPrescale                        All products lack this factor.
//
// With Bounded, k from the end on is zero and its addresses are not touched.
#pragma once

#include "kernels/gemm/stream/params.hpp"

namespace tilewright::stream {

template <class Op>
using Run = Vec<Op::kOperand, kRun>;

template <class Op>
using WeightRuns = Array<Run<Op>, Op::kRowsPerLane>;

/// The lane's tokens for one call of the op. One that is absent repeats the last, and is never stored.
template <class Op>
class TokenLoader {
 public:
  using Chunks = Array<Chunk, Op::kTokensPerLane>;

  TW_DEVICE void start(const TW_THREAD Params& params, Rows rows, int first, int lane, int own_k) {
    own_k_ = own_k;
    TW_UNROLL
    for (int i = 0; i < Op::kTokensPerLane; ++i) {
      int32_t row = rows.first + lesser(first + Op::token(lane, i), rows.count - 1);
      if (params.groups.sources != nullptr) row = params.groups.sources[row];
      if (params.pairs.per_input > 1) row /= params.pairs.per_input;
      rows_[i] =
          static_cast<const TW_GLOBAL uint16_t*>(params.a.data) + offset_of(params.a, rows.weight, row, 0) + own_k;
    }
  }

  template <bool Bounded>
  [[nodiscard]] TW_DEVICE Chunks load(const TW_THREAD Params& params, int k, int ahead) const {
    Chunks chunks{};
    TW_UNROLL
    for (int i = 0; i < Op::kTokensPerLane; ++i) {
      if (!Bounded || k + ahead + own_k_ < params.k) chunks[i] = load_words<4>(rows_[i] + k + ahead);
    }
    return chunks;
  }

 private:
  Array<const TW_GLOBAL uint16_t*, Op::kTokensPerLane> rows_;
  int own_k_;
};

/// The scales of a fragment's two halves of eight rows, in a weight that may have 128 x 128 blocks. A turn is one
/// block.
class BlockScales {
 public:
  TW_DEVICE void start(const TW_THREAD Params& params, LaneCoord coord, int first) {
    TW_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int64_t block =
          weight_row(params, coord.first_row + first + (8 * i)) / kScaleBlock * ceil_div(params.k, kScaleBlock);
      offsets_[i] = static_cast<int32_t>(block);
    }
    table_ = expert_of(params.packed, coord.weight).block_scales;
  }

  [[nodiscard]] TW_DEVICE Array<float, 2> load(int k) const {
    if (table_ == nullptr) return {{1.0F, 1.0F}};
    const auto block = static_cast<int32_t>(static_cast<uint32_t>(k) / kScaleBlock);
    return {{table_[offsets_[0] + block], table_[offsets_[1] + block]}};
  }

 private:
  const TW_GLOBAL float* table_;
  Array<int32_t, 2> offsets_;
};

template <class Gpu, class Op, DType Input>
class DenseLoader {
 public:
  TW_STATIC int kSteps = 2, kStepsPerScale = 0;
  TW_STATIC float kPrescale = 1.0F;
  using Tile = Array<Array<Chunk, kSteps>, Op::kRowsPerLane>;

  static TW_FN int first_k(int quarter, int step) { return (step * kStep) + (quarter * kRun); }

  TW_DEVICE void start(const TW_THREAD Params& params, LaneCoord coord, int first) {
    own_k_ = first_k(Op::quarter(coord.lane), 0);
    TW_UNROLL
    for (int i = 0; i < Op::kRowsPerLane; ++i) {
      const int64_t row = weight_row(params, coord.first_row + first + Op::row(coord.lane, i));
      rows_[i] =
          static_cast<const TW_GLOBAL uint16_t*>(params.w.data) + offset_of(params.w, coord.weight, row, 0) + own_k_;
    }
  }

  TW_DEVICE void prefetch(const TW_THREAD Params& /*params*/, int k, int ahead) const {
    TW_UNROLL
    for (int i = 0; i < Op::kRowsPerLane; ++i) Gpu::prefetch(rows_[i] + (k + own_k_) + ahead);
  }

  template <bool Bounded>
  [[nodiscard]] TW_DEVICE Tile load(const TW_THREAD Params& params, int k, int ahead) const {
    Tile tile{};
    TW_UNROLL
    for (int i = 0; i < Op::kRowsPerLane * kSteps; ++i) {
      const int first = ahead + (i % kSteps * kStep);
      if (!Bounded || k + first + own_k_ < params.k)
        tile[i / kSteps][i % kSteps] = Gpu::load_once(rows_[i / kSteps] + k + first);
    }
    return tile;
  }

  [[nodiscard]] TW_DEVICE WeightRuns<Op> decode(const TW_THREAD Tile& tile, int step) const {
    WeightRuns<Op> runs;
    TW_UNROLL
    for (int i = 0; i < Op::kRowsPerLane; ++i) runs[i] = convert<Input, Op::kOperand, kRun>(tile[i][step]);
    return runs;
  }

 private:
  Array<const TW_GLOBAL uint16_t*, Op::kRowsPerLane> rows_;
  int own_k_;
};

/// A weight in the `rows` layout. A lane's chunk is consecutive k of one row, so the quarters have different group
/// scales, and those are multiplied into the weights.
template <class Gpu, class Op, class Format>
class RowsLoader {
  TW_STATIC int kBits = Format::info().bits;
  TW_STATIC int kOwn = 8 * kChunkBytes / kBits;
  TW_STATIC Scaling kScaling = Format::info().scaling;

 public:
  TW_STATIC int kSteps = kOwn / kRun, kStepsPerScale = kScaling == Scaling::rows_or_blocks ? kSteps : 0;
  TW_STATIC float kPrescale = 1.0F;

  struct Tile {
    Array<Chunk, Op::kRowsPerLane> codes;
    Array<uint32_t, Op::kRowsPerLane> group_scales;
    Array<float, 2> block_scales;
  };

  static TW_FN int first_k(int quarter, int step) { return (quarter * kOwn) + (step * kRun); }

  TW_DEVICE void start(const TW_THREAD Params& params, LaneCoord coord, int first) {
    const PackedRef weight = expert_of(params.packed, coord.weight);
    own_k_ = first_k(Op::quarter(coord.lane), 0);
    TW_UNROLL
    for (int i = 0; i < Op::kRowsPerLane; ++i) {
      const int64_t row = weight_row(params, coord.first_row + first + Op::row(coord.lane, i));
      codes_[i] = weight.codes + (row * (params.k * kBits / 8));
      if constexpr (kScaling == Scaling::affine_groups) {
        scales_[i] = weight.group_words + group_word_index(weight, WeightLayout::rows, row, 0);
      } else if constexpr (kScaling == Scaling::group_bytes) {
        scales_[i] = weight.group_scales + (row * (params.k / Format::info().group_size));
      }
    }
    if constexpr (kStepsPerScale > 0) blocks_.start(params, coord, first);
  }

  TW_DEVICE void prefetch(const TW_THREAD Params& /*params*/, int k, int ahead) const {
    TW_UNROLL
    for (int i = 0; i < Op::kRowsPerLane; ++i) Gpu::prefetch(codes_[i] + ((k + ahead + own_k_) * kBits / 8));
  }

  template <bool Bounded>
  [[nodiscard]] TW_DEVICE Tile load(const TW_THREAD Params& params, int k, int ahead) const {
    Tile tile{};
    if constexpr (kStepsPerScale > 0) tile.block_scales = blocks_.load(k);
    const auto first = static_cast<uint32_t>(k + own_k_) + ahead;
    if (Bounded && k + ahead + own_k_ >= params.k) return tile;
    TW_UNROLL
    for (int i = 0; i < Op::kRowsPerLane; ++i) {
      tile.codes[i] = Gpu::load_once(codes_[i] + (first / (8 / kBits)));
      if constexpr (kScaling == Scaling::affine_groups) {
        tile.group_scales[i] =
            static_cast<const TW_GLOBAL uint32_t*>(scales_[i])[group_word::entry_of(first, params.packed.group_span)];
      } else if constexpr (kScaling == Scaling::group_bytes) {
        tile.group_scales[i] =
            static_cast<const TW_GLOBAL Bits<kOwn / Format::info().group_size>*>(scales_[i])[first / kOwn];
      }
    }
    return tile;
  }

  [[nodiscard]] TW_DEVICE WeightRuns<Op> decode(const TW_THREAD Tile& tile, int step) const {
    WeightRuns<Op> runs;
    TW_UNROLL
    for (int i = 0; i < Op::kRowsPerLane; ++i) {
      uint32_t scale = tile.group_scales[i];
      if constexpr (kScaling == Scaling::group_bytes)
        scale = (scale >> (step * kRun / Format::info().group_size * 8)) & 0xFFU;
      Array<float, kRun> values;
      TW_UNROLL
      for (int j = 0; j < kRun; ++j) {
        const int bit = ((step * kRun) + j) * kBits;
        values[j] = Format::value((tile.codes[i].word[bit / 32] >> (bit % 32)) & ((1U << kBits) - 1), scale);
      }
      runs[i] = encode<Op::kOperand>(values);
    }
    return runs;
  }

  static TW_FN float scale(const TW_THREAD Tile& tile, int /*step*/, bool lower) {
    return lower ? tile.block_scales[1] : tile.block_scales[0];
  }

 private:
  Array<const TW_GLOBAL uint8_t*, Op::kRowsPerLane> codes_;
  Array<const TW_GLOBAL void*, Op::kRowsPerLane> scales_;
  BlockScales blocks_;
  int own_k_;
};

}  // namespace tilewright::stream
