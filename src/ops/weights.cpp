#include "ops/weights.hpp"

#include "core/arguments.hpp"
#include "core/work.hpp"

namespace tilewright {
namespace {

constexpr int64_t kPartAlignment = 128;

struct PartOffsets {
  int64_t scales, row_scales, end;
};

bool has_scale_bytes(WeightFormat format) { return info_of(format).scaling == Scaling::group_bytes; }

TensorView block_scale_layout(const PackedWeight& weight) {
  return TensorView::dense(nullptr, DType::f32, {ceil_div(weight.n, kScaleBlock), ceil_div(weight.k, kScaleBlock)},
                           weight.device);
}

PartOffsets offsets_of(const PackedWeight& weight, WeightLayout layout) {
  require_size("weight", {.rank = 2, .shape = {weight.n, weight.k}});
  const bool rows = layout == WeightLayout::rows;
  const FormatInfo info = info_of(weight.format);
  const int64_t codes =
      rows ? weight.n * weight.k * info.bits / 8 : fragments::total_bytes(weight.n, weight.k, info, weight.gated);
  int64_t scales = has_scale_bytes(weight.format) && rows ? weight.n * weight.k / info.group_size : 0;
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
  const FormatInfo info = checked_info(format, 0);
  arguments.read("data", source.data, {info.code_type});
  require_rank("data", source.data, 2, info.bits == 4 ? "(N, K / 2)" : "(N, K)");
  const int64_t n = source.data.shape[0];
  const int64_t k = source.data.shape[1] * (8 / info.bits);
  checked_info(format, k);
  require(!gated || n % 2 == 0, "a gated weight needs rows [gate; up], an even number, but data has ", n);
  Source result{.description = {.device = source.data.device, .n = n, .k = k, .format = format, .gated = gated},
                .scale = source.scale};
  const TensorView& scale = source.scale;
  if (has_scale_bytes(format)) {
    const TensorView layout = group_scale_layout(info, n, k, {});
    arguments.read("scale", scale, {layout.dtype});
    require(same_shape(scale, layout), "scale has shape ", scale, " but must be ", layout, ": ", format,
            " has one for every ", info.group_size, " of K = ", k);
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
    if (has_scale_bytes(ref.format)) {
      backend.copy(copy_between(source.scale, placed(dense_like(source.scale, DType::u8), ref.group_scales)), context);
    }
  }
  if (weight.block_scaled) {
    convert_scales(source.scale, placed(block_scale_layout(weight), ref.block_scales), backend, context);
  }
  const bool by_row = !has_scale_bytes(ref.format) && !weight.block_scaled;
  backend.for_each(MultiplyScales{.first = by_row ? matrix_of(source.scale) : MatrixRef{},
                                  .second = source.global_scale ? matrix_of(*source.global_scale) : MatrixRef{},
                                  .out = matrix_of(row_scale_column(parts)),
                                  .rows = ref.n,
                                  .cols = 1},
                   context);
}

ValueCheck overflow_check(const TensorView& data, const Source& source) {
  const auto job = [=](uint8_t* flag) {
    const PackedWeight& weight = source.description;
    return FindOverflow{.data = matrix_of(data),
                        .scale = matrix_of(source.scale),
                        .global_scale = source.global_scale ? matrix_of(*source.global_scale) : MatrixRef{},
                        .found = flag,
                        .n = weight.n,
                        .k = weight.k,
                        .format = weight.format,
                        .block_scaled = weight.block_scaled};
  };
  return {job, text(source.global_scale ? "data times scale and global_scale" : "data times scale") +
                   " overflows float32, but a quantised weight must be finite"};
}

std::string summary(const PackedWeight& weight) {
  return text(weight.format) + " (" + text(weight.n) + ", " + text(weight.k) + ")" +
         (weight.block_scaled ? " with block scales" : "");
}

}  // namespace

FormatInfo checked_info(WeightFormat format, int64_t k) {
  std::ignore = text(format);  // This refuses a value that is no enumerator.
  const FormatInfo info = info_of(format);
  require(k % info.group_size == 0, "K is ", k, ", which cuts a scale group: ", format,
          " needs a multiple of its group size, ", info.group_size);
  return info;
}

TensorView data_layout(FormatInfo format, int64_t n, int64_t k, Device device) {
  return TensorView::dense(nullptr, format.code_type, {n, k * format.bits / 8}, device);
}

TensorView group_scale_layout(FormatInfo format, int64_t n, int64_t k, Device device) {
  return TensorView::dense(nullptr, format.scale_type, {n, k / format.group_size}, device);
}

ValueCheck finite_check(std::string_view name, const TensorView& matrix) {
  const auto job = [matrix](uint8_t* flag) {
    return FindNonFinite{.values = matrix_of(matrix), .found = flag, .rows = matrix.shape[0], .cols = matrix.shape[1]};
  };
  return {job, text(name) + (size_of(matrix.dtype) == 1 ? " holds a NaN code" : " holds NaN or infinity") +
                   ", but a quantised weight must be finite"};
}

void run_checks(std::span<const ValueCheck> checks, const Backend& backend, const LaunchContext& context) {
  auto* const flags = reinterpret_cast<uint8_t*>(context.workspace);
  backend.copy(
      copy_between(TensorView::dense(flags, DType::u8, {0}), TensorView::dense(flags, DType::u8, {std::ssize(checks)})),
      context);
  for (size_t i = 0; i < checks.size(); ++i) backend.for_each(checks[i].job(flags + i), context);
  std::vector<uint8_t> found(checks.size());
  backend.read_back(found.data(), flags, found.size(), context);
  for (size_t i = 0; i < checks.size(); ++i) require(found[i] == 0, checks[i].message);
}

PackedWeight PackedWeight::describe(const QuantizedWeight& source, bool gated) {
  Arguments arguments;
  return read_source(arguments, source, gated).description;
}

size_t PackedWeight::bytes() const { return offsets_of(*this, backend_for(device.kind).weight_layout()).end; }

PackedParts parts_of(const PackedWeight& weight) {
  require(weight.n >= 0 && weight.k >= 0 && (!weight.gated || weight.n % 2 == 0) &&
              !(weight.block_scaled && has_scale_bytes(weight.format)),
          "weight's description did not come from PackedWeight::describe");
  checked_info(weight.format, weight.k);
  const int64_t alignment = weight.device.kind == DeviceKind::cpu ? 16 : kPartAlignment;
  require(weight.n == 0 || reinterpret_cast<intptr_t>(weight.storage) % alignment == 0,
          "a packed weight's storage must be aligned to ", alignment, " bytes");
  const WeightLayout layout = backend_for(weight.device.kind).weight_layout();
  const PartOffsets offsets = offsets_of(weight, layout);
  auto* const bytes = static_cast<uint8_t*>(weight.storage);
  const bool separate_groups = has_scale_bytes(weight.format) && layout == WeightLayout::rows;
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
  std::vector checks = {finite_check("scale", checked.scale)};
  if (source.data.dtype == DType::e4m3) checks.push_back(finite_check("data", source.data));
  if (checked.global_scale) checks.push_back(finite_check("global_scale", *checked.global_scale));
  checks.push_back(overflow_check(source.data, checked));
  return fixed_call(target.device, kWorkspaceAlignment,
                    [=, data = source.data](const Backend& backend, const LaunchContext& context) {
                      run_checks(checks, backend, context);
                      write_packed(data, checked, parts, backend, context);
                    });
}

Call unpack_weight(const PackedWeight& weight, const Output& data, const Output& scale, const Output& row_scale) {
  Arguments arguments;
  const PackedParts parts = parts_of(weight);
  arguments.read("weight", parts.storage, {DType::u8});
  const TensorView codes =
      arguments.result("data", data, data_layout(info_of(weight.format), weight.n, weight.k, weight.device));
  TensorView scales;
  if (weight.block_scaled) {
    scales = arguments.result("scale", scale, block_scale_layout(weight));
  } else if (has_scale_bytes(weight.format)) {
    scales =
        arguments.result("scale", scale, group_scale_layout(info_of(weight.format), weight.n, weight.k, weight.device));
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
