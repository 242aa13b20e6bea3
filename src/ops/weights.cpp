#include "ops/weights.hpp"

#include <limits>

#include "core/arguments.hpp"
#include "core/work.hpp"

namespace tilewright {
namespace {

constexpr int64_t kPartAlignment = 128;

struct PartOffsets {
  int64_t scales, low_bits, order, row_scales, end;
};

bool has_scale_bytes(WeightFormat format) { return info_of(format).scaling == Scaling::group_bytes; }

bool is_affine(WeightFormat format) { return info_of(format).scaling == Scaling::affine_groups; }

bool groups_fit(int64_t k, int64_t groups) {
  if (k == 0 || groups == 1) return groups <= 1;
  return groups > 0 && k % groups == 0 && k / groups % group_word::kShortestSpan == 0;
}

TensorView block_scale_layout(const PackedWeight& weight) {
  return TensorView::dense(nullptr, DType::f32, {ceil_div(weight.n, kScaleBlock), ceil_div(weight.k, kScaleBlock)},
                           weight.device);
}

/// It has no addresses yet.
PackedRef shape_of(const PackedWeight& weight, WeightLayout layout) {
  return {.n = weight.n,
          .k = weight.k,
          .format = weight.format,
          .layout = layout,
          .gated = weight.gated && layout == WeightLayout::fragments,
          .scale_type = weight.scale_type,
          .group_span = is_affine(weight.format) ? group_word::span_for(weight.k, weight.groups) : 0};
}

/// The bytes of whichever table of scales lies apart from the codes.
int64_t scale_table_bytes(const PackedWeight& weight, const PackedRef& ref) {
  const FormatInfo info = info_of(weight.format);
  if (weight.block_scaled) return 4 * block_scale_layout(weight).elements();
  if (is_affine(weight.format)) return 4 * group_word_count(ref);
  if (!has_scale_bytes(weight.format)) return 0;
  if (ref.layout == WeightLayout::rows) return weight.n * weight.k / info.group_size;
  return info.fits_f16 ? 0 : fragments::row_blocks(ref.n, ref.gated) * fragments::kBlock;
}

PartOffsets offsets_of(const PackedWeight& weight, WeightLayout layout) {
  const FormatInfo info = checked_info(weight.format, weight.k);
  const bool groups_agree = is_affine(weight.format)
                                ? groups_fit(weight.k, weight.groups) && (weight.groups > 0) == (weight.k > 0) &&
                                      weight.k % 2 == 0 && kFloats.has(weight.scale_type)
                                : weight.groups == 0 && !weight.has_group_index;
  require(weight.n >= 0 && weight.k >= 0 && (!weight.gated || weight.n % 2 == 0) && groups_agree &&
              (!weight.block_scaled || info.scaling == Scaling::rows_or_blocks),
          "weight's description did not come from PackedWeight::describe");
  require_size("weight", {.rank = 2, .shape = {weight.n, weight.k}});
  const auto after = [](int64_t offset, int64_t bytes) { return offset + round_up(bytes, kPartAlignment); };
  PartOffsets offsets{};
  offsets.scales =
      after(0, layout == WeightLayout::rows ? weight.n * row_pitch(weight.k, info) * info.bits / 8
                                            : fragments::total_bytes(weight.n, weight.k, info, weight.gated));
  offsets.low_bits = after(offsets.scales, scale_table_bytes(weight, shape_of(weight, layout)));
  offsets.order = after(offsets.low_bits, weight.scale_type == DType::f32 ? weight.n * weight.groups : 0);
  offsets.row_scales = after(offsets.order, weight.has_group_index ? 2 * 4 * weight.k : 0);
  offsets.end = offsets.row_scales + (4 * weight.n);
  return offsets;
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
  GroupedSource grouped;  ///< Only affine groups set it.
};

void read_affine_groups(Arguments& arguments, const QuantizedWeight& source, Source& result) {
  PackedWeight& weight = result.description;
  const TensorView& scale = source.scale;
  arguments.read("scale", scale, kFloats);
  require(scale.rank == 2 && scale.shape[0] == weight.n, "scale has shape ", scale, " but must be (", weight.n,
          ", G), with one value for each group of each row");
  const int64_t groups = scale.shape[1];
  require(groups_fit(weight.k, groups), "scale has shape ", scale, ", but K = ", weight.k, " cannot be cut into ",
          groups, " groups: the group size must divide K and be a multiple of 32, unless a row is one group");
  weight.groups = weight.k > 0 ? groups : 0;
  weight.scale_type = scale.dtype;
  result.grouped = {
      .data = matrix_of(source.data), .scale = matrix_of(scale), .n = weight.n, .k = weight.k, .groups = weight.groups};
  if (const auto& zero_point = source.zero_point) {
    arguments.read("zero_point", *zero_point, {DType::u8});
    require_shape("zero_point", *zero_point, {weight.n, groups});
    result.grouped.zero_point = matrix_of(*zero_point);
  }
  if (const auto& group_index = source.group_index) {
    arguments.read("group_index", *group_index, kIndices);
    require_shape("group_index", *group_index, {weight.k});
    require(weight.k <= std::numeric_limits<int32_t>::max(), "K is ", weight.k,
            ", but group_index needs it below 2^31");
    result.grouped.group_index = matrix_of(*group_index);
    weight.has_group_index = true;
  }
}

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
  require(is_affine(format) || !source.zero_point, "zero_point was given, but ", format, " has no zero points");
  require(is_affine(format) || !source.group_index, "group_index was given, but ", format, " has no activation order");
  if (is_affine(format)) {
    read_affine_groups(arguments, source, result);
  } else if (has_scale_bytes(format)) {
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
  auto* const codes = static_cast<uint8_t*>(parts.storage.data);
  if (parts.tables.order != nullptr) backend.for_each(SortByGroup{source.grouped, parts.tables}, context);
  if (is_affine(ref.format)) {
    backend.for_each(PackGroupWords{source.grouped, parts.tables, ref, const_cast<uint32_t*>(ref.group_words)},
                     context);
  }
  if (ref.row_max_scales != nullptr) {
    backend.for_each(RowMaxScales{.scale = matrix_of(source.scale),
                                  .target = const_cast<uint8_t*>(ref.row_max_scales),
                                  .n = ref.n,
                                  .groups = source.scale.shape[1],
                                  .gated = ref.gated},
                     context);
  }
  if (ref.layout == WeightLayout::fragments) {
    backend.for_each(PackFragments{matrix_of(data), matrix_of(source.scale), parts.tables, ref, codes}, context);
  } else if (is_affine(ref.format)) {
    backend.for_each(PackGroupedRows{matrix_of(data), parts.tables, ref, codes}, context);
  } else if (data.elements() > 0) {
    backend.copy(copy_between(data, placed(dense_like(data, data.dtype), ref.codes)), context);
    if (has_scale_bytes(ref.format)) {
      backend.copy(copy_between(source.scale, placed(dense_like(source.scale, DType::u8), ref.group_scales)), context);
    }
  }
  if (weight.block_scaled) {
    convert_scales(source.scale, placed(block_scale_layout(weight), ref.block_scales), backend, context);
  }
  const bool by_row = info_of(ref.format).scaling == Scaling::rows_or_blocks && !weight.block_scaled;
  backend.for_each(MultiplyScales{.first = by_row ? matrix_of(source.scale) : MatrixRef{},
                                  .second = source.global_scale ? matrix_of(*source.global_scale) : MatrixRef{},
                                  .out = matrix_of(row_scale_column(parts)),
                                  .rows = ref.n,
                                  .cols = 1},
                   context);
}

ValueCheck overflow_check(const TensorView& data, const Source& source) {
  const auto job = [=](uint8_t* flag) -> Job {
    const PackedWeight& weight = source.description;
    const MatrixRef global = source.global_scale ? matrix_of(*source.global_scale) : MatrixRef{};
    if (is_affine(weight.format)) return FindGroupOverflow{source.grouped, global, flag};
    return FindOverflow{.data = matrix_of(data),
                        .scale = matrix_of(source.scale),
                        .global_scale = global,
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
  std::string words = text(weight.format) + " (" + text(weight.n) + ", " + text(weight.k) + ")";
  if (weight.block_scaled) words += " with block scales";
  if (is_affine(weight.format))
    words += " with " + text(weight.groups) + " " + text(weight.scale_type) + " scales in a row";
  return weight.has_group_index ? words + " and a group_index" : words;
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

const Output& required(std::string_view name, const std::optional<Output>& output, WeightFormat format) {
  if (!output) refuse("this ", format, " weight has a ", name, ", but no output was given for it");
  return *output;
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
  const WeightLayout layout = backend_for(weight.device.kind).weight_layout();
  const PartOffsets offsets = offsets_of(weight, layout);
  const int64_t alignment = weight.device.kind == DeviceKind::cpu ? 16 : kPartAlignment;
  require(weight.n == 0 || reinterpret_cast<intptr_t>(weight.storage) % alignment == 0,
          "a packed weight's storage must be aligned to ", alignment, " bytes");
  auto* const bytes = static_cast<uint8_t*>(weight.storage);
  PackedParts parts{.storage = TensorView::dense(bytes, DType::u8, {offsets.end}, weight.device),
                    .ref = shape_of(weight, layout),
                    .tables = {.groups = weight.groups},
                    .row_scales = reinterpret_cast<float*>(bytes + offsets.row_scales)};
  PackedRef& ref = parts.ref;
  ref.codes = bytes;
  const uint8_t* const scales = bytes + offsets.scales;
  if (weight.block_scaled) {
    ref.block_scales = reinterpret_cast<const float*>(scales);
  } else if (is_affine(weight.format)) {
    ref.group_words = reinterpret_cast<const uint32_t*>(scales);
  } else if (has_scale_bytes(weight.format) && layout == WeightLayout::rows) {
    ref.group_scales = scales;
  } else if (!info_of(weight.format).fits_f16) {
    ref.row_max_scales = scales;
  }
  if (offsets.order > offsets.low_bits) parts.tables.low_bits = bytes + offsets.low_bits;
  if (offsets.row_scales > offsets.order) {
    parts.tables.order = reinterpret_cast<int32_t*>(bytes + offsets.order);
    parts.tables.places = parts.tables.order + weight.k;
  }
  return parts;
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
  const GroupedSource& grouped = checked.grouped;
  if (source.zero_point) {
    checks.push_back(
        {[=](uint8_t* flag) { return FindLargeZeroPoint{grouped, flag}; }, "zero_point holds a value above 15"});
  }
  if (source.group_index && grouped.groups > 0) {
    checks.push_back({[=](uint8_t* flag) { return FindUnevenGroup{grouped, flag}; },
                      "group_index must hold each of the groups 0 to " + text(grouped.groups - 1) + " exactly " +
                          text(grouped.k / grouped.groups) + " times, and nothing else"});
  }
  checks.push_back(overflow_check(source.data, checked));
  return fixed_call(target.device, kWorkspaceAlignment,
                    [=, data = source.data](const Backend& backend, const LaunchContext& context) {
                      run_checks(checks, backend, context);
                      write_packed(data, checked, parts, backend, context);
                    });
}

Call unpack_weight(const PackedWeight& weight, const Output& data, const Output& scale, const Output& row_scale,
                   const std::optional<Output>& zero_point, const std::optional<Output>& group_index) {
  Arguments arguments;
  const PackedParts parts = parts_of(weight);
  arguments.read("weight", parts.storage, {DType::u8});
  const TensorView codes =
      arguments.result("data", data, data_layout(info_of(weight.format), weight.n, weight.k, weight.device));
  TensorView scales;
  TensorView zeros;
  TensorView indices;
  if (is_affine(weight.format)) {
    scales = arguments.result("scale", scale,
                              TensorView::dense(nullptr, weight.scale_type, {weight.n, weight.groups}, weight.device));
    zeros = arguments.result("zero_point", required("zero_point", zero_point, weight.format),
                             dense_like(scales, DType::u8));
    if (weight.has_group_index) {
      indices = arguments.result("group_index", required("group_index", group_index, weight.format),
                                 TensorView::dense(nullptr, DType::i32, {weight.k}, weight.device));
    }
  } else if (weight.block_scaled) {
    scales = arguments.result("scale", scale, block_scale_layout(weight));
  } else if (has_scale_bytes(weight.format)) {
    scales =
        arguments.result("scale", scale, group_scale_layout(info_of(weight.format), weight.n, weight.k, weight.device));
  }
  const TensorView rows =
      arguments.result("row_scale", row_scale, TensorView::dense(nullptr, DType::f32, {weight.n}, weight.device));
  return fixed_call(weight.device, 0, [=](const Backend& backend, const LaunchContext& context) {
    backend.for_each(
        UnpackBytes{.weight = parts.ref, .tables = parts.tables, .data = matrix_of(codes), .scale = matrix_of(scales)},
        context);
    if (is_affine(weight.format)) {
      backend.for_each(UnpackGroups{.weight = parts.ref,
                                    .tables = parts.tables,
                                    .scale = matrix_of(scales),
                                    .zero_point = matrix_of(zeros),
                                    .group_index = matrix_of(indices)},
                       context);
    }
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
  const Dequantize job{.weight = parts.ref,
                       .tables = parts.tables,
                       .row_scales = parts.row_scales,
                       .out = matrix_of(arguments.result("out", out, layout))};
  return fixed_call(weight.device, 0,
                    [job](const Backend& backend, const LaunchContext& context) { backend.for_each(job, context); });
}

}  // namespace tilewright
