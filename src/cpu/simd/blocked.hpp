// The cache-blocked matrix product. Either operand may be the packed one, and the sums' bits are the same.
#pragma once

#include "cpu/simd/amx.hpp"
#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/multiply.hpp"
#include "cpu/simd/transpose.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

template <class Op>
concept OnTiles = requires { typename Op::Unit; };

template <class Op>
class BlockedTile {
 public:
  BlockedTile(const GemmProblem& problem, const Tile& tile, bool packs_weights, Scratch& scratch)
      : k_(problem.k),
        depth_(chunk_depth(problem)),
        packs_weights_(packs_weights),
        packed_(problem, tile, packs_weights, Op::kAsStored),
        broadcast_(problem, tile, !packs_weights, Op::kAsStored),
        width_(round_up(packed_.count(), kLineUnit)),
        line_words_(k_ < depth_ ? words_at(0) : kChunk),
        block_depth_(kBlockLines / width_ * depth_),
        epilogue_(problem, tile, scratch),
        fuses_epilogue_(std::is_same_v<Op, FloatOp> && packs_weights && epilogue_.only_adds_biases()),
        scratch_(scratch) {}

  void run() {
    for (int64_t begin = 0; begin == 0 || begin < k_; begin += block_depth_) {
      const int64_t end = lesser(k_, begin + block_depth_);
      const auto chunks = static_cast<int>(greater<int64_t>(1, ceil_div(end - begin, depth_)));
      for (int chunk = 0; chunk < chunks; ++chunk) pack(chunk, begin + (chunk * depth_));
      for (int line = 0; line < broadcast_.count(); line += Op::kStrip) {
        float* acc = scratch_.acc + (packs_weights_ && k_ <= block_depth_ ? 0 : line * width_);
        const int lines = lesser(Op::kStrip, broadcast_.count() - line);
        if (packs_weights_ && end == k_) epilogue_.prepare(line + Op::kStrip, Op::kStrip);
        for (int chunk = 0; chunk < chunks; ++chunk) {
          const int64_t k = begin + (chunk * depth_);
          multiply_strip(
              line, chunk, k, acc,
              chunk + 1 < chunks ? broadcast_.ahead(line, k + depth_) : broadcast_.ahead(line + Op::kStrip, begin));
        }
        if (packs_weights_ && end == k_ && !fuses_epilogue_) epilogue_.finish(line, lines, acc, width_);
      }
    }
    if (!packs_weights_) finish_transposed();
  }

 private:
  static constexpr int kLineUnit = OnTiles<Op> ? kAmxSide : kLanes;
  static constexpr int kWordUnit = OnTiles<Op> ? kAmxSide : 4;
  static constexpr int kPanelLines = OnTiles<Op> ? 2 * kAmxSide : kPanel;
  static constexpr int kBlockLines = OnTiles<Op> ? kPackedWords / kChunk : kMaxPackedLines;

  /// A convolution's chunks divide a row of the filter if they can, so that each lies in one run of the image.
  static int chunk_depth(const GemmProblem& problem) {
    const int64_t run = problem.is_conv ? int64_t{problem.conv.filter_width} * problem.conv.channels : 0;
    if (OnTiles<Op> || run < kChunk / 2 || run % (4 * ceil_div(run, kChunk)) != 0) return kChunk * Op::kPerWord;
    return static_cast<int>(run / ceil_div(run, kChunk));
  }

  [[nodiscard]] int depth_at(int64_t k) const { return static_cast<int>(lesser<int64_t>(depth_, k_ - k)); }
  [[nodiscard]] int words_at(int64_t k) const { return round_up(ceil_div(depth_at(k), Op::kPerWord), kWordUnit); }
  [[nodiscard]] float* panel_at(int chunk, int line) const {
    return scratch_.packed + (((chunk * width_) + line) * line_words_);
  }

  /// A chunk of `count` lines, where they lie if that will do, and otherwise in the scratch strip.
  [[nodiscard]] TW_SIMD_INLINE Strip strip_of(const Lines& operand, int line, int count, int64_t k) const {
    if (const Strip strip = operand.in_place(line, count, k, depth_at(k)); strip.words != nullptr) return strip;
    operand.load(line, count, k, depth_at(k), words_at(k), scratch_.strip);
    return {scratch_.strip, kChunk};
  }

  void pack(int chunk, int64_t k) {
    const int words = words_at(k);
    const bool across = packed_.side_by_side();
    if (across) pack_across(chunk, k, words);
    for (int line = 0; line < width_; line += kPanelLines) {
      const int width = lesser(kPanelLines, width_ - line);
      float* panel = panel_at(chunk, line);
      for (int i = 0; i < width && !across; i += kLanes) {
        pack_lines(strip_of(packed_, line + i, kLanes, k), words, panel + i, width);
      }
      if constexpr (requires { Op::arrange_panel; }) Op::arrange_panel(panel, width, words);
      if constexpr (Op::kCorrected) {
        for (int i = 0; i < width; i += kLanes) {
          store(Op::lane_corrections(panel + i, width, words), scratch_.corrections + (chunk * width_) + line + i);
        }
      }
    }
  }

  void pack_across(int chunk, int64_t k, int words) {
    for (int word = 0; word < words; ++word) {
      const float* const from = packed_.across(width_, k + (word * Op::kPerWord), scratch_.strip);
      pack_word<kPanelLines>(from, width_ - kLanes, word, panel_at(chunk, 0), line_words_);
    }
  }

  /// A tile product is too short to prefetch a strip by itself, so the panels share that. The strips likewise share the
  /// lines that will be packed next.
  void multiply_strip(int line, int chunk, int64_t k, float* acc, const Ahead& ahead)
    requires OnTiles<Op>
  {
    const int lines = round_up(lesser(Op::kStrip, broadcast_.count() - line), kAmxSide);
    const int panels = ceil_div(width_, kPanelLines);
    const int strips = ceil_div(broadcast_.count(), Op::kStrip);
    const int64_t next = k + block_depth_;
    const int of_strip = ceil_div(Op::kStrip, panels);
    const int of_panel = next < k_ ? ceil_div(kPanelLines, strips) : 0;
    Strip strip = broadcast_.tiles_in_place(line, lines, k, depth_at(k));
    if (strip.words == nullptr) strip = strip_of(broadcast_, line, lines, k);
    TileProduct product{.strip = strip,
                        .words = words_at(k),
                        .pitch = width_,
                        .first = k == 0,
                        .next_strip = {.ahead = ahead},
                        .next_block = {.ahead = of_panel > 0 ? packed_.ahead(0, next) : Ahead{}}};
    for (int lane = 0; lane < width_; lane += kPanelLines) {
      product.panel = panel_at(chunk, lane);
      product.acc = acc + lane;
      product.next_strip.first = lane / kPanelLines * of_strip;
      product.next_strip.lines = lesser(of_strip, Op::kStrip - product.next_strip.first);
      product.next_block.first = lane + (line / Op::kStrip * of_panel);
      product.next_block.lines = lesser(of_panel, lane + kPanelLines - product.next_block.first);
      Op::multiply(product, lines, width_ - lane);
    }
  }

  void multiply_strip(int line, int chunk, int64_t k, float* acc, const Ahead& ahead)
    requires(!OnTiles<Op>)
  {
    const int words = words_at(k);
    const Strip strip = strip_of(broadcast_, line, Op::kStrip, k);
    float corrections[Op::kStrip] = {};
    if constexpr (Op::kCorrected) {
      for (int i = 0; i < Op::kStrip; ++i) corrections[i] = Op::prepare_line(scratch_.strip + (i * kChunk), words);
    }
    Product product{.strip = strip,
                    .words = words,
                    .pitch = width_,
                    .first = k == 0,
                    .line_corrections = corrections,
                    .ahead = ahead};
    float* const out = fuses_epilogue_ && k + depth_ >= k_ ? epilogue_.row_of_out(line) : nullptr;
    product.out_pitch = epilogue_.out_pitch();
    product.rows = broadcast_.count() - line;
    const bool packs_again = k + block_depth_ < k_;
    for (int lane = 0; lane < width_; lane += kPanel) {
      product.out = out != nullptr ? out + lane : nullptr;
      product.biases = scratch_.biases + lane;
      product.panel = panel_at(chunk, lane);
      product.acc = acc + lane;
      product.lane_corrections = scratch_.corrections + (chunk * width_) + lane;
      multiply_panel<Op>(product, width_ - lane);
      product.ahead = packs_again ? packed_ahead(line, lane, k) : Ahead{};
    }
  }

  /// The first panel's product prefetches the next strip. In a block's last strips, the others share out the lines that
  /// will be packed next.
  [[nodiscard]] Ahead packed_ahead(int line, int lane, int64_t k) const {
    const int strips_left = (broadcast_.count() - 1 - line) / Op::kStrip;
    const int first = ((strips_left * (ceil_div(width_, kPanel) - 1)) + (lane / kPanel)) * Op::kStrip;
    return first < packed_.count() ? packed_.ahead(first, k + block_depth_) : Ahead{};
  }

  void finish_transposed() {
    constexpr int kPitch = kMaxLines + kSlack;
    for (int row = 0; row < packed_.count(); row += 4) {
      for (int line = 0; line < broadcast_.count(); line += kLanes) {
        transpose_blocks<Floats>(scratch_.acc + (line * width_) + row, width_ * 4, scratch_.turned + line, kPitch * 4);
      }
      epilogue_.finish(row, lesser(4, packed_.count() - row), scratch_.turned, kPitch);
    }
  }

  int64_t k_;
  int depth_;  ///< This is a chunk's extent along k.
  bool packs_weights_;
  Lines packed_, broadcast_;
  int width_;       ///< This counts the packed rows, rounded up to whole vectors.
  int line_words_;  ///< A packed line has room for this many. Shallow panels touch, so that they share no cache sets.
  int64_t block_depth_;  ///< A narrow block is deeper, so that the broadcast operand is read in longer runs.
  TileEpilogue epilogue_;
  bool fuses_epilogue_;  ///< If true, the microkernel stores the results.
  Scratch& scratch_;
};

template <class Op>
void blocked_with(const GemmProblem& problem, const Tile& tile, bool packs_weights, Scratch& scratch) {
  BlockedTile<Op> blocked(problem, tile, packs_weights, scratch);
  if constexpr (OnTiles<Op>) {
    const typename Op::Unit configured;
    blocked.run();
  } else {
    blocked.run();
  }
}

inline void blocked(const GemmProblem& problem, const Tile& tile, bool packs_weights, Scratch& scratch) {
  (problem.a.dtype == DType::i8 ? blocked_with<IntegerOp> : blocked_with<FloatOp>)(problem, tile, packs_weights,
                                                                                   scratch);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
