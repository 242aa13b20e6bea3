// Quantised weights: as checkpoints hold them, and packed for a device.
#pragma once

#include <tilewright/call.hpp>

namespace tilewright {

/// | format    | data                | scale                                                       |
/// | fp8, int8 | e4m3 or i8 (N, K)   | any float type: one value, (N), (N, 1) or 128 x 128 blocks  |
/// | nvfp4     | u8 (N, K / 2)       | e4m3 (N, K / 16)                                            |
/// | mxfp4     | u8 (N, K / 2)       | u8 (N, K / 32)                                              |
/// | int4      | u8 (N, K / 2)       | any float type (N, G), where 32 divides K / G or G is 1     |
struct QuantizedWeight {
  WeightFormat format = WeightFormat::fp8;
  TensorView data;
  TensorView scale;
  OptionalView global_scale;  ///< multiplies: one value, or one for each row
  OptionalView zero_point;    ///< for int4: u8 (N, G), at most 15; absent: 8
  OptionalView group_index;   ///< for int4: i32 or i64 (K), each k's group; every group has K / G members
};

/// Describes a packed weight, whose bytes the caller owns. They suit one kind of device and one version of the library.
struct PackedWeight {
  void* storage = nullptr;  ///< bytes() bytes, aligned to 128 on a GPU and to 16 on a CPU
  Device device;
  int64_t n = 0, k = 0;
  WeightFormat format = WeightFormat::fp8;
  bool gated = false;  ///< arranged for swiglu; either arrangement gives every activation's right result
  bool block_scaled = false;
  int64_t groups = 0;             ///< for int4: G
  DType scale_type = DType::f32;  ///< for int4
  bool has_group_index = false;

  /// What `source` packs into. The caller then sets `storage`.
  static PackedWeight describe(const QuantizedWeight& source, bool gated = false);

  [[nodiscard]] size_t bytes() const;
};

/// Running this waits for the stream once, and throws before it writes if a code or a scale is not finite,
/// or if a zero point or `group_index` is out of range.
Call pack_weight(const QuantizedWeight& source, const PackedWeight& target);

/// `row_scale` is fp32 (N): all that multiplies a whole row. `scale` receives the group scales or the fp32 block
/// scales, and is ignored for a weight that has neither. A weight that has zero points or a `group_index` (i32) needs
/// outputs for them, which any other ignores.
Call unpack_weight(const PackedWeight& weight, const Output& data, const Output& scale, const Output& row_scale,
                   const std::optional<Output>& zero_point = {}, const std::optional<Output>& group_index = {});

Call dequantize(const PackedWeight& weight, DType dtype, const Output& out);

/// Rounds an (N, K) float weight to nearest. 8-bit formats get a scale for each row. `global_scale` receives one fp32
/// value for nvfp4, and is otherwise ignored. Running this waits for the stream once, to refuse NaN and infinity.
/// int4 needs `zero_point`. Its scales are fp16 for an fp16 weight and otherwise bf16, and its groups are by default
/// the largest of 128, 64 and 32 that divides K.
Call quantize_weight(const TensorView& weight, WeightFormat format, const Output& data, const Output& scale,
                     const Output& global_scale, const std::optional<Output>& zero_point = {},
                     std::optional<int64_t> group_size = {});

}  // namespace tilewright
