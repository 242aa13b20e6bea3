// A bf16 convolution on AMX with no im2col matrix: tile registers are loaded straight from a padded patch of the image.
//
// The patch has a plane for each 32 channels, each frame of the filter and each phase of the strides, and a position in
// a plane is one row of a tile register. Every tap is then one offset into the patch. Outputs take the planes' pitch
// too, so a tile register runs on across lines of the image, and the few sums between two lines are dropped.
#pragma once

#include <numeric>

#include "cpu/simd/amx.hpp"
#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/multiply.hpp"
#include "cpu/simd/patch_tiles.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// Taps that meet the same phase of the stride share a plane, unless they lie so far apart that most of it would be
/// halo. Position i of plane p is the input at p * dilation + i * stride.
struct PhaseAxis {
  PhaseAxis(const PatchAxis& axis, int taps) : outputs(axis.outputs), stride(axis.stride), dilation(axis.dilation) {
    phases = lesser(taps, stride / std::gcd(stride, dilation));
    if (shift_of(taps - 1) > outputs) phases = taps;
    extent = outputs + static_cast<int>(shift_of(taps - 1));
  }

  [[nodiscard]] int64_t shift_of(int tap) const { return int64_t{tap / phases * phases} * dilation / stride; }
  [[nodiscard]] int64_t input_at(int phase, int position) const {
    return (phase * int64_t{dilation}) + (position * int64_t{stride});
  }

  int outputs, stride, dilation, phases, extent;
};

template <class Op>
class AmxPatchConv {
 public:
  AmxPatchConv(const GemmProblem& problem, const Tile& tile, Scratch& scratch)
      : problem_(problem),
        conv_(problem.conv),
        tile_(tile),
        taps_(conv_.filter_depth * conv_.filter_height * conv_.filter_width),
        slices_(ceil_div(conv_.channels, kAmxChannels)),
        words_(taps_ * slices_ * kAmxSide),
        width_(round_up(tile.cols, kAmxSide)),
        epilogue_(problem, tile, scratch),
        scratch_(scratch) {
    const Lines filters(problem, tile, /*weights=*/true, /*as_stored=*/true);
    for (int line = 0; line < width_; line += kLanes) pack(filters, line);
  }

  void run() const {
    int cols = lesser(conv_.out_width, kMostCols);
    while (cols > 1 && patch_words(1, cols) > kMostPatchWords) cols = ceil_div(cols, 2);
    int rows = 1;
    while (rows < conv_.out_height &&
           patch_words(rows + 1, cols) <= (rows * cols < kUsualPixels ? kMostPatchWords : kUsualPatchWords)) {
      ++rows;
    }
    rows = ceil_div(conv_.out_height, ceil_div(conv_.out_height, rows));
    for_each_tile(*this, conv_, tile_.row, tile_.row + tile_.rows, rows, cols);
  }

  void tile(int64_t first, const PatchAxis& rows, const PatchAxis& cols) const {
    const PhaseAxis y(rows, conv_.filter_height);
    const PhaseAxis x(cols, conv_.filter_width);
    const im2col::Anchor anchor = im2col::anchor_of(conv_, first);
    load_patch(anchor, y, x);
    int offsets[kMaxAmxPatchSteps];
    im2col::Tap tap{};
    for (int i = 0; i < taps_; ++i, tap = im2col::advance(conv_, tap, conv_.channels)) {
      const int plane = (((tap.t * y.phases) + (tap.r % y.phases)) * x.phases) + (tap.s % x.phases);
      const int64_t position = (((plane * y.extent) + y.shift_of(tap.r)) * x.extent) + x.shift_of(tap.s);
      for (int slice = 0; slice < slices_; ++slice) {
        offsets[(slice * taps_) + i] = static_cast<int>((slice * slice_words(y, x)) + (position * kAmxSide));
      }
    }
    TileProduct product{.offsets = offsets, .words = words_, .pitch = width_, .first = true};
    const int positions = ((y.outputs - 1) * x.extent) + x.outputs;
    Share inputs = next_inputs(anchor, y, ceil_div(positions, Op::kStrip) * ceil_div(width_, kPanelLines));
    for (int start = 0; start < positions; start += Op::kStrip) {
      const int lines = lesser(Op::kStrip, positions - start);
      product.strip = {scratch_.packed + (start * kAmxSide), kAmxSide};
      for (int lane = 0; lane < width_; lane += kPanelLines, inputs.first += inputs.lines * steps()) {
        product.panel = scratch_.acc + (lane * words_);
        product.acc = scratch_.turned + lane;
        product.next_strip = inputs;
        product.next_block =
            outputs_from(first + (start / x.extent * int64_t{conv_.out_width}) + (start % x.extent), lane);
        Op::multiply(product, lines, width_ - lane);
      }
      for (int row = start / x.extent; row * x.extent < start + lines; ++row) {
        const int begin = greater(start, row * x.extent);
        const int end = lesser(start + lines, (row * x.extent) + x.outputs);
        const int64_t pixel = first + (row * int64_t{conv_.out_width}) + begin - (row * x.extent);
        epilogue_.finish(static_cast<int>(pixel - tile_.row), end - begin, scratch_.turned + ((begin - start) * width_),
                         width_);
      }
    }
  }

 private:
  static constexpr int kPanelLines = 2 * kAmxSide;
  static constexpr int kRowBytes = 4 * kAmxSide;
  static constexpr int kMostCols = 1024;
  static constexpr int kUsualPixels = 256;  ///< With fewer, too much of a patch would be halo.
  static constexpr int kUsualPatchWords = 32 * 1024;
  static constexpr int kMostPatchWords = kPackedWords - (kAmxSide * kAmxSide);  ///< The last tile may run on.
  static_assert(Op::kStrip * kMaxPackedLines <= sizeof(Scratch::turned) / sizeof(float));

  [[nodiscard]] int steps() const { return taps_ * slices_; }

  /// The planes of 32 channels take this many. An odd number of rows keeps the slices in different cache sets.
  [[nodiscard]] int64_t slice_words(const PhaseAxis& y, const PhaseAxis& x) const {
    return ((int64_t{conv_.filter_depth} * y.phases * x.phases * y.extent * x.extent) | 1) * kAmxSide;
  }

  [[nodiscard]] int64_t patch_words(int rows, int cols) const {
    // A smaller tile may give each tap its own plane, and that must fit too.
    const auto most = [](const PatchAxis& axis, int taps) {
      const PhaseAxis own(axis, taps);
      return greater(int64_t{own.phases} * own.extent, int64_t{taps} * (own.extent - own.outputs));
    };
    const int64_t plane = most(down(conv_, rows), conv_.filter_height) * most(across(conv_, cols), conv_.filter_width);
    return ((conv_.filter_depth * plane) + 1) * kAmxSide * slices_;
  }

  /// Packs a vector's worth of filters. A slice's taps come together, since they read the same few lines of the patch.
  void pack(const Lines& filters, int line) const {
    const int first = line / kPanelLines * kPanelLines;
    const int width = lesser(kPanelLines, width_ - first);
    float* const panel = scratch_.acc + (first * words_) + line - first;
    for (int tap = 0; tap < taps_; ++tap) {
      for (int slice = 0; slice < slices_; ++slice) {
        const int64_t k = (int64_t{tap} * conv_.channels) + (slice * kAmxChannels);
        const int depth = lesser(kAmxChannels, conv_.channels - (slice * kAmxChannels));
        Strip strip = filters.tiles_in_place(line, kLanes, k, depth);
        if (strip.words == nullptr) {
          filters.load(line, kLanes, k, depth, kAmxSide, scratch_.strip, kAmxSide);
          strip = {scratch_.strip, kAmxSide};
        }
        pack_lines(strip, kAmxSide, panel + (((slice * taps_) + tap) * kAmxSide * width), width);
      }
    }
  }

  void load_patch(im2col::Anchor anchor, const PhaseAxis& y, const PhaseAxis& x) const {
    const int64_t image = (tile_.batch * problem_.a.batch_stride) + anchor.offset;
    const int64_t pitch = slice_words(y, x);
    float* to = scratch_.packed;
    for (int plane = 0; plane < conv_.filter_depth * y.phases * x.phases; ++plane) {
      const int64_t dz = plane / x.phases / y.phases * int64_t{conv_.dilation_d};
      const int64_t left = x.input_at(plane % x.phases, 0);
      for (int i = 0; i < y.extent; ++i) {
        const int64_t dy = y.input_at(plane / x.phases % y.phases, i);
        const bool on_a_line =
            anchor.z + dz >= 0 && anchor.z + dz < conv_.depth && anchor.y + dy >= 0 && anchor.y + dy < conv_.height;
        const int64_t line = image + (dz * conv_.frame_stride) + (dy * conv_.row_stride);
        for (int64_t j = 0, dx = left; j < x.extent; ++j, dx += x.stride, to += kAmxSide) {
          const bool inside = on_a_line && anchor.x + dx >= 0 && anchor.x + dx < conv_.width;
          load_pixel(inside ? address(problem_.a.data, DType::bf16, line + (dx * conv_.pixel_stride)) : nullptr, to,
                     pitch);
        }
      }
    }
  }

  /// Null stands for padding. Zeros fill the last slice.
  TW_SIMD_INLINE void load_pixel(const uint8_t* from, float* to, int64_t pitch) const {
    const int channels = from != nullptr ? conv_.channels : 0;
    const int slices = slices_;
    for (int slice = 0; slice < slices; ++slice, to += pitch) {
      const int left = channels - (slice * kAmxChannels);
      TW_UNROLL_ALL
      for (int i = 0; i < kAmxSide; i += kLanes) {
        store(left >= kAmxChannels ? load(from + (slice * kRowBytes) + (4 * i)) : splat(0.0F), to + i);
      }
      if (left > 0 && left < kAmxChannels) copy_elements<uint16_t>(from + (slice * kRowBytes), 1, left, to);
    }
  }

  /// The lines of the image that the next tile down adds, shared among this one's products.
  [[nodiscard]] Share next_inputs(im2col::Anchor anchor, const PhaseAxis& y, int products) const {
    if (conv_.pixel_stride > 2 * int64_t{conv_.channels}) return {};
    const int64_t below = ((y.outputs - 1) * int64_t{y.stride}) + ((conv_.filter_height - 1) * int64_t{y.dilation}) + 1;
    const int64_t offset = (tile_.batch * problem_.a.batch_stride) + anchor.offset + (below * conv_.row_stride) +
                           (conv_.frame_stride * conv_.dilation_d * (conv_.filter_depth - 1));
    const int64_t bytes = 2 * conv_.width * conv_.pixel_stride * y.outputs * lesser(y.stride, conv_.filter_height);
    return share_of(reinterpret_cast<uintptr_t>(problem_.a.data) + (2 * offset), kRowBytes,
                    ceil_div(bytes, int64_t{kRowBytes} * products));
  }

  /// The memory that a product's results will go to.
  [[nodiscard]] Share outputs_from(int64_t pixel, int lane) const {
    const MatrixRef& out = problem_.epilogue.out;
    const int size = size_of(out.dtype);
    const int64_t offset = offset_of(out, tile_.batch, pixel, tile_.col + lane);
    return share_of(reinterpret_cast<uintptr_t>(out.data) + (offset * size), out.row_stride * size, Op::kStrip);
  }

  /// Deals `count` cache lines, which lie `pitch` bytes apart, to the steps of a product.
  [[nodiscard]] Share share_of(uintptr_t start, int64_t pitch, int64_t count) const {
    constexpr int64_t kMostInStep = 8;
    const auto lines = static_cast<int>(lesser(kMostInStep, ceil_div(count, steps())));
    return {.ahead = {start, pitch, lines * pitch}, .lines = lines};
  }

  const GemmProblem& problem_;
  const ConvGeometry conv_;
  const Tile& tile_;
  int taps_;
  int slices_;  ///< A pixel's channels fill this many rows of a tile register.
  int words_;   ///< A packed filter has this many.
  int width_;   ///< This counts the filters, rounded up to whole tile registers.
  TileEpilogue epilogue_;
  Scratch& scratch_;
};

template <class Op>
void amx_patch(const GemmProblem& problem, const Tile& tile, Scratch& scratch) {
  const AmxPatchConv<Op> conv(problem, tile, scratch);
  const typename Op::Unit configured;
  conv.run();
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
