// A channels-last convolution with no im2col matrix. Every tap is one offset into a padded patch of the image, from
// which the microkernel broadcasts. That pays where gathering a row of the matrix would cost as much as multiplying it.
#pragma once

#include <algorithm>

#include "cpu/simd/indirect.hpp"
#include "cpu/simd/patch_tiles.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

class PatchConv {
 public:
  PatchConv(const GemmProblem& problem, const FilterBlock& block, Scratch& scratch)
      : problem_(problem),
        conv_(problem.conv),
        group_(block.group),
        channels_(block.groups * conv_.channels),
        pitch_(channels_ % kCrowdedPitch == 0 ? channels_ + kMaxLanes : channels_),
        patch_(scratch.acc),
        product_(problem, block, conv_.channels, scratch) {}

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
    int taps[kMaxIndirectDepth];
    im2col::Tap tap{};
    for (int k = 0; k < problem_.k; tap = im2col::advance(conv_, tap, conv_.channels)) {
      const int start = ((((tap.t * y.extent) + y.of_tap(tap.r)) * x.extent) + x.of_tap(tap.s)) * pitch_;
      for (int c = 0; c < conv_.channels; ++c) taps[k++] = start + c;
    }
    int pixels[kMostPixels + kRun];
    int count = 0;
    for (int i = 0; i < y.outputs; ++i) {
      for (int j = 0; j < x.outputs; ++j) pixels[count++] = ((y.of_output(i) * x.extent) + x.of_output(j)) * pitch_;
    }
    std::fill_n(pixels + count, kRun, 0);
    for (int i = 0; i < count; i += kRun)
      product_.run({patch_, conv_.channels, pixels + i, taps, lesser(kRun, count - i)}, first + i);
  }

 private:
  static constexpr int kRun = IndirectRows::kMost;
  static constexpr int kMostPixels = 1024;
  static constexpr int kUsualPatchWords = 32 * 1024;
  static constexpr int kCrowdedPitch = 128;  ///< Pixels a multiple of this apart would share a few of L1's sets.
  static_assert(2 * kRun * kMaxIndirectDepth <= kAccumulatorWords);

  [[nodiscard]] int64_t patch_words(int rows, int cols) const {
    return int64_t{conv_.filter_depth} * down(conv_, rows).extent * across(conv_, cols).extent * pitch_;
  }

  void load_patch(im2col::Anchor anchor, const PatchAxis& y, const PatchAxis& x) const {
    const MatrixRef& image = problem_.a;
    const bool is_one_run = x.is_interval && conv_.pixel_stride == channels_ && pitch_ == channels_;
    float* to = patch_;
    for (int t = 0; t < conv_.filter_depth; ++t) {
      const int64_t dz = t * int64_t{conv_.dilation_d};
      for (int i = 0; i < y.extent; ++i, to += x.extent * pitch_) {
        const int64_t dy = y.input_at(i);
        if (anchor.z + dz < 0 || anchor.z + dz >= conv_.depth || anchor.y + dy < 0 || anchor.y + dy >= conv_.height) {
          fill(to, x.extent * pitch_, 0.0F);
          continue;
        }
        const int64_t line =
            (group_ * image.batch_stride) + anchor.offset + (dz * conv_.frame_stride) + (dy * conv_.row_stride);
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

  const GemmProblem& problem_;
  const ConvGeometry conv_;
  int64_t group_;
  int channels_;  ///< This counts those of all the block's groups.
  int pitch_;     ///< The patch's pixels lie this far apart.
  float* patch_;
  IndirectProduct product_;
};

inline void patch(const GemmProblem& problem, const FilterBlock& block, int64_t first_pixel, int64_t last_pixel,
                  Scratch& scratch) {
  PatchConv(problem, block, scratch).run(first_pixel, last_pixel);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
