// A channels-last convolution with no im2col matrix. Every tap is one offset into a padded patch of the image, from
// which the microkernel broadcasts. That pays where gathering a row of the matrix would cost as much as multiplying it.
#pragma once

#include <algorithm>

#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/multiply.hpp"
#include "cpu/simd/patch_tiles.hpp"
#include "cpu/simd/transpose.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

class PatchConv {
 public:
  PatchConv(const GemmProblem& problem, const FilterBlock& block, Scratch& scratch)
      : problem_(problem),
        conv_(problem.conv),
        block_(block),
        taps_(static_cast<int>(problem.k)),
        width_(round_up(block.filters, kLanes)),
        channels_(block.groups * conv_.channels),
        pitch_(channels_ % kCrowdedPitch == 0 ? channels_ + kMaxLanes : channels_),
        along_channels_(problem.n <= kFewFilters && problem.n < kLanes && conv_.channels % kLanes == 0),
        scratch_(scratch) {
    for (int group = 0; group < block.groups; ++group) pack(group);
  }

  /// A tile is whole lines or part of one, so that its outputs are evenly spaced.
  void run(int64_t pixel, int64_t last) const {
    int cols = lesser(conv_.out_width, kMostPixels);
    while (cols > kRun && patch_words(1, cols) > kUsualPatchWords) cols = round_up(cols / 2, kRun);
    int rows = 1;
    while (cols == conv_.out_width && rows < conv_.out_height && (rows + 1) * cols <= kMostPixels &&
           patch_words(rows + 1, cols) <= kUsualPatchWords) {
      ++rows;
    }
    for_each_tile(*this, conv_, pixel, last, rows, cols);
  }

  void tile(int64_t first, const PatchAxis& y, const PatchAxis& x) const {
    load_patch(im2col::anchor_of(conv_, first), y, x);
    int taps[kMaxPatchTaps];
    im2col::Tap tap{};
    for (int k = 0; k < taps_; tap = im2col::advance(conv_, tap, conv_.channels)) {
      const int start = ((((tap.t * y.extent) + y.of_tap(tap.r)) * x.extent) + x.of_tap(tap.s)) * pitch_;
      for (int c = 0; c < conv_.channels; ++c) taps[k++] = start + c;
    }
    int pixels[kMostPixels + kRun];
    int count = 0;
    for (int i = 0; i < y.outputs; ++i) {
      for (int j = 0; j < x.outputs; ++j) pixels[count++] = ((y.of_output(i) * x.extent) + x.of_output(j)) * pitch_;
    }
    std::fill_n(pixels + count, kRun, 0);
    for (int i = 0; i < count; i += kRun) convolve(first + i, pixels + i, lesser(kRun, count - i), taps);
  }

 private:
  static constexpr int kRun = 24;  ///< Each panel takes this many pixels in turn. It is a multiple of every strip.
  static constexpr int kFewFilters = 4;
  static constexpr int kMostPixels = 1024;
  static constexpr int kUsualPatchWords = 32 * 1024;
  static constexpr int kFilterPitch = kMaxPatchTaps + kMaxLanes;  ///< The rows fall in different cache sets.
  static constexpr int kCrowdedPitch = 128;  ///< Pixels a multiple of this apart would share a few of L1's sets.
  static_assert(2 * kRun * kMaxPatchTaps <= kAccumulatorWords);
  static_assert((kRun * kMaxPackedLines) + kSlack <= sizeof(Scratch::turned) / sizeof(float));

  /// A run of pixels times a panel of filters. `pixels` and `taps` are offsets in the patch.
  struct PanelProduct {
    const float* patch;
    const int *pixels, *taps;
    int count;
    const float *panel, *biases;
    float* sums;
    int64_t pitch;

    template <int Pixels>
    TW_SIMD_INLINE void locate(int first, const float* (&inputs)[Pixels]) const {
      TW_UNROLL_ALL
      for (int i = 0; i < Pixels; ++i) {
        inputs[i] = patch + pixels[first + i];
        asm("" : "+r"(inputs[i]));  // Otherwise GCC adds the pixel to each offset anew.
      }
    }
  };

  [[nodiscard]] int64_t patch_words(int rows, int cols) const {
    return int64_t{conv_.filter_depth} * down(conv_, rows).extent * across(conv_, cols).extent * pitch_;
  }

  [[nodiscard]] float* panel_at(int group, int line) const {
    return scratch_.packed + (((group * width_) + line) * round_up(taps_, 4));
  }

  void pack(int group) const {
    const Tile tile{.batch = block_.group + group, .col = block_.filter, .cols = block_.filters};
    load_terms(problem_.epilogue.bias, tile.batch, tile.col, tile.cols, 0.0F, scratch_.biases + (group * width_));
    const Lines filters(problem_, tile, true);
    if (along_channels_) return filters.load(0, kFewFilters, 0, taps_, taps_, scratch_.packed, kFilterPitch);
    for (int line = 0; line < width_; line += kLanes) {
      const int first = line / kPanel * kPanel;
      const int width = lesser(kPanel, width_ - first);
      for (int k = 0; k < taps_; k += kChunk) {
        const int depth = lesser(kChunk, taps_ - k);
        filters.load(line, kLanes, k, depth, round_up(depth, 4), scratch_.strip);
        pack_lines({scratch_.strip, kChunk}, depth, panel_at(group, first) + (k * width) + line - first, width);
      }
    }
  }

  void load_patch(im2col::Anchor anchor, const PatchAxis& y, const PatchAxis& x) const {
    const MatrixRef& image = problem_.a;
    const bool is_one_run = x.is_interval && conv_.pixel_stride == channels_ && pitch_ == channels_;
    float* to = scratch_.acc;
    for (int t = 0; t < conv_.filter_depth; ++t) {
      const int64_t dz = t * int64_t{conv_.dilation_d};
      for (int i = 0; i < y.extent; ++i, to += x.extent * pitch_) {
        const int64_t dy = y.input_at(i);
        if (anchor.z + dz < 0 || anchor.z + dz >= conv_.depth || anchor.y + dy < 0 || anchor.y + dy >= conv_.height) {
          fill(to, x.extent * pitch_, 0.0F);
          continue;
        }
        const int64_t line =
            (block_.group * image.batch_stride) + anchor.offset + (dz * conv_.frame_stride) + (dy * conv_.row_stride);
        for (int j = 0, pixels = 1; j < x.extent; j += pixels) {
          const int64_t dx = x.input_at(j);
          const int64_t left = conv_.width - anchor.x - dx;
          const bool inside = anchor.x + dx >= 0 && left > 0;
          pixels = inside && is_one_run ? static_cast<int>(lesser<int64_t>(left, x.extent - j)) : 1;
          if (inside) {
            widen(image.data, image.dtype, line + (dx * conv_.pixel_stride), 1, pixels * channels_, to + (j * pitch_));
          } else {
            fill(to + (j * pitch_), channels_, 0.0F);
          }
        }
      }
    }
  }

  void convolve(int64_t first, const int* pixels, int count, const int* taps) const {
    const EpilogueParams& params = problem_.epilogue;
    const bool is_direct = stores_plain_floats(params) && width_ == block_.filters;
    const int64_t pitch = is_direct ? params.out.row_stride : block_.groups * width_;
    float* const sums =
        is_direct ? static_cast<float*>(params.out.data) + offset_of(params.out, block_.group, first, block_.filter)
                  : scratch_.turned;
    for (int group = 0; group < block_.groups; ++group) {
      for (int line = 0; line < width_; line += kPanel) {
        const int output = (group * width_) + line;
        multiply_panel({.patch = scratch_.acc + (group * conv_.channels),
                        .pixels = pixels,
                        .taps = taps,
                        .count = count,
                        .panel = panel_at(group, line),
                        .biases = scratch_.biases + output,
                        .sums = sums + output,
                        .pitch = pitch},
                       width_ - line);
      }
    }
    if (is_direct) return;
    activate(params.activation, sums, count * static_cast<int>(pitch));
    for (int i = 0; i < count; ++i) {
      write_out(params, &MatrixRef::col_stride, block_.group, first + i, block_.filter, sums + (i * pitch),
                block_.groups * block_.filters, scratch_);
    }
  }

  template <int Vectors = kPanelVectors>
  TW_SIMD_INLINE void multiply_panel(const PanelProduct& product, int width) const {
    if constexpr (Vectors > 1) {
      if (width < Vectors * kLanes) return multiply_panel<Vectors - 1>(product, width);
    }
    if (Vectors == 1 && along_channels_) {
      return block_.filters == 1 ? multiply_along_channels<8, 1>(product)
                                 : multiply_along_channels<3, kFewFilters>(product);
    }
    multiply<Vectors == 1 ? 8 : 6, Vectors>(product);  // Fewer than eight sums would wait on their own results.
  }

  template <int Pixels, int Vectors>
  TW_NOINLINE void multiply(const PanelProduct& product) const {
    for (int first = 0; first < product.count; first += Pixels) {
      const float* inputs[Pixels];
      product.locate(first, inputs);
      Floats acc[Pixels][Vectors];
      TW_UNROLL_ALL
      for (int i = 0; i < Pixels; ++i) {
        TW_UNROLL_ALL
        for (int v = 0; v < Vectors; ++v) acc[i][v] = load(product.biases + (v * kLanes));
      }
      const float* panel = product.panel;
      for (const int *tap = product.taps, *const end = tap + taps_; tap < end; ++tap, panel += Vectors * kLanes) {
        const int64_t offset = *tap;
        Floats weights[Vectors];
        TW_UNROLL_ALL
        for (int v = 0; v < Vectors; ++v) weights[v] = load(panel + (v * kLanes));
        TW_UNROLL_ALL
        for (int i = 0; i < Pixels; ++i) {
          const Floats value = splat(inputs[i][offset]);
          TW_UNROLL_ALL
          for (int v = 0; v < Vectors; ++v) accumulate(value, weights[v], acc[i][v]);
        }
      }
      store_rows(acc, product.count - first, product.sums + (first * product.pitch), product.pitch);
    }
  }

  /// A few filters would leave most lanes of a panel idle, so vectors hold channels, and each output is a dot product.
  template <int Pixels, int Filters>
  TW_NOINLINE void multiply_along_channels(const PanelProduct& product) const {
    for (int first = 0; first < product.count; first += Pixels) {
      const float* inputs[Pixels];
      product.locate(first, inputs);
      Floats acc[Pixels][Filters];
      TW_UNROLL_ALL
      for (int i = 0; i < Pixels * Filters; ++i) acc[i / Filters][i % Filters] = splat(0.0F);
      for (int64_t k = 0; k < taps_; k += kLanes) {
        Floats values[Pixels];
        TW_UNROLL_ALL
        for (int i = 0; i < Pixels; ++i) values[i] = load(inputs[i] + product.taps[k]);
        TW_UNROLL_ALL
        for (int j = 0; j < Filters; ++j) {
          const Floats weights = load(product.panel + (j * kFilterPitch) + k);
          TW_UNROLL_ALL
          for (int i = 0; i < Pixels; ++i) accumulate(values[i], weights, acc[i][j]);
        }
      }
      TW_UNROLL_ALL
      for (int i = 0; i < Pixels; ++i) {
        Floats sums = splat(0.0F);
        TW_UNROLL_ALL
        for (unsigned j = 0; j < Filters; ++j) sums = lane_numbers() == j ? sum_in_every_lane(acc[i][j]) : sums;
        store(sums + load(product.biases), product.sums + ((first + i) * product.pitch));
      }
    }
  }

  const GemmProblem& problem_;
  const ConvGeometry conv_;
  FilterBlock block_;
  int taps_;
  int width_;     ///< This counts a group's filters, rounded up to whole vectors.
  int channels_;  ///< This counts those of all the block's groups.
  int pitch_;     ///< The patch's pixels lie this far apart.
  bool along_channels_;
  Scratch& scratch_;
};

inline void patch(const GemmProblem& problem, const FilterBlock& block, int64_t first_pixel, int64_t last_pixel,
                  Scratch& scratch) {
  PatchConv(problem, block, scratch).run(first_pixel, last_pixel);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
