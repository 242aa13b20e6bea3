// The stock epilogue's formula (kernels/epilogue/params.hpp) on vectors.
#pragma once

#include "cpu/simd/bundle.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

template <class Op>
__attribute__((flatten)) void activate_bundles(float* values, const float* up, int count) {
  for (int i = 0; i < count; i += kBundleLanes) {
    Bundle x = load_bundle(values + i);
    if constexpr (Op::kKind == ActivationKind::gated) {
      x = Op::apply(x, load_bundle(up + i));
    } else {
      x = Op::apply(x);
    }
    TW_EACH_V store(x[v], values + i + (v * kLanes));
  }
}

/// Works in place, on whole bundles. Only gated activations read `up`.
TW_NOINLINE inline void activate(Activation activation, float* values, int count, float* up = nullptr) {
  if (activation == Activation::none) return;
  // What lies beyond `count` might be subnormal, which is slow.
  fill(values + count, round_up(count, kBundleLanes) - count, 0.0F);
  if (up != nullptr) fill(up + count, round_up(count, kBundleLanes) - count, 0.0F);
  visit(activation, [&]<class Op>(Op) { activate_bundles<Op>(values, up, count); });
}

/// Fills whole vectors.
TW_NOINLINE inline void load_terms(const VectorRef& vector, int64_t batch, int64_t first, int count, float absent,
                                   float* to) {
  const int present = vector.data != nullptr ? count : 0;
  if (present > 0) {
    widen(vector.data, vector.dtype, (batch * vector.batch_stride) + (first * vector.stride), vector.stride, count, to);
  }
  fill(to + present, count + kLanes - present, absent);
}

/// Adds the residual to `count` activated values, and stores them. Neighbours lie `step` apart, a stride of each
/// matrix.
TW_SIMD_INLINE void write_out(const EpilogueParams& params, int64_t MatrixRef::* step, int64_t batch, int64_t row,
                              int64_t col, float* values, int count, Scratch& scratch) {
  if (const MatrixRef& residual = params.residual; residual.data != nullptr) {
    widen(residual.data, residual.dtype, offset_of(residual, batch, row, col), residual.*step, count, scratch.residual);
    for (int i = 0; i < count; i += kLanes) store(load(values + i) + load(scratch.residual + i), values + i);
  }
  narrow(values, count, params.out.data, params.out.dtype, offset_of(params.out, batch, row, col), params.out.*step);
}

/// Whether biased sums are the result, and neighbours along `step` can go to memory as vectors.
inline bool stores_biased_sums(const EpilogueParams& params, int64_t MatrixRef::* step = &MatrixRef::col_stride) {
  return params.activation == Activation::none && params.residual.data == nullptr && params.out.*step == 1;
}

/// Whether they lack only a residual that repeats along each row, as the bias of a transposed product does.
inline bool adds_row_residuals(const EpilogueParams& params) {
  return params.activation == Activation::none && params.residual.data != nullptr && params.residual.col_stride == 0 &&
         params.out.col_stride == 1;
}

/// With no residual this is a negative zero, which changes no sum.
TW_SIMD_INLINE float row_residual(const EpilogueParams& params, int64_t batch, int64_t row) {
  const MatrixRef& residual = params.residual;
  return residual.data == nullptr ? -0.0F
                                  : load_float(residual.data, residual.dtype, offset_of(residual, batch, row, 0));
}

inline bool stores_plain_floats(const EpilogueParams& params, int64_t MatrixRef::* step = &MatrixRef::col_stride) {
  return stores_biased_sums(params, step) && params.out.dtype == DType::f32;
}

/// Finishes a tile row by row. A row has a sum for each column, and with a gated activation then each column's `up`
/// sum.
class TileEpilogue {
 public:
  TileEpilogue(const GemmProblem& problem, const Tile& tile, Scratch& scratch)
      : params_(problem.epilogue),
        tile_(tile),
        scratch_(scratch),
        gated_(problem.gated()),
        integers_(!problem.is_packed && problem.a.dtype == DType::i8),
        direct_((stores_biased_sums(params_) || adds_row_residuals(params_)) && params_.out.dtype != DType::f16 &&
                tile.cols * size_of(params_.out.dtype) >= kVectorBytes) {
    for (int half = 0; half < (gated_ ? 2 : 1); ++half) {
      const int64_t first = tile.col + (half * params_.up_offset);
      load_terms(params_.col_scale, tile.batch, first, tile.cols, 1.0F, scratch.col_scales + (half * tile.cols));
      load_terms(params_.bias, tile.batch, first, tile.cols, 0.0F, scratch.biases + (half * tile.cols));
    }
  }

  /// Fetches the memory that some rows' results will go to.
  void prepare(int row, int rows) const {
    const MatrixRef& out = params_.out;
    if (out.col_stride != 1) return;
    const int size = size_of(out.dtype);
    uintptr_t start =
        reinterpret_cast<uintptr_t>(out.data) + (offset_of(out, tile_.batch, tile_.row + row, tile_.col) * size);
    for (int i = 0; i < rows; ++i, start += out.row_stride * size) {
      for (int byte = 0; byte < tile_.cols * size; byte += 64) prefetch(start + byte);
    }
  }

  /// Whether a row of results is whole vectors of sums plus biases, which a microkernel can store by itself.
  [[nodiscard]] bool only_adds_biases() const {
    return stores_plain_floats(params_) && tile_.cols % kLanes == 0 && params_.row_scale.data == nullptr &&
           params_.col_scale.data == nullptr;
  }

  /// These two are for an output of floats.
  [[nodiscard]] float* row_of_out(int row) const {
    return static_cast<float*>(params_.out.data) + offset_of(params_.out, tile_.batch, tile_.row + row, tile_.col);
  }
  [[nodiscard]] int64_t out_pitch() const { return params_.out.row_stride; }

  void finish(int row, int rows, const float* acc, int64_t pitch) const {
    if (direct_) {
      return params_.out.dtype == DType::f32 ? store_biased<DType::f32>(row, rows, acc, pitch)
                                             : store_biased<DType::bf16>(row, rows, acc, pitch);
    }
    for (int i = 0; i < rows; ++i) finish_row(row + i, acc + (i * pitch));
  }

 private:
  [[nodiscard]] TW_SIMD_INLINE Floats scale_of(int row) const {
    return splat(element_or(params_.row_scale, tile_.batch, tile_.row + row, 1.0F));
  }

  /// A row's last vector overlaps the one before.
  template <DType Type>
  void store_biased(int row, int rows, const float* acc, int64_t pitch) const {
    constexpr int kSize = size_of(Type);
    constexpr int kStep = kVectorBytes / kSize;
    const TileEpilogue own = *this;  // The stores cannot alias a local copy.
    const int cols = tile_.cols;
    const int64_t step = out_pitch() * kSize;
    auto* out = static_cast<uint8_t*>(params_.out.data) +
                (offset_of(params_.out, tile_.batch, tile_.row + row, tile_.col) * kSize);
    for (int i = 0; i < rows; ++i, acc += pitch, out += step) {
      const Floats row_scale = scale_of(row + i),
                   residual = splat(row_residual(params_, tile_.batch, tile_.row + row + i));
      for (int next = 0; next < cols; next += kStep) {
        const int col = lesser(next, cols - kStep);
        if constexpr (Type == DType::f32) {
          store(own.biased(acc, col, row_scale) + residual, out + (col * kSize));
        } else {
          store_two_as_bf16(own.biased(acc, col, row_scale) + residual,
                            own.biased(acc, col + kLanes, row_scale) + residual, out + (col * kSize));
        }
      }
    }
  }

  void finish_row(int row, const float* acc) const {
    alignas(64) float values[kMaxLines + kSlack];
    const int cols = tile_.cols;
    const Floats row_scale = scale_of(row);
    for (int i = 0; i < cols; i += kLanes) store(biased(acc, i, row_scale), values + i);
    alignas(64) float up[kMaxLines + kSlack];
    for (int i = 0; gated_ && i < cols; i += kLanes) store(biased(acc, cols + i, row_scale), up + i);
    activate(params_.activation, values, cols, gated_ ? up : nullptr);
    write_out(params_, &MatrixRef::col_stride, tile_.batch, tile_.row + row, tile_.col, values, cols, scratch_);
  }

  TW_SIMD_INLINE Floats biased(const float* acc, int i, Floats row_scale) const {
    const Floats sum = integers_ ? int32_to_floats(load<Words>(acc + i)) : load(acc + i);
    return mul_add(sum * row_scale, load(scratch_.col_scales + i), load(scratch_.biases + i));
  }

  const EpilogueParams& params_;
  const Tile& tile_;
  Scratch& scratch_;
  bool gated_, integers_;
  bool direct_;  ///< The biased accumulators, with at most one residual for a row, go straight to memory.
};

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
