// conv2d with so few channels in each group that a vector holds the outputs of neighbouring groups.
#pragma once

#include <bit>

#include "cpu/simd/chains.hpp"
#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/loaders.hpp"
#include "cpu/simd/patch_tiles.hpp"
#include "cpu/simd/transpose.hpp"
#include "kernels/conv/im2col.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// A tile's inputs are first widened and padded into planes, one for each vector of outputs and each channel of a
/// group. Every lane of a plane holds the input that its own output needs, so the main loop neither tests nor shuffles.
class Depthwise {
 public:
  Depthwise(const GemmProblem& problem, int64_t first_output, Scratch& scratch)
      : problem_(problem),
        conv_(problem.conv),
        filters_(static_cast<int>(problem.n)),
        group_(first_output / filters_),
        count_(static_cast<int>(lesser<int64_t>(kDepthwiseOutputs, (problem.batch * filters_) - first_output))),
        patch_outputs_(greater(kLanes, kDepthwiseOutputs / filters_)),
        scratch_(scratch) {
    VectorRef bias = problem.epilogue.bias;
    if (filters_ == 1) bias.stride = bias.batch_stride;
    load_terms(bias, group_, 0, count_, 0.0F, scratch.biases);
    const auto taps = static_cast<int>(problem.k);
    for (int first = 0; first < round_up(count_, kLanes); first += 4) {
      for (int i = first; i < first + 4; ++i) {
        float* const line = scratch.strip + ((i - first) * kChunk);
        if (i >= count_) {
          fill(line, taps, 0.0F);
          continue;
        }
        const int64_t start = offset_of(problem.w, group_ + (i / filters_), i % filters_, 0);
        widen(problem.w.data, problem.w.dtype, start, problem.w.col_stride, taps, line);
      }
      transpose_four(scratch.strip, kChunk, taps, scratch.packed + first, kDepthwiseOutputs);
    }
  }

  void run(int64_t pixel, int64_t last) const {
    if (reads_in_place()) return run_in_place(pixel, last);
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
    for (int output = 0; output < count_; output += kLanes) {
      if (output % patch_outputs_ == 0)
        (this->*load_planes)(anchor, y, x, output, lesser(patch_outputs_, count_ - output));
      const float* const plane = scratch_.acc + (output % patch_outputs_ / kLanes * conv_.channels * pitch);
      if (chains) multiply_rows(plane, y, x, output, sums);
      for (int i = 0; i < count && !chains; i += kRun)
        multiply(plane, pixels + i, taps, output, sums + (i * kDepthwiseOutputs));
    }
    float* values = sums;
    for (int64_t i = 0; i < y.outputs; ++i) {
      for (int j = 0; j < x.outputs; ++j, values += kDepthwiseOutputs)
        finish(first + (i * conv_.out_width) + j, values);
    }
  }

 private:
  static constexpr int kRun = 8;  ///< This many pixels share each load of a tap.
  static constexpr int kRunInPlace = 4;
  static constexpr int kMostCols = 16;
  static constexpr int kMostPixels = 128;
  static constexpr int kUsualPatchWords = 48 * 1024;
  static constexpr int kTapWords = kMaxDepthwiseTaps * kDepthwiseOutputs;
  static_assert(kTapWords + (kMostPixels * kDepthwiseOutputs) <= kPackedWords);
  static_assert((kRun * kTapWords) + (kMaxDepthwiseFilters * kDepthwiseOutputs) <= kAccumulatorWords);

  /// An odd number of vectors keeps the planes in different cache sets.
  static int plane_words(const PatchAxis& y, const PatchAxis& x) { return ((y.extent * x.extent) | 1) * kLanes; }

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
          for (int plane = 0; plane < planes; ++plane) {
            store(load_as<Type>(from + (plane * kLanes * kSize)), to + (plane * pitch));
          }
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

  /// `pixels` and `taps` are offsets in a plane, and the latter include the plane of their channel.
  TW_NOINLINE void multiply(const float* plane, const int* pixels, const int* taps, int output, float* sums) const {
    const float* inputs[kRun];
    Floats acc[kRun];
    TW_UNROLL_ALL
    for (int i = 0; i < kRun; ++i) {
      inputs[i] = plane + pixels[i];
      acc[i] = load(scratch_.biases + output);
    }
    const float* weights = scratch_.packed + output;
    for (const int* const end = taps + problem_.k; taps < end; ++taps, weights += kDepthwiseOutputs) {
      const Floats weight = load(weights);
      const int64_t offset = *taps;
      TW_UNROLL_ALL
      for (int i = 0; i < kRun; ++i) acc[i] = mul_add(load(inputs[i] + offset), weight, acc[i]);
    }
    TW_UNROLL_ALL
    for (int i = 0; i < kRun; ++i) store(acc[i], sums + (i * kDepthwiseOutputs) + output);
  }

  [[nodiscard]] bool is_chained() const {
    return conv_.channels == 1 && conv_.stride_w == 1 && conv_.dilation_w == 1 && conv_.filter_width > 1;
  }

  /// It adds the taps in the same order as `multiply`, so the bits are the same. A row's last outputs overlap those
  /// before them.
  TW_NOINLINE void multiply_rows(const float* plane, const PatchAxis& y, const PatchAxis& x, int output,
                                 float* sums) const {
    const int height = conv_.filter_height;
    const int width = conv_.filter_width;
    const int longest = chain_length(width);
    for (int i = 0; i < y.outputs; ++i) {
      for (int next = 0; next < x.outputs; next += kChainOutputs) {
        const int j = lesser(next, x.outputs - kChainOutputs);
        Floats acc[kChainOutputs][1];
        TW_UNROLL_ALL
        for (auto& sum : acc) sum[0] = load(scratch_.biases + output);
        for (int r = 0; r < height; ++r) {
          const float* const inputs = plane + ((((y.of_output(i) + y.of_tap(r)) * x.extent) + j) * kLanes);
          const float* const weights = scratch_.packed + (r * width * kDepthwiseOutputs) + output;
          for (int s = 0; s < width; s += longest) {
            add_chain<Floats>(lesser(longest, width - s), inputs + (s * kLanes), kLanes,
                              weights + (s * kDepthwiseOutputs), kDepthwiseOutputs, acc);
          }
        }
        store_rows(acc, kChainOutputs, sums + (((i * x.outputs) + j) * kDepthwiseOutputs) + output, kDepthwiseOutputs);
      }
    }
  }

  void finish(int64_t pixel, float* values) const {
    const EpilogueParams& params = problem_.epilogue;
    activate(params.activation, values, count_);
    if (filters_ == 1) return write_out(params, &MatrixRef::batch_stride, group_, pixel, 0, values, count_, scratch_);
    if (groups_adjoin(problem_)) {
      return write_out(params, &MatrixRef::col_stride, group_, pixel, 0, values, count_, scratch_);
    }
    for (int i = 0; i < count_; i += filters_) {
      // The residual is added in whole vectors, which would reach the next group's values.
      float group[kMaxDepthwiseFilters + kLanes] = {};
      std::memcpy(group, values + i, kMaxDepthwiseFilters * sizeof(float));
      write_out(params, &MatrixRef::col_stride, group_ + (i / filters_), pixel, 0, group, filters_, scratch_);
    }
  }

  /// Floats that few taps share are not worth a patch. Reading them where they lie also hides the wait for memory.
  [[nodiscard]] bool reads_in_place() const {
    return problem_.a.dtype == DType::f32 && filters_ == 1 && count_ % kLanes == 0 &&
           problem_.k <= 9 * int64_t{lesser(conv_.stride_h, kRun)} * conv_.stride_w;
  }

  /// Where each tap finds the inputs of a few pixels: in the image, or in a line of zeros.
  using Inputs = const float* [kMaxDepthwiseTaps][kRunInPlace];

  /// One row of `Inputs`. Some may lie outside the image at first, so they are integers.
  using Addresses = uintptr_t __attribute__((vector_size(kRunInPlace * sizeof(uintptr_t))));

  void run_in_place(int64_t first, int64_t last) const {
    const auto tap_count = static_cast<int>(problem_.k);
    im2col::Tap taps[kMaxDepthwiseTaps];
    int64_t offsets[kMaxDepthwiseTaps];
    for (int k = 0; k < tap_count; ++k) {
      taps[k] = k == 0 ? im2col::Tap{} : im2col::advance(conv_, taps[k - 1], 1);
      offsets[k] = im2col::offset_of(conv_, taps[k]) + group_;
    }
    fill(scratch_.strip, kDepthwiseOutputs, 0.0F);
    const auto* const image = static_cast<const float*>(problem_.a.data);
    const MatrixRef& out = problem_.epilogue.out;
    const bool is_direct = stores_plain_floats(problem_.epilogue, &MatrixRef::batch_stride);
    const int64_t pitch = is_direct ? out.row_stride : kDepthwiseOutputs;
    Inputs inputs;
    im2col::Anchor anchor = im2col::anchor_of(conv_, first);
    for (int64_t pixel = first; pixel < last; pixel += kRunInPlace) {
      im2col::Anchor anchors[kRunInPlace];
      Addresses starts{};
      for (int i = 0; i < kRunInPlace; ++i, anchor = next_anchor(conv_, anchor, pixel + i)) {
        anchors[i] = anchor;
        starts[i] = reinterpret_cast<uintptr_t>(image) + (anchor.offset * sizeof(float));
      }
      for (int k = 0; k < tap_count; ++k) store(starts + (offsets[k] * sizeof(float)), static_cast<void*>(inputs[k]));
      for (int i = 0; i < kRunInPlace; ++i) {
        if (im2col::in_image(conv_, anchors[i], taps[0]) && im2col::in_image(conv_, anchors[i], taps[tap_count - 1]))
          continue;
        for (int k = 0; k < tap_count; ++k) {
          if (!im2col::in_image(conv_, anchors[i], taps[k])) inputs[k][i] = scratch_.strip;
        }
      }
      const auto pixels = static_cast<int>(lesser<int64_t>(kRunInPlace, last - pixel));
      float* const sums = is_direct ? static_cast<float*>(out.data) + offset_of(out, group_, pixel, 0) : scratch_.acc;
      int output = 0;
      for (; output + (2 * kLanes) <= count_; output += 2 * kLanes)
        multiply_in_place<2>(inputs, output, pixels, sums, pitch);
      if (output < count_) multiply_in_place<1>(inputs, output, pixels, sums, pitch);
      for (int i = 0; i < pixels && !is_direct; ++i) finish(pixel + i, sums + (i * pitch));
    }
  }

  template <int Vectors>
  TW_SIMD_INLINE void multiply_in_place(const Inputs& inputs, int64_t output, int pixels, float* sums,
                                        int64_t pitch) const {
    Floats acc[kRunInPlace][Vectors];
    TW_UNROLL_ALL
    for (int i = 0; i < kRunInPlace * Vectors; ++i) {
      acc[i / Vectors][i % Vectors] = load(scratch_.biases + output + (i % Vectors * kLanes));
    }
    const int64_t taps = problem_.k;
    // The last tap is the first to meet each input.
    const int64_t ahead = 2 * kRunInPlace * conv_.stride_w * conv_.pixel_stride;
    TW_UNROLL_ALL
    for (int i = 0; i < kRunInPlace; ++i) {
      prefetch(reinterpret_cast<uintptr_t>(inputs[taps - 1][i]) + ((output + ahead) * sizeof(float)));
      prefetch(reinterpret_cast<uintptr_t>(sums) + ((output + ((i + (2 * kRunInPlace)) * pitch)) * sizeof(float)));
    }
    const float* weights = scratch_.packed + output;
    for (int64_t k = 0; k < taps; ++k, weights += kDepthwiseOutputs) {
      Floats weight[Vectors];
      TW_UNROLL_ALL
      for (int v = 0; v < Vectors; ++v) weight[v] = load(weights + (v * kLanes));
      TW_UNROLL_ALL
      for (int i = 0; i < kRunInPlace; ++i) {
        TW_UNROLL_ALL
        for (int v = 0; v < Vectors; ++v)
          acc[i][v] = mul_add(load(inputs[k][i] + output + (v * kLanes)), weight[v], acc[i][v]);
      }
    }
    store_rows(acc, pixels, sums + output, pitch);
  }

  const GemmProblem& problem_;
  const ConvGeometry conv_;
  int filters_;  ///< This counts the filters of one group.
  int64_t group_;
  int count_;
  int patch_outputs_;  ///< A patch serves this many at a time, so that larger groups do not shrink the tile.
  Scratch& scratch_;
};

inline void depthwise(const GemmProblem& problem, int64_t first_output, int64_t first_pixel, int64_t last_pixel,
                      Scratch& scratch) {
  Depthwise(problem, first_output, scratch).run(first_pixel, last_pixel);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
