// Quantised weights: as checkpoints hold them, and packed for a device.
#pragma once

#include <tilewright/call.hpp>

namespace tilewright {

/// A weight as a checkpoint holds it. docs/formats.md gives each format's types and shapes. In a stack of experts,
/// every tensor has a leading axis of E, apart from a scale or a global scale of one value.
struct QuantizedWeight {
  WeightFormat format = WeightFormat::fp8;
  TensorView data;
  TensorView scale;
  OptionalView global_scale;  ///< It multiplies, and has one value or one for each row.
  OptionalView zero_point;    ///< For int4 this is u8 (N, G), at most 15. Without it, all are 8.
  OptionalView group_index;   ///< For int4, this i32 or i64 (K) gives each k's group. Groups are equal in size.
};

/// Describes a packed weight, whose bytes the caller owns. They suit one kind of device and one version of the library.
struct PackedWeight {
  void* storage = nullptr;  ///< It has bytes() bytes, aligned to 128 on a GPU and to 16 on a CPU.
  Device device;
  int64_t n = 0, k = 0;
  WeightFormat format = WeightFormat::fp8;
  bool gated = false;  ///< If true, it is arranged for swiglu. Any activation is right either way.
  bool block_scaled = false;
  int64_t groups = 0;             ///< For int4, this is the number of groups in a row.
  DType scale_type = DType::f32;  ///< For int4, this is the type of the scales.
  bool has_group_index = false;
  int64_t experts = 0;  ///< If it is not 0, this is a stack: that many (n, k) weights, at one stride.

  /// What `source` packs into. The caller then sets `storage`.
  static PackedWeight describe(const QuantizedWeight& source, bool gated = false);

  [[nodiscard]] size_t bytes() const;
};

/// Running this waits for the stream once, and throws before it writes if a code or a scale is not finite,
/// or if a zero point or `group_index` is out of range.
Call pack_weight(const QuantizedWeight& source, const PackedWeight& target);

/// A stack gives each output a leading axis of E. `row_scale` is fp32 (N): all that multiplies a whole row. `scale`
/// receives the group scales or the fp32 block scales, and is ignored for a weight that has neither. A weight that has
/// zero points or a `group_index` (i32) needs outputs for them, which any other ignores.
Call unpack_weight(const PackedWeight& weight, const Output& data, const Output& scale, const Output& row_scale,
                   const std::optional<Output>& zero_point = {}, const std::optional<Output>& group_index = {});

Call dequantize(const PackedWeight& weight, DType dtype, const Output& out);

/// Rounds an (N, K) or (E, N, K) float weight to nearest. 8-bit formats get a scale for each row. `global_scale`
/// receives one fp32 value for each weight in nvfp4, and is otherwise ignored. Running this waits for the stream once,
/// to refuse NaN and infinity. int4 needs `zero_point`. Its scales are fp16 for an fp16 weight and otherwise bf16, and
/// its groups are by default the largest of 128, 64 and 32 that divides K.
Call quantize_weight(const TensorView& weight, WeightFormat format, const Output& data, const Output& scale,
                     const Output& global_scale, const std::optional<Output>& zero_point = {},
                     std::optional<int64_t> group_size = {});

}  // namespace tilewright
