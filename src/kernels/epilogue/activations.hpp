// Every activation, defined once for all back ends.
//
// To add one, give it an enumerator in tilewright/types.hpp, and a definition and a place in the list here. A function
// is written for any `T` that has the arithmetic of common/arithmetic.hpp: a float, or the CPU's bundle of vectors.
#pragma once

#include "kernels/common/arithmetic.hpp"
#include "kernels/common/registers.hpp"

#define TW_FOR_EACH_ACTIVATION(X) \
  X(none) X(relu) X(gelu) X(gelu_tanh) X(silu) X(swiglu) X(relu2) X(geglu) X(swiglu_clamped)

namespace tilewright {

enum class ActivationKind : unsigned char {
  cheap,      ///< `apply(x)` takes few instructions, so a kernel may repeat its code for every accumulator.
  expensive,  ///< `apply(x)` takes many, so kernels loop over it.
  gated,      ///< `apply(gate, up)` joins two weight rows into one output column.
};

template <Activation Which>
struct ActivationOp;

TW_CONSTANT float kLog2E = 1.442695041F;

template <>
struct ActivationOp<Activation::none> {
  TW_STATIC ActivationKind kKind = ActivationKind::cheap;
  template <class T>
  static TW_FN T apply(T x) {
    return x;
  }
};

/// A maximum would turn NaN into zero, so this compares.
template <>
struct ActivationOp<Activation::relu> {
  TW_STATIC ActivationKind kKind = ActivationKind::cheap;
  template <class T>
  static TW_FN T apply(T x) {
    return if_negative(x, T(0.0F), x);
  }
};

/// This is Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7 of erf, has no branch, and runs on Metal.
template <>
struct ActivationOp<Activation::gelu> {
  TW_STATIC ActivationKind kKind = ActivationKind::expensive;
  template <class T>
  static TW_FN T apply(T x) {
    const T t = fast_reciprocal(fused_multiply_add(magnitude(x), T(0.23164189F), T(1.0F)));
    T series = fused_multiply_add(T(0.5307027145F), t, T(-0.7265760135F));
    series = fused_multiply_add(series, t, T(0.7107068705F));
    series = fused_multiply_add(series, t, T(-0.142248368F));
    series = fused_multiply_add(series, t, T(0.127414796F));
    const T tail = series * t * exp2_negated(x * x, kLog2E / 2);
    return x * if_negative(x, tail, T(1.0F) - tail);
  }
};

/// The tanh form equals x * sigmoid(x * (a + b * x * x)). The constants here include a factor of log2(e).
template <>
struct ActivationOp<Activation::gelu_tanh> {
  TW_STATIC ActivationKind kKind = ActivationKind::cheap;
  template <class T>
  static TW_FN T apply(T x) {
    return x * sigmoid_base2(x * fused_multiply_add(T(0.10294324F) * x, x, T(2.3022082F)), 1.0F);
  }
};

template <>
struct ActivationOp<Activation::silu> {
  TW_STATIC ActivationKind kKind = ActivationKind::cheap;
  template <class T>
  static TW_FN T apply(T x) {
    return x * sigmoid_base2(x, kLog2E);
  }
};

template <>
struct ActivationOp<Activation::swiglu> {
  TW_STATIC ActivationKind kKind = ActivationKind::gated;
  template <class T>
  static TW_FN T apply(T gate, T up) {
    return unfused_multiply(ActivationOp<Activation::silu>::apply(gate), up);
  }
};

template <>
struct ActivationOp<Activation::relu2> {
  TW_STATIC ActivationKind kKind = ActivationKind::cheap;
  template <class T>
  static TW_FN T apply(T x) {
    const T positive = ActivationOp<Activation::relu>::apply(x);
    return unfused_multiply(positive, positive);
  }
};

template <>
struct ActivationOp<Activation::geglu> {
  TW_STATIC ActivationKind kKind = ActivationKind::gated;
  template <class T>
  static TW_FN T apply(T gate, T up) {
    return unfused_multiply(ActivationOp<Activation::gelu_tanh>::apply(gate), up);
  }
};

/// This is gpt-oss's: (clamp(up, -7, 7) + 1) * g * sigmoid(1.702 * g), where g = min(gate, 7). Comparisons keep NaN.
template <>
struct ActivationOp<Activation::swiglu_clamped> {
  TW_STATIC ActivationKind kKind = ActivationKind::gated;
  template <class T>
  static TW_FN T apply(T gate, T up) {
    const T limit(7.0F);
    const T g = if_negative(limit - gate, limit, gate);
    const T u = if_negative(limit - up, limit, if_negative(limit + up, T(-7.0F), up));
    return unfused_multiply(g * sigmoid_base2(g, 1.702F * kLog2E), u + T(1.0F));
  }
};

TW_FN float silu(float x) { return ActivationOp<Activation::silu>::apply(x); }

/// Calls `visitor` with the activation's definition. An enumerator that the list lacks does not compile.
template <class Visitor>
TW_FN void visit(Activation activation, Visitor visitor) {
  switch (activation) {
#define TW_CASE(name) \
  case Activation::name: return visitor(ActivationOp<Activation::name>{});
    TW_FOR_EACH_ACTIVATION(TW_CASE)
#undef TW_CASE
  }
}

/// A value that is no enumerator is of no kind.
TW_FN constexpr bool is_kind(Activation activation, ActivationKind kind) {
#define TW_TEST(name) || (ActivationOp<Activation::name>::kKind == kind && activation == Activation::name)
  return false TW_FOR_EACH_ACTIVATION(TW_TEST);  // NOLINT(readability-simplify-boolean-expr)
#undef TW_TEST
}

TW_FN constexpr bool is_gated(Activation activation) { return is_kind(activation, ActivationKind::gated); }

/// A visitor that activates N values in place. Only gated activations read `up`. Where it is known that the activation
/// is not gated, `Gates` is false, and their code is left out.
template <int N, bool Gates = true>
struct ActivateAll {
  TW_THREAD float* values;
  const TW_THREAD float* up = nullptr;

  template <class Op>
  TW_FN void operator()(Op /*definition*/) const {
    TW_UNROLL
    for (int i = 0; i < N; ++i) {
      if constexpr (Op::kKind != ActivationKind::gated) {
        values[i] = Op::apply(values[i]);
      } else if constexpr (Gates) {
        values[i] = Op::apply(values[i], up[i]);
      }
    }
  }
};

}  // namespace tilewright
