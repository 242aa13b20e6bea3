#include "ops/weights.hpp"

#include "core/arguments.hpp"
#include "core/work.hpp"

namespace tilewright {
namespace {

constexpr int64_t kPartAlignment = 128;

struct PartOffsets {
  int64_t scales, row_scales, end;
};

TensorView block_scale_layout(const PackedWeight& weight) {
  return TensorView::dense(nullptr, DType::f32, {ceil_div(weight.n, kScaleBlock), ceil_div(weight.k, kScaleBlock)},
                           weight.device);
}

PartOffsets offsets_of(const PackedWeight& weight, WeightLayout layout) {
  require_size("weight", {.rank = 2, .shape = {weight.n, weight.k}});
  const bool rows = layout == WeightLayout::rows;
  const bool fp4 = is_fp4(weight.format);
  const int64_t codes = rows ? weight.n * weight.k / (fp4 ? 2 : 1)
                             : fragments::total_bytes(weight.n, weight.k, weight.format, weight.gated);
  int64_t scales = fp4 && rows ? weight.n * weight.k / scale_group(weight.format) : 0;
  if (weight.block_scaled) scales = 4 * block_scale_layout(weight).elements();
  const int64_t row_scales = round_up(codes, kPartAlignment) + round_up(scales, kPartAlignment);
  return {.scales = round_up(codes, kPartAlignment), .row_scales = row_scales, .end = row_scales + (4 * weight.n)};
}

TensorView placed(TensorView layout, const void* data) {
  layout.data = const_cast<void*>(data);
  return layout;
}

/// One value, or one for each row, as an (n, 1) matrix.
std::optional<TensorView> as_column(const TensorView& scale, int64_t n) {
  const auto stride = vector_stride(scale, n);
  if (!stride) return std::nullopt;
  TensorView column = TensorView::dense(scale.data, scale.dtype, {n, 1}, scale.device);
  column.strides[0] = *stride;
  return column;
}

/// A source's tensors, validated, each as a matrix.
struct Source {
  PackedWeight description;
  TensorView scale;
  OptionalView global_scale;
};

Source read_source(Arguments& arguments, const QuantizedWeight& source, bool gated) {
  const WeightFormat format = source.format;
  arguments.read("data", source.data, {data_layout(format, 0, 0, {}).dtype});
  require_rank("data", source.data, 2, is_fp4(format) ? "(N, K / 2)" : "(N, K)");
  const int64_t n = source.data.shape[0];
  const int64_t k = source.data.shape[1] * (is_fp4(format) ? 2 : 1);
  require_whole_groups(format, k);
  require(!gated || n % 2 == 0, "a gated weight needs rows [gate; up], an even number, but data has ", n);
  Source result{.description = {.device = source.data.device, .n = n, .k = k, .format = format, .gated = gated},
                .scale = source.scale};
  const TensorView& scale = source.scale;
  if (is_fp4(format)) {
    const TensorView layout = group_scale_layout(format, n, k, {});
    arguments.read("scale", scale, {layout.dtype});
    require(same_shape(scale, layout), "scale has shape ", scale, " but must be ", layout, ": ", format,
            " has one for every ", scale_group(format), " of K = ", k);
  } else {
    arguments.read("scale", scale, kFloats);
    if (scale.rank == 4 && scale.shape[1] == 1 && scale.shape[3] == 1) result.scale = scale.permuted({0, 2});
    const TensorView blocks = block_scale_layout(result.description);
    result.description.block_scaled = scale.elements() != 1 && same_shape(result.scale, blocks);
    if (!result.description.block_scaled) {
      const auto column = as_column(scale, n);
      if (!column) {
        refuse("scale has shape ", scale, " but must hold one value, one for each of ", n,
               " rows, or one for each 128 x 128 block: ", blocks);
      }
      result.scale = *column;
    }
  }
  if (const auto& global = source.global_scale) {
    arguments.read("global_scale", *global, kFloats);
    result.global_scale = as_column(*global, n);
    require(result.global_scale.has_value(), "global_scale has shape ", *global,
            " but must hold one value, or one for each of ", n, " rows");
  }
  return result;
}

void convert_scales(const TensorView& from, const TensorView& to, const Backend& backend,
                    const LaunchContext& context) {
  backend.for_each(
      MultiplyScales{.first = matrix_of(from), .out = matrix_of(to), .rows = to.shape[0], .cols = to.shape[1]},
      context);
}

TensorView row_scale_column(const PackedParts& parts) {
  return TensorView::dense(parts.row_scales, DType::f32, {parts.ref.n, 1});
}

void write_packed(const TensorView& data, const Source& source, const PackedParts& parts, const Backend& backend,
                  const LaunchContext& context) {
  const PackedWeight& weight = source.description;
  const PackedRef& ref = parts.ref;
  if (ref.layout == WeightLayout::fragments) {
    backend.for_each(PackFragments{.data = matrix_of(data),
                                   .scale = matrix_of(source.scale),
                                   .target = static_cast<uint8_t*>(parts.storage.data),
                                   .n = ref.n,
                                   .k = ref.k,
                                   .format = ref.format,
                                   .gated = ref.gated},
                     context);
  } else if (data.elements() > 0) {
    backend.copy(copy_between(data, placed(dense_like(data, data.dtype), ref.codes)), context);
    if (is_fp4(ref.format)) {
      backend.copy(copy_between(source.scale, placed(dense_like(source.scale, DType::u8), ref.group_scales)), context);
    }
  }
  if (weight.block_scaled) {
    convert_scales(source.scale, placed(block_scale_layout(weight), ref.block_scales), backend, context);
  }
  const bool by_row = !is_fp4(ref.format) && !weight.block_scaled;
  backend.for_each(MultiplyScales{.first = by_row ? matrix_of(source.scale) : MatrixRef{},
                                  .second = source.global_scale ? matrix_of(*source.global_scale) : MatrixRef{},
                                  .out = matrix_of(row_scale_column(parts)),
                                  .rows = ref.n,
                                  .cols = 1},
                   context);
}

std::string summary(const PackedWeight& weight) {
  return text(weight.format) + " (" + text(weight.n) + ", " + text(weight.k) + ")" +
         (weight.block_scaled ? " with block scales" : "");
}

}  // namespace

void require_whole_groups(WeightFormat format, int64_t k) {
  require(!is_fp4(format) || k % scale_group(format) == 0, "K is ", k, ", which cuts a scale group: ", format,
          " needs a multiple of its group size, ", scale_group(format));
}

TensorView data_layout(WeightFormat format, int64_t n, int64_t k, Device device) {
  if (is_fp4(format)) return TensorView::dense(nullptr, DType::u8, {n, k / 2}, device);
  return TensorView::dense(nullptr, format == WeightFormat::fp8 ? DType::e4m3 : DType::i8, {n, k}, device);
}

TensorView group_scale_layout(WeightFormat format, int64_t n, int64_t k, Device device) {
  const DType dtype = format == WeightFormat::nvfp4 ? DType::e4m3 : DType::u8;
  return TensorView::dense(nullptr, dtype, {n, k / scale_group(format)}, device);
}

void require_finite(std::span<const NamedMatrix> matrices, const Backend& backend, const LaunchContext& context) {
  auto* const flags = reinterpret_cast<uint8_t*>(context.workspace);
  backend.copy(copy_between(TensorView::dense(flags, DType::u8, {0}),
                            TensorView::dense(flags, DType::u8, {std::ssize(matrices)})),
               context);
  for (size_t i = 0; i < matrices.size(); ++i) {
    const TensorView& view = matrices[i].view;
    backend.for_each(
        FindNonFinite{.values = matrix_of(view), .found = flags + i, .rows = view.shape[0], .cols = view.shape[1]},
        context);
  }
  std::vector<uint8_t> found(matrices.size());
  backend.read_back(found.data(), flags, found.size(), context);
  for (size_t i = 0; i < matrices.size(); ++i) {
    const bool codes = size_of(matrices[i].view.dtype) == 1;
    require(found[i] == 0, matrices[i].name, codes ? " holds a NaN code" : " holds NaN or infinity",
            ", but a quantised weight must be finite");
  }
}

PackedWeight PackedWeight::describe(const QuantizedWeight& source, bool gated) {
  Arguments arguments;
  return read_source(arguments, source, gated).description;
}

size_t PackedWeight::bytes() const { return offsets_of(*this, backend_for(device.kind).weight_layout()).end; }

PackedParts parts_of(const PackedWeight& weight) {
  require(weight.n >= 0 && weight.k >= 0 && (!weight.gated || weight.n % 2 == 0) &&
              !(weight.block_scaled && is_fp4(weight.format)),
          "weight's description did not come from PackedWeight::describe");
  require_whole_groups(weight.format, weight.k);
  const int64_t alignment = weight.device.kind == DeviceKind::cpu ? 16 : kPartAlignment;
  require(weight.n == 0 || reinterpret_cast<intptr_t>(weight.storage) % alignment == 0,
          "a packed weight's storage must be aligned to ", alignment, " bytes");
  const WeightLayout layout = backend_for(weight.device.kind).weight_layout();
  const PartOffsets offsets = offsets_of(weight, layout);
  auto* const bytes = static_cast<uint8_t*>(weight.storage);
  const bool separate_groups = is_fp4(weight.format) && layout == WeightLayout::rows;
  return {.storage = TensorView::dense(bytes, DType::u8, {offsets.end}, weight.device),
          .ref = {.codes = bytes,
                  .group_scales = separate_groups ? bytes + offsets.scales : nullptr,
                  .block_scales = weight.block_scaled ? reinterpret_cast<float*>(bytes + offsets.scales) : nullptr,
                  .n = weight.n,
                  .k = weight.k,
                  .format = weight.format,
                  .layout = layout,
                  .gated = weight.gated && layout == WeightLayout::fragments},
          .row_scales = reinterpret_cast<float*>(bytes + offsets.row_scales)};
}

Call pack_weight(const QuantizedWeight& source, const PackedWeight& target) {
  Arguments arguments;
  const Source checked = read_source(arguments, source, target.gated);
  require(summary(checked.description) == summary(target), "out holds ", summary(target), " but the new weight is ",
          summary(checked.description));
  const PackedParts parts = parts_of(target);
  arguments.write("out", parts.storage, {DType::u8});
  std::vector<NamedMatrix> suspects = {{.name = "scale", .view = checked.scale}};
  if (source.format == WeightFormat::fp8) suspects.push_back({.name = "data", .view = source.data});
  if (checked.global_scale) suspects.push_back({.name = "global_scale", .view = *checked.global_scale});
  return fixed_call(target.device, kWorkspaceAlignment,
                    [=, data = source.data](const Backend& backend, const LaunchContext& context) {
                      require_finite(suspects, backend, context);
                      write_packed(data, checked, parts, backend, context);
                    });
}

Call unpack_weight(const PackedWeight& weight, const Output& data, const Output& scale, const Output& row_scale) {
  Arguments arguments;
  const PackedParts parts = parts_of(weight);
  arguments.read("weight", parts.storage, {DType::u8});
  const TensorView codes =
      arguments.result("data", data, data_layout(weight.format, weight.n, weight.k, weight.device));
  TensorView scales;
  if (weight.block_scaled) {
    scales = arguments.result("scale", scale, block_scale_layout(weight));
  } else if (is_fp4(weight.format)) {
    scales = arguments.result("scale", scale, group_scale_layout(weight.format, weight.n, weight.k, weight.device));
  }
  const TensorView rows =
      arguments.result("row_scale", row_scale, TensorView::dense(nullptr, DType::f32, {weight.n}, weight.device));
  return fixed_call(weight.device, 0, [=](const Backend& backend, const LaunchContext& context) {
    backend.for_each(UnpackBytes{.weight = parts.ref, .data = matrix_of(codes), .scale = matrix_of(scales)}, context);
    if (weight.block_scaled) {
      convert_scales(placed(block_scale_layout(weight), parts.ref.block_scales), scales, backend, context);
    }
    convert_scales(row_scale_column(parts), unsqueezed(rows, 1), backend, context);
  });
}

Call dequantize(const PackedWeight& weight, DType dtype, const Output& out) {
  Arguments arguments;
  const PackedParts parts = parts_of(weight);
  arguments.read("weight", parts.storage, {DType::u8});
  require_type("dtype", dtype, kFloats);
  const TensorView layout = TensorView::dense(nullptr, dtype, {weight.n, weight.k}, weight.device);
  const Dequantize job{
      .weight = parts.ref, .row_scales = parts.row_scales, .out = matrix_of(arguments.result("out", out, layout))};
  return fixed_call(weight.device, 0,
                    [job](const Backend& backend, const LaunchContext& context) { backend.for_each(job, context); });
}

}  // namespace tilewright
