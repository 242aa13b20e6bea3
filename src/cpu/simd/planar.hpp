// A convolution whose channels come first, with no transposition. cpu/planar.hpp describes its patches.
#pragma once

#include <algorithm>

#include "core/views.hpp"
#include "cpu/simd/chains.hpp"
#include "cpu/simd/epilogue.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

class PlanarTile {
 public:
  PlanarTile(const PlanarConv& plan, int64_t index, Scratch& scratch)
      : plan_(plan), conv_(plan.conv), scratch_(scratch) {
    const auto take = [&](int64_t count) {
      const int64_t own = index % count;
      index /= count;
      return own;
    };
    col_ = take(plan.x.tiles()) * plan.x.tile;
    row_ = take(plan.y.tiles()) * plan.y.tile;
    frame_ = take(conv_.out.shape[Convolution::kDepth]);
    group_ = take(conv_.problem.batch);
    image_ = index;
    rows_ = static_cast<int>(lesser<int64_t>(plan.y.tile, plan.y.outputs - row_));
    cols_ = static_cast<int>(lesser<int64_t>(plan.x.tile, plan.x.outputs - col_));
    pixels_ = ((rows_ - 1) * plan.pitch()) + cols_;
  }

  void run() const {
    switch (conv_.image.dtype) {
      case DType::f32: load_patch<DType::f32>(); break;
      case DType::bf16: load_patch<DType::bf16>(); break;
      default: load_patch<DType::f16>();
    }
    constexpr int kSums = kRegisters / 4 * 3;
    for (int64_t filter = 0; filter < conv_.problem.n;) {
      const int64_t left = conv_.problem.n - filter;
      if (left >= kMostFilters && left != 8) {
        filter = convolve<kMostFilters, kSums / kMostFilters>(filter);
      } else {
        filter =
            left >= 4 ? convolve<4, kSums / 4>(filter) : (left >= 2 ? convolve<2, 4>(filter) : convolve<1, 8>(filter));
      }
    }
  }

 private:
  static constexpr int kMostFilters = 6;
  static constexpr int kSumsPitch = PlanarConv::kMostPixels + PlanarConv::kOverrun + kLanes;
  static constexpr int kWeightsPitch = PlanarConv::kMostTaps + kMaxLanes;  ///< The rows fall in different cache sets.
  static_assert(kMostFilters * (kSumsPitch + kWeightsPitch) <= kPackedWords);

  /// Writes whole vectors. Most runs are one, for which a call of memset would be slow.
  static TW_SIMD_INLINE void clear(float* to, int64_t count) {
    Floats zeros = splat(0.0F);
    pin(zeros);
    for (int64_t i = 0; i < count; i += kLanes) store(zeros, to + i);
  }

  /// Rows and planes are filled in order, so each overwrites what the one before it wrote past its end.
  template <DType Type>
  void load_patch() const {
    const TensorView& image = conv_.image;
    const PlanarConv::Axis& y = plan_.y;
    const PlanarConv::Axis& x = plan_.x;
    const int pitch = plan_.pitch();
    const int span = pitch * x.stride;
    const int64_t left = (col_ * x.stride) - x.before;
    const auto first = static_cast<int>(std::clamp<int64_t>(-left, 0, span));
    const auto last = static_cast<int>(std::clamp<int64_t>(x.extent - left, first, span));
    const int64_t channels = conv_.weight.shape[1];
    const int64_t frames = conv_.weight.shape[Convolution::kDepth];
    const Convolution::Axis& depth = conv_.axes[0];
    const int rows = y.tile + y.halo;
    float* plane = scratch_.acc;
    for (int64_t index = 0; index < channels * frames * y.phases; ++index) {
      const int64_t source = index / y.phases;
      const int64_t frame = (frame_ * depth.stride) - depth.before + (source % frames * depth.dilation);
      const bool is_present = frame >= 0 && frame < image.shape[Convolution::kDepth] && last > first;
      const int64_t start = (image_ * image.strides[0]) +
                            (((group_ * channels) + (source / frames)) * image.strides[1]) +
                            (frame * image.strides[2]) + ((left + first) * image.strides[4]);
      // Columns are parted only once all the rows are in, or each load would wait for the stores just before it.
      float* const lines = x.stride == 1 ? plane : scratch_.packed;
      int64_t row = (row_ * y.stride) - y.before + (index % y.phases);
      for (float* line = lines; line < lines + (int64_t{rows} * span); line += span, row += y.stride) {
        if (!is_present || row < 0 || row >= y.extent) {
          clear(line, span);
          continue;
        }
        clear(line, first);
        const uint8_t* const from = address(image.data, Type, start + (row * image.strides[3]));
        widen_as<Type>(from, image.strides[4], last - first, line + first);
        // The next channel's rows are too short for the hardware to follow.
        const uintptr_t next = reinterpret_cast<uintptr_t>(from) + (image.strides[1] * size_of(Type));
        for (int byte = 0; byte < (last - first) * size_of(Type); byte += 64) prefetch(next + byte);
        clear(line + last, span - last);
      }
      if (x.stride == 2) take_every_other<0>(lines, rows * pitch, plane);
      if (x.phases == 2) take_every_other<1>(lines, rows * pitch, plane + plan_.plane());
      plane += int64_t{x.phases} * plan_.plane();
    }
    clear(plane, PlanarConv::kOverrun);
  }

  template <int Parity>
  static TW_SIMD_INLINE void take_every_other(const float* from, int count, float* to) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store(every_other_float<Parity>(load(from + (2 * i)), load(from + (2 * i) + kLanes)), to + i);
    }
  }

  /// Takes `Filters` of the group's filters from this one on, and returns the next.
  template <int Filters, int Vectors>
  [[nodiscard]] int64_t convolve(int64_t filter) const {
    const TensorView& weight = conv_.weight;
    const auto taps = static_cast<int>(plan_.offsets.size());
    const int64_t tap_stride = collapse(weight, 1, weight.rank).value_or(0);
    const int64_t first = (group_ * conv_.problem.n) + filter;
    float* const weights = scratch_.packed + (int64_t{kMostFilters} * kSumsPitch);
    float biases[Filters];
    for (int i = 0; i < Filters; ++i) {
      widen(weight.data, weight.dtype, (first + i) * weight.strides[0], taps > 1 ? tap_stride : 1, taps,
            weights + (int64_t{i} * kWeightsPitch));
      biases[i] = element_or(conv_.problem.epilogue.bias, group_, filter + i, 0.0F);
    }
    if (Filters == 1 && !plan_.chains.empty() && rows_ >= kChainOutputs && cols_ >= kLanes) {
      multiply_columns(weights, biases[0]);
    } else {
      multiply<Filters, Vectors>(weights, biases);
    }
    for (int i = 0; i < Filters; ++i) finish(first + i, scratch_.packed + (int64_t{i} * kSumsPitch));
    return filter + Filters;
  }

  template <int Filters, int Vectors>
  TW_NOINLINE void multiply(const float* weights, const float* biases) const {
    const int* const offsets = plan_.offsets.data();
    const auto taps = static_cast<int64_t>(plan_.offsets.size());
    float* const sums = scratch_.packed;
    for (int pixel = 0; pixel < pixels_; pixel += Vectors * kLanes) {
      Floats acc[Filters][Vectors];
      TW_UNROLL_ALL
      for (int i = 0; i < Filters; ++i) {
        TW_UNROLL_ALL
        for (int v = 0; v < Vectors; ++v) acc[i][v] = splat(biases[i]);
      }
      const float* patch = scratch_.acc + pixel;
      asm("" : "+r"(patch));  // Otherwise GCC adds the pixel to each offset anew.
      for (int64_t k = 0; k < taps; ++k) {
        const float* const inputs = patch + offsets[k];
        Floats values[Vectors];
        TW_UNROLL_ALL
        for (int v = 0; v < Vectors; ++v) values[v] = load(inputs + (v * kLanes));
        TW_UNROLL_ALL
        for (int i = 0; i < Filters; ++i) {
          const Floats tap = splat(weights[(i * kWeightsPitch) + k]);
          TW_UNROLL_ALL
          for (int v = 0; v < Vectors; ++v) accumulate(tap, values[v], acc[i][v]);
        }
      }
      store_rows(acc, Filters, sums + pixel, kSumsPitch);
    }
  }

  /// For a lone filter. The last rows and columns overlap those before them.
  TW_NOINLINE void multiply_columns(const float* weights, float bias) const {
    const int64_t pitch = plan_.pitch();
    for (int row = 0; row < rows_; row += kChainOutputs) {
      for (int col = 0; col < cols_; col += kLanes) {
        const int64_t pixel = (lesser(row, rows_ - kChainOutputs) * pitch) + lesser(col, cols_ - kLanes);
        Floats acc[kChainOutputs][1];
        TW_UNROLL_ALL
        for (auto& sum : acc) sum[0] = splat(bias);
        for (const PlanarConv::Chain& chain : plan_.chains) {
          add_chain<float>(chain.length, scratch_.acc + pixel + chain.offset, pitch, weights + chain.tap,
                           plan_.chain_step, acc);
        }
        store_rows(acc, kChainOutputs, scratch_.packed + pixel, pitch);
      }
    }
  }

  void finish(int64_t channel, float* sums) const {
    activate(conv_.problem.epilogue.activation, sums, pixels_);
    const auto start_in = [&](const TensorView& view, int row) {
      return (image_ * view.strides[0]) + (channel * view.strides[1]) + (frame_ * view.strides[2]) +
             ((row_ + row) * view.strides[3]) + (col_ * view.strides[4]);
    };
    const TensorView& out = conv_.out;
    for (int row = 0; row < rows_; ++row, sums += plan_.pitch()) {
      const float* values = sums;
      if (const auto& residual = conv_.residual) {
        float* const line = scratch_.turned;
        widen(residual->data, residual->dtype, start_in(*residual, row), residual->strides[4], cols_, line);
        for (int i = 0; i < cols_; i += kLanes) store(load(sums + i) + load(line + i), line + i);
        values = line;
      }
      narrow(values, cols_, out.data, out.dtype, start_in(out, row), out.strides[4]);
    }
  }

  const PlanarConv& plan_;
  const Convolution& conv_;
  Scratch& scratch_;
  int64_t image_, group_, frame_, row_, col_;
  int rows_, cols_;
  int pixels_;  ///< This counts the lanes between rows too.
};

inline void planar(const PlanarConv& plan, int64_t first, int64_t last, Scratch& scratch) {
  for (int64_t index = first; index < last; ++index) PlanarTile(plan, index, scratch).run();
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
