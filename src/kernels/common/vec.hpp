// A Vec is a few consecutive elements of one type, packed in registers.
#pragma once

#include "kernels/common/registers.hpp"

namespace tilewright {

template <DType Type, int N>
using Vec = Words<N * size_of(Type) / 4>;

template <DType Type, int N>
TW_FN Array<float, N> decode(Vec<Type, N> vec) {
  Array<float, N> values;
  TW_UNROLL
  for (int i = 0; i < N; ++i) {
    const auto bits = element_of<size_of(Type)>(vec, i);
    if constexpr (Type == DType::f32) values[i] = bit_cast<float>(bits);
    if constexpr (Type == DType::bf16) values[i] = from_bf16(bits);
    if constexpr (Type == DType::f16) values[i] = from_f16(bits);
    if constexpr (Type == DType::e4m3) values[i] = (bits & 0x7FU) == 0x7FU ? quiet_nan() : from_finite_e4m3(bits);
    if constexpr (Type == DType::i8) values[i] = static_cast<float>(static_cast<int8_t>(bits));
  }
  return values;
}

template <DType Type>
TW_FN uint32_t encode_pair(float low, float high) {
#if defined(__CUDA_ARCH__)
  return Type == DType::bf16 ? ptx::cvt_bf16x2_f32(low, high) : ptx::cvt_f16x2_f32(low, high);
#else
  return Type == DType::bf16 ? to_bf16(low) | (uint32_t{to_bf16(high)} << 16)
                             : to_f16(low) | (uint32_t{to_f16(high)} << 16);
#endif
}

/// To fp32, fp16 or bf16.
template <DType Type, int N>
TW_FN Vec<Type, N> encode(Array<float, N> values) {
  Vec<Type, N> vec;
  TW_UNROLL
  for (int i = 0; i < N * size_of(Type) / 4; ++i) {
    if constexpr (Type == DType::f32) {
      vec.word[i] = bit_cast<uint32_t>(values[i]);
    } else {
      vec.word[i] = encode_pair<Type>(values[2 * i], values[(2 * i) + 1]);
    }
  }
  return vec;
}

template <DType From, DType To, int N>
TW_FN Vec<To, N> convert(Vec<From, N> vec) {
  if constexpr (From == To) {
    return vec;
  } else {
    return encode<To>(decode<From, N>(vec));
  }
}

/// What products of a type are summed in.
template <DType Input>
struct AccumulatorOf {
  using Type = float;
};
template <>
struct AccumulatorOf<DType::i8> {
  using Type = int32_t;
};

}  // namespace tilewright
