// What the depthwise kernels share: a block of outputs whose filters lie across the lanes of vectors.
#pragma once

#include <span>

#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/multiply.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

inline constexpr int kDepthwiseRun = 8;  ///< This many pixels share each load of a tap.

/// Sums a run of pixels. `pixels` and `taps` are offsets in the plane, and each tap has a vector of weights.
TW_NOINLINE inline void multiply_run(const float* plane, const int* pixels, std::span<const int> taps,
                                     const float* weights, int64_t weights_pitch, const float* biases, float* sums,
                                     int64_t sums_pitch) {
  const float* inputs[kDepthwiseRun];
  Floats acc[kDepthwiseRun][1];
  TW_UNROLL_ALL
  for (int i = 0; i < kDepthwiseRun; ++i) {
    inputs[i] = plane + pixels[i];
    acc[i][0] = load(biases);
  }
  for (const int64_t offset : taps) {
    const Floats weight = load(weights);
    TW_UNROLL_ALL
    for (int i = 0; i < kDepthwiseRun; ++i) acc[i][0] = mul_add(load(inputs[i] + offset), weight, acc[i][0]);
    weights += weights_pitch;
  }
  store_rows(acc, kDepthwiseRun, sums, sums_pitch);
}

/// It loads the block's biases into the scratch memory's, and its weights into the start of `packed`, a row for each
/// element of a filter.
class DepthwiseBlock {
 public:
  DepthwiseBlock(const GemmProblem& problem, const Tile& tile, int pitch, Scratch& scratch)
      : problem_(problem),
        conv_(problem.conv),
        filters_(static_cast<int>(problem.n)),
        group_(tile.col / filters_),
        count_(tile.cols),
        scratch_(scratch) {
    VectorRef bias = problem.epilogue.bias;
    if (filters_ == 1) bias.stride = bias.batch_stride;
    load_terms(bias, group_, 0, count_, 0.0F, scratch.biases);
    for (int first = 0; first < count_; first += kLanes) {
      pack_lines(filters_from(first), static_cast<int>(problem.k), scratch.packed + first, pitch);
    }
  }

 protected:
  /// Whether a pixel's sums are its results, and lie in the output as they do in the block.
  [[nodiscard]] bool stores_sums() const {
    if (filters_ == 1) return stores_plain_floats(problem_.epilogue, &MatrixRef::batch_stride);
    return groups_adjoin(problem_) && stores_plain_floats(problem_.epilogue);
  }

  [[nodiscard]] float* floats_of(int64_t pixel) const {
    const MatrixRef& out = problem_.epilogue.out;
    return static_cast<float*>(out.data) + offset_of(out, group_, pixel, 0);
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

  const GemmProblem& problem_;
  const ConvGeometry conv_;
  int filters_;  ///< This counts the filters of one group.
  int64_t group_;
  int count_;
  Scratch& scratch_;

 private:
  /// A vector's worth of filters as floats, and zeros after the block's last.
  [[nodiscard]] Strip filters_from(int first) const {
    const MatrixRef& w = problem_.w;
    const auto start_of = [&](int i) { return offset_of(w, group_ + (i / filters_), i % filters_, 0); };
    const int64_t pitch = filters_ == 1 ? w.batch_stride : w.row_stride;
    if (w.dtype == DType::f32 && w.col_stride == 1 && w.batch_stride == filters_ * pitch && first + kLanes <= count_) {
      return {static_cast<const float*>(w.data) + start_of(first), pitch};
    }
    for (int i = 0; i < kLanes; ++i) {
      float* const line = scratch_.strip + (i * kChunk);
      if (first + i < count_) {
        widen(w.data, w.dtype, start_of(first + i), w.col_stride, static_cast<int>(problem_.k), line);
      } else {
        fill(line, problem_.k, 0.0F);
      }
    }
    return {scratch_.strip, kChunk};
  }
};

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
