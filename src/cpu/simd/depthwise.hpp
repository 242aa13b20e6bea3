// conv2d with so few channels in each group that a vector holds the outputs of neighbouring groups.
#pragma once

#include <bit>

#include "cpu/simd/chains.hpp"
#include "cpu/simd/depthwise_block.hpp"
#include "cpu/simd/patch_tiles.hpp"
#include "kernels/conv/im2col.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// A tile's inputs are first widened and padded into planes, one for each vector of outputs and each channel of a
/// group. Every lane of a plane holds the input that its own output needs, so the main loop neither tests nor shuffles.
class Depthwise : DepthwiseBlock {
 public:
  Depthwise(const GemmProblem& problem, const Tile& tile, Scratch& scratch)
      : DepthwiseBlock(problem, tile, kPitch, scratch),
        patch_outputs_(filters_ == 1 ? 64 / size_of(problem.a.dtype) : greater(kLanes, kDepthwiseOutputs / filters_)) {}

  void run(int64_t pixel, int64_t last) const {
    const int width = conv_.out_width;
    int most_cols = lesser(width, kMostCols);
    int most_rows = lesser(conv_.out_height, kMostPixels / most_cols);
    const int planes = ceil_div(lesser(count_, patch_outputs_), kLanes) * conv_.channels;
    while (planes * plane_words(down(conv_, most_rows), across(conv_, most_cols)) > kUsualPatchWords &&
           most_rows * most_cols > kRun) {
      (most_rows * 2 > most_cols ? most_rows : most_cols) /= 2;
    }
    for_each_tile(*this, conv_, pixel, last, most_rows, most_cols);
  }

  void tile(int64_t first, const PatchAxis& y, const PatchAxis& x) const {
    const auto load_planes = problem_.a.dtype == DType::f32    ? &Depthwise::load_patch<DType::f32>
                             : problem_.a.dtype == DType::bf16 ? &Depthwise::load_patch<DType::bf16>
                                                               : &Depthwise::load_patch<DType::f16>;
    const im2col::Anchor anchor = im2col::anchor_of(conv_, first);
    const int pitch = plane_words(y, x);
    int taps[kMaxDepthwiseTaps];
    im2col::Tap tap{};
    for (int k = 0; k < problem_.k; ++k, tap = im2col::advance(conv_, tap, 1)) {
      taps[k] = (((y.of_tap(tap.r) * x.extent) + x.of_tap(tap.s)) * kLanes) + (tap.c * pitch);
    }
    int pixels[kMostPixels] = {};
    int count = 0;
    for (int i = 0; i < y.outputs; ++i) {
      for (int j = 0; j < x.outputs; ++j) pixels[count++] = ((y.of_output(i) * x.extent) + x.of_output(j)) * kLanes;
    }
    float* const sums = scratch_.packed + kTapWords;
    const bool chains = is_chained() && x.outputs >= kChainOutputs;
    const bool is_direct = chains && stores_sums() && count_ % kLanes == 0;
    const int64_t step = is_direct ? problem_.epilogue.out.row_stride : kPitch;
    const Sums target{is_direct ? floats_of(first) : sums, step, step * (is_direct ? conv_.out_width : x.outputs)};
    for (int output = 0; output < count_; output += kLanes) {
      if (output % patch_outputs_ == 0)
        (this->*load_planes)(anchor, y, x, output, lesser(patch_outputs_, count_ - output));
      const float* const plane = scratch_.acc + (output % patch_outputs_ / kLanes * conv_.channels * pitch);
      if (chains) multiply_rows(plane, first, y, x, output, target);
      for (int i = 0; i < count && !chains; i += kRun) {
        multiply_run(plane, pixels + i, std::span(taps, problem_.k), scratch_.packed + output, kPitch,
                     scratch_.biases + output, sums + (i * kPitch) + output, kPitch);
      }
    }
    float* values = sums;
    for (int64_t i = 0; i < y.outputs && !is_direct; ++i) {
      for (int j = 0; j < x.outputs; ++j, values += kPitch) finish(first + (i * conv_.out_width) + j, values);
    }
  }

 private:
  /// Where a tile's sums go.
  struct Sums {
    float* first;
    int64_t pixel_pitch, row_pitch;
  };

  static constexpr int kRun = kDepthwiseRun;
  static constexpr int kPitch = kDepthwiseOutputs + kSlack + kMaxLanes;  ///< The rows fall in different cache sets.
  static constexpr int kLongestRow = 7;  ///< The taps of so long a chain, its sums and an input fill 16 registers.
  static constexpr int kMostCols = 16;
  static constexpr int kMostPixels = 128;
  static constexpr int kUsualPatchWords = 48 * 1024;
  static constexpr int kTapWords = kMaxDepthwiseTaps * kPitch;
  static_assert(kTapWords + (kMostPixels * kPitch) <= kPackedWords);
  static_assert((kRun * kMaxDepthwiseTaps + kMaxDepthwiseFilters) * kDepthwiseOutputs <= kAccumulatorWords);

  /// An odd number of vectors keeps the planes in different cache sets.
  static int plane_words(const PatchAxis& y, const PatchAxis& x) { return ((y.extent * x.extent) | 1) * kLanes; }

  template <DType Type>
  static TW_SIMD_INLINE void load_pixels(const uint8_t* from, int64_t stride, int pixels, float* to) {
#pragma GCC unroll 2
    for (int i = 0; i < pixels; ++i, from += stride * size_of(Type), to += kLanes) store(load_as<Type>(from), to);
  }

  /// Loads the planes of outputs [first_output, first_output + outputs).
  template <DType Type>
  void load_patch(im2col::Anchor anchor, const PatchAxis& y, const PatchAxis& x, int first_output, int outputs) const {
    constexpr int kSize = size_of(Type);
    const int64_t first = anchor.offset + ((group_ + (first_output / filters_)) * problem_.a.batch_stride);
    const int pitch = plane_words(y, x);
    const int channels = conv_.channels;
    const int planes = ceil_div(outputs, kLanes) * channels;
    const int inputs = outputs / filters_ * channels;
    const bool is_direct = channels == filters_ && channels <= kLanes && outputs % kLanes == 0;
    const Words sources = lane_numbers() / static_cast<uint32_t>(filters_) * static_cast<uint32_t>(channels);
    const int shift = std::countr_zero(static_cast<unsigned>(filters_));
    float* const line = scratch_.strip;
    fill(line + inputs, 2 * kLanes, 0.0F);
    const auto end = static_cast<int>(lesser<int64_t>(int64_t{conv_.width} - anchor.x, x.extent));
    float* to = scratch_.acc;
    for (int i = 0; i < y.extent; ++i) {
      const int64_t dy = y.input_at(i);
      for (int j = 0; j < x.extent; ++j, to += kLanes) {
        const int64_t dx = x.input_at(j);
        if (anchor.y + dy < 0 || anchor.y + dy >= conv_.height || anchor.x + dx < 0 || anchor.x + dx >= conv_.width) {
          for (int plane = 0; plane < planes; ++plane) store(splat(0.0F), to + (plane * pitch));
          continue;
        }
        const uint8_t* from =
            address(problem_.a.data, Type, first + (dy * conv_.row_stride) + (dx * conv_.pixel_stride));
        if (is_direct && channels == 1) {
          const int pixels = x.is_interval ? end - j : 1;
          for (int plane = 0; plane < planes; ++plane) {
            load_pixels<Type>(from + (plane * kLanes * kSize), conv_.pixel_stride, pixels, to + (plane * pitch));
          }
          j += pixels - 1;
          to += (pixels - 1) * kLanes;
        } else if (is_direct) {
          for (int plane = 0; plane < planes; from += kLanes * kSize) {
            const Floats values = load_as<Type>(from);
            Words lanes = sources;
            for (int c = 0; c < channels; ++c, ++plane, lanes += 1U)
              store(look_up(values, lanes), to + (plane * pitch));
          }
        } else {
          widen_as<Type>(from, 1, inputs, line);
          for (int plane = 0, output = 0; plane < planes; output += kLanes) {
            const float* const group = line + ((output >> shift) * channels);
            for (int c = 0; c < channels; ++c, ++plane) store(look_up(load(group + c), sources), to + (plane * pitch));
          }
        }
      }
    }
  }

  [[nodiscard]] bool is_chained() const {
    return conv_.channels == 1 && conv_.stride_w == 1 && conv_.dilation_w == 1 && conv_.filter_width > 1;
  }

  /// The address of the input that the last tap of the next tile's first pixel meets. It may lie outside the image.
  [[nodiscard]] uintptr_t next_inputs(int64_t first, const PatchAxis& y, const PatchAxis& x) const {
    int64_t next = first + x.outputs;
    if (next % conv_.out_width == 0) next += (y.outputs - 1) * int64_t{conv_.out_width};
    const int64_t offset = group_ + im2col::anchor_of(conv_, next).offset +
                           im2col::offset_of(conv_, {0, conv_.filter_height - 1, conv_.filter_width - 1, 0});
    return reinterpret_cast<uintptr_t>(problem_.a.data) + (offset * size_of(problem_.a.dtype));
  }

  /// It adds the taps in the same order as `multiply_run`, so the bits are the same. A row's last outputs overlap those
  /// before them. Meanwhile it prefetches the next tile's inputs, and the memory of the next row's results.
  TW_NOINLINE void multiply_rows(const float* plane, int64_t first, const PatchAxis& y, const PatchAxis& x, int output,
                                 const Sums sums) const {
    const int height = conv_.filter_height;
    const int width = conv_.filter_width;
    const int longest = chain_length(width, kLongestRow);
    const int64_t size = size_of(problem_.a.dtype);
    const MatrixRef& out = problem_.epilogue.out;
    const int64_t out_size = size_of(out.dtype);
    const uintptr_t inputs_ahead = next_inputs(first, y, x) + (output / filters_ * size);
    const uintptr_t out_ahead = reinterpret_cast<uintptr_t>(out.data) +
                                (offset_of(out, group_ + (output / filters_), first + conv_.out_width, 0) * out_size);
    for (int i = 0; i < y.outputs; ++i) {
      for (int next = 0; next < x.outputs; next += kChainOutputs) {
        const int j = lesser(next, x.outputs - kChainOutputs);
        if (output * size % 64 == 0) {
          prefetch_run(inputs_ahead + (((conv_.row_stride * y.stride * i) + (j * conv_.pixel_stride)) * size),
                       conv_.pixel_stride * size);
        }
        Floats acc[kChainOutputs][1];
        TW_UNROLL_ALL
        for (auto& sum : acc) sum[0] = load(scratch_.biases + output);
        for (int r = 0; r < height; ++r) {
          if (r == height / 2 && output * out_size % 64 == 0) {
            prefetch_run(out_ahead + (((i * int64_t{conv_.out_width}) + j) * out.row_stride * out_size),
                         out.row_stride * out_size);
          }
          const float* const inputs = plane + ((((y.of_output(i) + y.of_tap(r)) * x.extent) + j) * kLanes);
          const float* const weights = scratch_.packed + (r * width * kPitch) + output;
          for (int s = 0; s < width; s += longest) {
            add_chain<Floats, kLongestRow>(lesser(longest, width - s), inputs + (s * kLanes), kLanes,
                                           weights + (s * kPitch), kPitch, acc);
          }
        }
        store_rows(acc, kChainOutputs, sums.first + (i * sums.row_pitch) + (j * sums.pixel_pitch) + output,
                   sums.pixel_pitch);
      }
    }
  }

  static TW_SIMD_INLINE void prefetch_run(uintptr_t start, int64_t pitch) {
    TW_UNROLL_ALL
    for (int i = 0; i < kChainOutputs; ++i, start += pitch) prefetch(start);
  }

  /// A patch serves this many at a time. With one filter in a group, a cache line of each pixel keeps it in L1. With
  /// more, fewer groups keep the tile from shrinking.
  int patch_outputs_;
};

inline void depthwise(const GemmProblem& problem, const Tile& tile, Scratch& scratch) {
  Depthwise(problem, tile, scratch).run(tile.row, tile.row + tile.rows);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
