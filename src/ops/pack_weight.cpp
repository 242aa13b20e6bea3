// Validation and packing of a checkpoint's tensors.
#include <limits>

#include "core/arguments.hpp"
#include "core/work.hpp"
#include "ops/weights.hpp"

namespace tilewright {
namespace {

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
  require_rank("data", source.data, 2, info.bits == 4 ? "(N, K / 2) or (E, N, K / 2)" : "(N, K) or (E, N, K)");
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

/// One expert's tensors. A scale of one value, with no leading axis, serves them all.
QuantizedWeight expert_of(const QuantizedWeight& source, int64_t experts, int64_t expert) {
  const auto own = [&](const TensorView& view) {
    return view.rank > 0 && view.shape[0] == experts ? expert_of(view, experts, expert) : view;
  };
  QuantizedWeight one = source;
  one.data = own(source.data);
  one.scale = own(source.scale);
  for (OptionalView* view : {&one.global_scale, &one.zero_point, &one.group_index}) {
    if (*view) *view = own(**view);
  }
  return one;
}

Source read_expert(const QuantizedWeight& one, bool gated) {
  Arguments arguments;
  return read_source(arguments, one, gated);
}

/// Validates a weight or a stack.
PackedWeight read_description(Arguments& arguments, const QuantizedWeight& source, bool gated) {
  if (source.data.rank != 3) return read_source(arguments, source, gated).description;
  const int64_t experts = source.data.shape[0];
  arguments.read("data", source.data, {checked_info(source.format, 0).code_type});
  require(experts > 0, "data has shape ", source.data, ", but a stack needs at least one expert");
  require_expert_count("data", experts);
  const auto read = [&](std::string_view name, const TensorView& view, bool may_be_shared) {
    arguments.read(name, view, {view.dtype});  // Its type is checked with the first expert.
    require((view.rank > 0 && view.shape[0] == experts) || (may_be_shared && view.elements() == 1), name, " has shape ",
            view, " but must have a leading axis of ", experts, " experts, as data does");
  };
  read("scale", source.scale, true);
  if (source.global_scale) read("global_scale", *source.global_scale, true);
  if (source.zero_point) read("zero_point", *source.zero_point, false);
  if (source.group_index) read("group_index", *source.group_index, false);
  try {
    PackedWeight description = read_expert(expert_of(source, experts, 0), gated).description;
    description.experts = experts;
    return description;
  } catch (const TypeError&) {
    throw;
  } catch (const std::invalid_argument& error) {
    refuse("for each expert of the stack, ", error.what());
  }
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
  std::string words = text(weight.format) + " (" + (weight.experts > 0 ? text(weight.experts) + ", " : "") +
                      text(weight.n) + ", " + text(weight.k) + ")";
  if (weight.block_scaled) words += " with block scales";
  if (is_affine(weight.format))
    words += " with " + text(weight.groups) + " " + text(weight.scale_type) + " scales in a row";
  return weight.has_group_index ? words + " and a group_index" : words;
}

std::vector<ValueCheck> value_checks(const QuantizedWeight& source, bool gated) {
  const Source checked = read_expert(source, gated);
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
  return checks;
}

}  // namespace

PackedWeight PackedWeight::describe(const QuantizedWeight& source, bool gated) {
  Arguments arguments;
  return read_description(arguments, source, gated);
}

Call pack_weight(const QuantizedWeight& source, const PackedWeight& target) {
  Arguments arguments;
  const PackedWeight description = read_description(arguments, source, target.gated);
  require(summary(description) == summary(target), "out holds ", summary(target), " but the new weight is ",
          summary(description));
  const TensorView storage = parts_of(target).storage;
  arguments.write("out", storage, {DType::u8});
  return fixed_call(target.device, kWorkspaceAlignment, [=](const Backend& backend, const LaunchContext& context) {
    const auto own = [&](int64_t expert) { return expert_of(source, target.experts, expert); };
    run_checks(
        target.experts, [&](int64_t expert) { return value_checks(own(expert), target.gated); }, backend, context);
    for (int64_t expert = 0; expert < weight_count(target.experts); ++expert) {
      const QuantizedWeight one = own(expert);
      write_packed(one.data, read_expert(one, target.gated), parts_of(expert_of(target, expert)), backend, context);
    }
  });
}

}  // namespace tilewright
