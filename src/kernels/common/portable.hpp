// Spellings that differ between host C++, CUDA, HIP and Metal.
// Headers in this folder stay within C++17 and use no standard library, because Metal compiles them too.
// They also avoid its keywords (half, thread, device, constant, kernel, fragment), lambdas and base classes.
#pragma once

#include <tilewright/types.hpp>

#if defined(__METAL_VERSION__)
// An array stays in registers only if every function that indexes it is inlined.
#define TW_FN inline __attribute__((always_inline))
#define TW_DEVICE TW_FN
#define TW_GLOBAL device
#define TW_SHARED threadgroup
#define TW_THREAD thread
#define TW_CONSTANT constant constexpr
#define TW_STATIC static constant constexpr
#else
#include <stdint.h>
#if defined(__CUDACC__) || defined(__HIP__)
#define TW_FN __attribute__((host)) __attribute__((device)) __attribute__((always_inline)) inline
#define TW_DEVICE __attribute__((device)) __attribute__((always_inline)) inline
#else
#define TW_FN inline
#define TW_DEVICE inline
#endif
#define TW_GLOBAL
#define TW_SHARED
#define TW_THREAD
#define TW_CONSTANT inline constexpr
#define TW_STATIC static constexpr
#endif

#if defined(__CUDA_ARCH__) || defined(__clang__)
#define TW_UNROLL _Pragma("unroll")
#define TW_NO_UNROLL _Pragma("unroll 1")
#else
#define TW_UNROLL
#define TW_NO_UNROLL
#endif

namespace tilewright {

template <class T, class U>
TW_FN constexpr T ceil_div(T value, U unit) {
  return (value + static_cast<T>(unit) - 1) / static_cast<T>(unit);
}

template <class T, class U>
TW_FN constexpr T round_up(T value, U unit) {
  return ceil_div(value, unit) * static_cast<T>(unit);
}

template <class T>
TW_FN constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TW_FN constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

TW_FN constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::i64:
    case DType::f64: return 8;
    case DType::f32:
    case DType::i32: return 4;
    case DType::f16:
    case DType::bf16: return 2;
    default: return 1;
  }
}

}  // namespace tilewright
