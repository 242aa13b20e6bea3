// The `stream` body's loader of weights in NVIDIA's `fragments` layout. A k-tile is one block, of which lane 4g + t
// takes chunk t of the rows g and g + 8. The values are exact, and other scales multiply the accumulators.
#pragma once

#include "kernels/formats/pair_decoders.hpp"
#include "kernels/gemm/stream/loaders.hpp"

namespace tilewright::stream {

/// With `ShortGroups`, each step has an affine group of its own.
template <class Gpu, class Op, class Format, bool ShortGroups>
class FragmentsLoader {
  using Decoder = pairs::Decoder<Format, Op::kOperand>;
  static constexpr FormatInfo kInfo = Format::info();
  static constexpr bool kHasBlocks = kInfo.scaling == Scaling::rows_or_blocks;
  static constexpr bool kHasWords = kInfo.scaling == Scaling::affine_groups;
  static constexpr int kScaleWords = fragments::scale_bytes_per_pair(kInfo) / 4;
  static constexpr bool kDecodesScales = kScaleWords > 0 && kInfo.scale_type == DType::e4m3;

 public:
  static constexpr int kSteps = fragments::kBlock / kStep;
  static constexpr int kStepsPerScale = kDecodesScales ? 0 : (ShortGroups || kScaleWords > 0 ? 1 : kSteps);
  static constexpr float kPrescale = Decoder::kPrescale;

  struct Tile {
    Array<Chunk, kInfo.bits / 4> codes;
    Array<Words<2>, ShortGroups ? 2 : 1> scales;
  };

  static TW_FN int first_k(int quarter, int step) {
    return kRun * (kInfo.bits == 8 ? (2 * quarter) + step : quarter + (4 * step));
  }

  /// A wave's fragments lie in one block, so all their addresses are constant offsets from those of the first.
  TW_DEVICE void start(const Params& params, LaneCoord coord, int first) {
    const PackedRef weight = expert_of(params.packed, coord.weight);
    const auto last_block = static_cast<int>(fragments::row_blocks(params.n, params.gated) - 1);
    const int row_block = lesser(coord.first_row / fragments::kBlock, last_block);
    const fragments::Place at{int64_t{row_block} * ceil_div(params.k, fragments::kBlock) * kBlockBytes,
                              (coord.first_row % fragments::kBlock) + Op::row(coord.lane, 0), 0};
    quarter_ = Op::quarter(coord.lane);
    codes_ = (weight.codes + at.block + fragments::chunk_offset(kInfo.bits == 8 ? at.row : at.row_pair(), quarter_)) +
             (first * fragments::code_bytes(kInfo) / fragments::kBlock);
    if constexpr (kHasBlocks) blocks_.start(params, coord, first);
    if constexpr (kHasWords)
      scales_ = weight.group_words +
                group_word_index(weight, WeightLayout::fragments, (row_block * fragments::kBlock) + at.row, 0) + first;
    if constexpr (kScaleWords > 0)
      scales_ = weight.codes + fragments::scale_offset(at, kInfo) + (first / 2 * 4 * kScaleWords);
  }

  TW_DEVICE void prefetch(const Params& params, int k, int ahead) const {
    for (int i = 0; i < kInfo.bits / 4; ++i) Gpu::prefetch(codes_at(k, ahead, i));
    if constexpr (!kHasBlocks) Gpu::prefetch(scales_at(params, k, ahead));
  }

  /// The layout's padding stands for the end of k.
  template <bool Bounded>
  [[nodiscard]] TW_DEVICE Tile load(const Params& params, int k, int ahead) const {
    Tile tile{};
    TW_UNROLL
    for (int i = 0; i < kInfo.bits / 4; ++i) tile.codes[i] = Gpu::load_once(codes_at(k, ahead, i));
    if constexpr (kHasBlocks) {
      tile.scales[0] = bit_cast<Words<2>>(blocks_.load(k));
    } else if constexpr (kScaleWords == 1) {
      tile.scales[0].word[0] = load_words<1>(scales_at(params, k, ahead)).word[0];
    } else {
      TW_UNROLL
      for (int i = 0; i < (ShortGroups ? 2 : 1); ++i)
        tile.scales[i] = load_words<2>(scales_at(params, k, ahead) + (i * 4 * fragments::kBlock));
    }
    return tile;
  }

  [[nodiscard]] TW_DEVICE WeightRuns<Op> decode(const Tile& tile, int step) const {
    WeightRuns<Op> runs;
    TW_UNROLL
    for (int row = 0; row < 2; ++row) {
      uint32_t term = 0;
      if constexpr (kHasWords) term = Decoder::term(tile.scales[ShortGroups ? step : 0].word[row]);
      if constexpr (kDecodesScales)
        term = pairs::repeat_half(Decoder::terms(tile.scales[0].word[step], quarter_ / 2), row);
      TW_UNROLL
      for (int i = 0; i < 4; ++i) {
        runs[row].word[i] = kInfo.bits == 8 ? Decoder::pair(tile.codes[kInfo.bits / 8 * row].word[i], step, term)
                                            : Decoder::pair(tile.codes[0].word[i], (2 * step) + row, term);
      }
    }
    return runs;
  }

  static TW_DEVICE float scale(const Tile& tile, int step, bool lower) {
    if constexpr (kScaleWords > 0)
      return from_e8m0(static_cast<uint8_t>(tile.scales[0].word[0] >> ((lower ? 16 : 0) + (8 * step))));
    const uint32_t word = tile.scales[ShortGroups ? step : 0].word[lower ? 1 : 0];
    return kHasWords ? group_word::scale_of(word) : bit_cast<float>(word);
  }

 private:
  static constexpr int kBlockBytes = fragments::block_bytes(kInfo);

  static TW_DEVICE uint32_t block_offset(int k) { return static_cast<uint32_t>(k) * (kBlockBytes / fragments::kBlock); }

  [[nodiscard]] TW_DEVICE const uint8_t* codes_at(int k, int ahead, int row) const {
    return codes_ + block_offset(k) + block_offset(ahead) + (row * 8 * fragments::kLineBytes);
  }

  [[nodiscard]] TW_DEVICE const uint8_t* scales_at(const Params& params, int k, int ahead) const {
    const auto* first = static_cast<const uint8_t*>(scales_);
    if constexpr (!kHasWords) return first + block_offset(k) + block_offset(ahead);
    const auto entry =
        static_cast<uint32_t>(k + ahead) >> group_word::span_shift(ShortGroups ? kStep : params.packed.group_span);
    return first + (entry * 4 * fragments::kBlock);
  }

  const uint8_t* codes_;
  const void* scales_;
  BlockScales blocks_;
  int quarter_;
};

}  // namespace tilewright::stream
