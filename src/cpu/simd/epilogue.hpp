// The stock epilogue's formulas (kernels/epilogue/stock.hpp) on vectors.
#pragma once

#include "cpu/simd/vectors.hpp"

HWY_BEFORE_NAMESPACE();
namespace tilewright::cpu::HWY_NAMESPACE {

/// The functions here work on this many vectors, stage by stage, because one alone would wait on its own results.
inline constexpr int kBundle = 4;
inline constexpr int kBundleLanes = kBundle * kLanes;
using Bundle = Floats[kBundle];

#define TW_EACH_V TW_UNROLL_ALL for (int v = 0; v < kBundle; ++v)  // NOLINT(modernize-loop-convert)

/// 2^(x * factor) = whole * above / below, within 6e-7, for a negative factor. A sigmoid divides anyway, so a ratio is
/// cheaper than a polynomial. `whole` is 0 for powers below -126.5, and infinite above 127.5.
HWY_INLINE void exp2(Bundle& x, float factor, Bundle& whole, Bundle& above, Bundle& below) {
  const Floats rounder = splat(0x1.8p23F + 127.0F);  // adding it leaves the biased exponent in the low bits
  const Floats slope = splat(8.67780089F);
  TW_EACH_V x[v] = hn::Min(hn::Max(x[v], splat(128.0F / factor)), splat(-127.0F / factor));
  TW_EACH_V whole[v] = hn::MulAdd(x[v], splat(factor), rounder);
  TW_EACH_V x[v] = hn::MulAdd(x[v], splat(factor), hn::Sub(rounder, whole[v]));
  TW_EACH_V {
    const Floats even = hn::MulAdd(x[v], x[v], splat(25.0389963F));
    whole[v] = from_bits(hn::ShiftLeft<23>(bits_of(whole[v])));
    above[v] = hn::MulAdd(x[v], slope, even);
    below[v] = hn::NegMulAdd(x[v], slope, even);
  }
}

HWY_INLINE void gelu(Bundle& x) {
  const Floats one = splat(1.0F);
  Bundle t;
  Bundle tail;
  Bundle bell;
  TW_EACH_V bell[v] = hn::Mul(x[v], x[v]);
  Bundle whole;
  Bundle above;
  Bundle below;
  exp2(bell, -0.72134752F, whole, above, below);
  TW_EACH_V bell[v] = hn::Mul(whole[v], hn::Div(above[v], below[v]));
  TW_EACH_V t[v] = hn::Div(one, hn::MulAdd(hn::Abs(x[v]), splat(0.23164189F), one));
  TW_EACH_V tail[v] = hn::MulAdd(splat(0.5307027145F), t[v], splat(-0.7265760135F));
  TW_EACH_V tail[v] = hn::MulAdd(tail[v], t[v], splat(0.7107068705F));
  TW_EACH_V tail[v] = hn::MulAdd(tail[v], t[v], splat(-0.142248368F));
  TW_EACH_V tail[v] = hn::MulAdd(tail[v], t[v], splat(0.127414796F));
  TW_EACH_V tail[v] = hn::Mul(hn::Mul(tail[v], t[v]), bell[v]);
  TW_EACH_V x[v] = hn::Mul(x[v], hn::IfThenElse(hn::Lt(x[v], splat(0.0F)), tail[v], hn::Sub(one, tail[v])));
}

/// The sigmoid by which SiLU or tanh-GELU weights x, as a fraction.
template <Activation Kind>
HWY_INLINE void sigmoid(const Bundle& x, Bundle& numerator, Bundle& denominator) {
  const SigmoidTerms terms = sigmoid_terms(Kind);
  Bundle exponent;
  Bundle whole;
  Bundle above;
  TW_EACH_V {
    const Floats cubic = hn::Mul(splat(terms.cubic / terms.linear), x[v]);
    exponent[v] = Kind == Activation::silu ? x[v] : hn::MulAdd(hn::Mul(cubic, x[v]), x[v], x[v]);
  }
  exp2(exponent, terms.linear, whole, above, numerator);
  TW_EACH_V denominator[v] = hn::MulAdd(whole[v], above[v], numerator[v]);
}

template <Activation Kind>
HWY_INLINE void sigmoid_weighted(Bundle& x) {
  Bundle numerator;
  Bundle denominator;
  sigmoid<Kind>(x, numerator, denominator);
  TW_EACH_V x[v] = hn::Mul(x[v], hn::Div(numerator[v], denominator[v]));
}

/// In place, on whole bundles. For swiglu this is the gate's function.
inline void activate(Activation activation, float* values, int count) {
  if (activation == Activation::none) return;
  fill(values + count, round_up(count, kBundleLanes) - count, 0.0F);  // leftovers might be subnormal, which is slow
  for (const float* const end = values + count; values < end; values += kBundleLanes) {
    Bundle x;
    TW_EACH_V x[v] = load(values + (v * kLanes));
    switch (activation) {
      case Activation::relu: TW_EACH_V x[v] = hn::IfThenZeroElse(hn::Lt(x[v], splat(0.0F)), x[v]); break;
      case Activation::gelu: gelu(x); break;
      case Activation::gelu_tanh: sigmoid_weighted<Activation::gelu_tanh>(x); break;
      default: sigmoid_weighted<Activation::silu>(x);
    }
    TW_EACH_V store(x[v], values + (v * kLanes));
  }
}

/// Fills whole vectors.
inline void load_terms(const VectorRef& vector, int64_t batch, int64_t first, int count, float absent, float* to) {
  const int present = vector.data != nullptr ? count : 0;
  if (present > 0) {
    widen(vector.data, vector.dtype, (batch * vector.batch_stride) + (first * vector.stride), vector.stride, count, to);
  }
  fill(to + present, count + kLanes - present, absent);
}

/// Adds the residual to `count` activated values, and stores them. Neighbours lie `step` apart, a stride of each
/// matrix.
HWY_INLINE void write_out(const EpilogueParams& params, int64_t MatrixRef::* step, int64_t batch, int64_t row,
                          int64_t col, float* values, int count, Scratch& scratch) {
  if (const MatrixRef& residual = params.residual; residual.data != nullptr) {
    widen(residual.data, residual.dtype, offset_of(residual, batch, row, col), residual.*step, count, scratch.residual);
    for (int i = 0; i < count; i += kLanes) store(hn::Add(load(values + i), load(scratch.residual + i)), values + i);
  }
  narrow(values, count, params.out.data, params.out.dtype, offset_of(params.out, batch, row, col), params.out.*step);
}

/// Finishes a tile row by row. A row has a sum for each column, and for swiglu then each column's `up` sum.
class TileEpilogue {
 public:
  TileEpilogue(const GemmProblem& problem, const Tile& tile, Scratch& scratch)
      : params_(problem.epilogue),
        tile_(tile),
        scratch_(scratch),
        gated_(problem.gated()),
        integers_(!problem.is_packed && problem.a.dtype == DType::i8),
        direct_(params_.activation == Activation::none && params_.residual.data == nullptr &&
                params_.out.dtype == DType::f32 && params_.out.col_stride == 1 && tile.cols >= kLanes) {
    for (int half = 0; half < (gated_ ? 2 : 1); ++half) {
      const int64_t first = tile.col + (half * params_.up_offset);
      load_terms(params_.col_scale, tile.batch, first, tile.cols, 1.0F, scratch.col_scales + (half * tile.cols));
      load_terms(params_.bias, tile.batch, first, tile.cols, 0.0F, scratch.biases + (half * tile.cols));
    }
  }

  /// Fetches the memory that a row's results will go to.
  void prepare(int row) const {
    const MatrixRef& out = params_.out;
    const int size = size_of(out.dtype);
    const uintptr_t start =
        reinterpret_cast<uintptr_t>(out.data) + (offset_of(out, tile_.batch, tile_.row + row, tile_.col) * size);
    for (int byte = 0; out.col_stride == 1 && byte < tile_.cols * size; byte += 64) prefetch(start + byte);
  }

  void finish(int row, const float* acc) const {
    alignas(64) float values[kMaxLines + kSlack];
    const int cols = tile_.cols;
    const Floats row_scale = splat(element_or(params_.row_scale, tile_.batch, tile_.row + row, 1.0F));
    if (direct_) {
      float* const out =
          static_cast<float*>(params_.out.data) + offset_of(params_.out, tile_.batch, tile_.row + row, tile_.col);
      for (int i = 0; i < cols - kLanes; i += kLanes) store(biased(acc, i, row_scale), out + i);
      store(biased(acc, cols - kLanes, row_scale), out + cols - kLanes);
      return;
    }
    for (int i = 0; i < cols; i += kLanes) store(biased(acc, i, row_scale), values + i);
    activate(params_.activation, values, cols);
    for (int i = 0; gated_ && i < cols; i += kLanes) {
      store(hn::Mul(load(values + i), biased(acc, cols + i, row_scale)), values + i);
    }
    write_out(params_, &MatrixRef::col_stride, tile_.batch, tile_.row + row, tile_.col, values, cols, scratch_);
  }

 private:
  HWY_INLINE Floats biased(const float* acc, int i, Floats row_scale) const {
    const Floats sum = integers_ ? hn::ConvertTo(kF32, bits_of(load(acc + i))) : load(acc + i);
    return hn::MulAdd(hn::Mul(sum, row_scale), load(scratch_.col_scales + i), load(scratch_.biases + i));
  }

  const EpilogueParams& params_;
  const Tile& tile_;
  Scratch& scratch_;
  bool gated_, integers_;
  bool direct_;  ///< biased sums are the result, and go straight to memory
};

}  // namespace tilewright::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
