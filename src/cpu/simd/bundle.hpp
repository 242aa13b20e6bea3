// A bundle of vectors with the arithmetic of kernels/common/arithmetic.hpp, so that the activations' one definition
// runs on it. Each operation covers several vectors, because one alone would wait on its own results.
#pragma once

#include "cpu/simd/vectors.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

inline constexpr int kBundle = 4;
inline constexpr int kBundleLanes = kBundle * kLanes;

#define TW_EACH_OF(count) TW_UNROLL_ALL for (int v = 0; v < (count); ++v)  // NOLINT(modernize-loop-convert)
#define TW_EACH_V TW_EACH_OF(kBundle)

// The activations are compiled without this target's instructions, so nothing that they call can be always_inline.
// Their caller is flattened instead.
struct Bundle {
  Floats vectors[kBundle];

  Bundle() = default;
  explicit Bundle(float value) { TW_EACH_V vectors[v] = splat(value); }

  Floats& operator[](int v) { return vectors[v]; }
  const Floats& operator[](int v) const { return vectors[v]; }
};

#define TW_EACH_V_IS(value)      \
  Bundle result;                 \
  TW_EACH_V result[v] = (value); \
  return result

inline Bundle load_bundle(const float* from) { TW_EACH_V_IS(load(from + (v * kLanes))); }
inline Bundle operator*(const Bundle& a, const Bundle& b) { TW_EACH_V_IS(a[v] * b[v]); }
inline Bundle operator+(const Bundle& a, const Bundle& b) { TW_EACH_V_IS(a[v] + b[v]); }
inline Bundle operator-(const Bundle& a, const Bundle& b) { TW_EACH_V_IS(a[v] - b[v]); }
inline Bundle unfused_multiply(const Bundle& a, const Bundle& b) { return a * b; }
inline Bundle magnitude(const Bundle& x) { TW_EACH_V_IS(absolute(x[v])); }
inline Bundle fast_reciprocal(const Bundle& x) { TW_EACH_V_IS(splat(1.0F) / x[v]); }

inline Bundle fused_multiply_add(const Bundle& a, const Bundle& b, const Bundle& c) {
  TW_EACH_V_IS(mul_add(a[v], b[v], c[v]));
}

inline Bundle if_negative(const Bundle& x, const Bundle& then, const Bundle& otherwise) {
  TW_EACH_V_IS(x[v] < 0.0F ? then[v] : otherwise[v]);
}

/// 2^(-x * factor) = whole * above / below, within 6e-7. A sigmoid divides anyway, so a ratio is cheaper than a
/// polynomial. `whole` is 0 for powers below -126.5, and infinite above 127.5.
template <int Vectors>
struct Exp2Ratio {
  Floats whole[Vectors], above[Vectors], below[Vectors];

  Exp2Ratio(const void* from, float factor) {
    const Floats rounder = splat(0x1.8p23F + 127.0F);  // Adding it leaves the biased exponent in the low bits.
    const Floats slope = splat(8.67780089F);
    Floats x[Vectors];
    TW_EACH_OF(Vectors) x[v] = clamp(load(static_cast<const Floats*>(from) + v), -128.0F / factor, 127.0F / factor);
    TW_EACH_OF(Vectors) whole[v] = mul_add(x[v], splat(-factor), rounder);
    TW_EACH_OF(Vectors) x[v] = mul_add(x[v], splat(-factor), rounder - whole[v]);
    TW_EACH_OF(Vectors) whole[v] = from_bits(bits_of(whole[v]) << 23U);
    TW_EACH_OF(Vectors) {
      const Floats even = mul_add(x[v], x[v], splat(25.0389963F));
      above[v] = mul_add(x[v], slope, even);
      below[v] = mul_add(-x[v], slope, even);
    }
  }

  /// The sigmoid is `below` over this.
  [[nodiscard]] Floats sigmoid_denominator(int v) const { return mul_add(whole[v], above[v], below[v]); }
};

inline Bundle exp2_negated(const Bundle& x, float factor) {
  const Exp2Ratio<kBundle> power(x.vectors, factor);
  TW_EACH_V_IS(power.whole[v] * (power.above[v] / power.below[v]));
}

inline Bundle sigmoid_base2(const Bundle& x, float factor) {
  const Exp2Ratio<kBundle> power(x.vectors, factor);
  TW_EACH_V_IS(power.below[v] / power.sigmoid_denominator(v));
}

#undef TW_EACH_V_IS

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
