// Enumerations shared by the public API and device code. Shaders include this file, so it needs no standard library.
#pragma once

namespace tilewright {

/// Element types. Those after `boolean` are recognised only so that errors can name them.
enum class DType : unsigned char { f32, f16, bf16, e4m3, i8, u8, i32, i64, boolean, f64, e4m3fnuz, e5m2, other };

/// `swiglu`, `geglu` and `swiglu_clamped` take weight rows as [gate; up] and give half as many output columns.
enum class Activation : unsigned char { none, relu, gelu, gelu_tanh, silu, swiglu, relu2, geglu, swiglu_clamped };

enum class WeightFormat : unsigned char { fp8, int8, nvfp4, mxfp4, int4 };

/// `fast` allows TF32 for fp32 inputs, and leaves FP8 sums in the tensor cores' short accumulators.
enum class Precision : unsigned char { full, fast };

enum class DeviceKind : unsigned char { cpu, cuda, hip, metal };

}  // namespace tilewright
