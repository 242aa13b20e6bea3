// Depthwise conv2d, in which a vector holds neighbouring groups.
#pragma once

#include "cpu/simd/epilogue.hpp"
#include "kernels/conv/im2col.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// A pixel's sums stay in registers over all its taps.
TW_SIMD_INLINE void add_taps(const float* const* inputs, const float* taps, int tap_count, int pitch, int count,
                             const float* bias, float* acc) {
  int i = 0;
  for (; i + kBundleLanes <= count; i += kBundleLanes) {
    Bundle bundle;
    TW_EACH_V bundle[v] = load(bias + i + (v * kLanes));
    for (int tap = 0; tap < tap_count; ++tap) {
      const float* const weights = taps + (tap * pitch) + i;
      TW_EACH_V bundle[v] = mul_add(load(inputs[tap] + i + (v * kLanes)), load(weights + (v * kLanes)), bundle[v]);
    }
    TW_EACH_V store(bundle[v], acc + i + (v * kLanes));
  }
  for (; i < count; i += kLanes) {
    Floats sum = load(bias + i);
    for (int tap = 0; tap < tap_count; ++tap) sum = mul_add(load(inputs[tap] + i), load(taps + (tap * pitch) + i), sum);
    store(sum, acc + i);
  }
}

inline void depthwise(const GemmProblem& problem, int64_t first_pixel, int64_t last_pixel, Scratch& scratch) {
  constexpr int kGroups = kPackedWords / kMaxDepthwiseTaps;
  const ConvGeometry& conv = problem.conv;
  const MatrixRef& x = problem.a;
  const MatrixRef& w = problem.w;
  VectorRef bias = problem.epilogue.bias;
  bias.stride = bias.batch_stride;
  float* const acc = scratch.acc;
  float* const zeros = scratch.strip;
  float* const widened = acc + kGroups + kSlack;
  static_assert(kGroups + kSlack + kPackedWords <= kAccumulatorWords);
  fill(zeros, kGroups, 0.0F);
  const auto tap_count = static_cast<int>(problem.k);
  im2col::Tap taps[kMaxDepthwiseTaps];
  int64_t offsets[kMaxDepthwiseTaps];
  const float* inputs[kMaxDepthwiseTaps];
  for (int k = 0; k < tap_count; ++k) {
    taps[k] = im2col::tap_of(conv, k);
    offsets[k] = im2col::offset_of(conv, taps[k]);
  }
  for (int64_t group = 0; group < problem.batch; group += kGroups) {
    const auto count = static_cast<int>(lesser<int64_t>(kGroups, problem.batch - group));
    const int pitch = round_up(count, kLanes);
    load_terms(bias, 0, group, count, 0.0F, scratch.biases);
    fill(scratch.packed, problem.k * pitch, 0.0F);
    for (int64_t k = 0; k < problem.k; ++k) {
      widen(w.data, w.dtype, offset_of(w, group, 0, k), w.batch_stride, count, scratch.packed + (k * pitch));
    }
    const bool in_place = x.dtype == DType::f32 && x.batch_stride == 1 && count == pitch;
    if (!in_place) fill(widened, problem.k * pitch, 0.0F);
    for (int64_t row = first_pixel; row < last_pixel; ++row) {
      const im2col::Anchor anchor = im2col::anchor_of(conv, row);
      const bool inside =
          im2col::in_image(conv, anchor, taps[0]) && im2col::in_image(conv, anchor, taps[tap_count - 1]);
      const int64_t first = (group * x.batch_stride) + anchor.offset;
      for (int k = 0; k < tap_count; ++k) {
        if (!inside && !im2col::in_image(conv, anchor, taps[k])) {
          inputs[k] = zeros;
        } else if (in_place) {
          inputs[k] = static_cast<const float*>(x.data) + (first + offsets[k]);
        } else {
          widen(x.data, x.dtype, first + offsets[k], x.batch_stride, count, widened + (k * pitch));
          inputs[k] = widened + (k * pitch);
        }
      }
      add_taps(inputs, scratch.packed, tap_count, pitch, count, scratch.biases, acc);
      activate(problem.epilogue.activation, acc, count);
      write_out(problem.epilogue, &MatrixRef::batch_stride, group, row, 0, acc, count, scratch);
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
