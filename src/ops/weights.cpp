#include "ops/weights.hpp"

#include <algorithm>

#include "core/arguments.hpp"
#include "core/work.hpp"

namespace tilewright {
namespace {

constexpr int64_t kPartAlignment = 128;
constexpr int64_t kExpertAlignment = 256;

struct PartOffsets {
  int64_t scales, low_bits, order, row_scales, end;
  int64_t expert_bytes;  ///< It is 0 unless the weight is a stack.
  int64_t total;
};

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
  require(weight.experts >= 0 && weight.n >= 0 && weight.k >= 0 && (!weight.gated || weight.n % 2 == 0) &&
              groups_agree && (!weight.block_scaled || info.scaling == Scaling::rows_or_blocks),
          "weight's description did not come from PackedWeight::describe");
  require_size("weight", {.rank = 2, .shape = {weight.n, weight.k}});
  require_expert_count("weight", weight.experts);
  require_size("weight", {.rank = 3, .shape = {weight.experts, weight.n, weight.k}});
  const auto after = [](int64_t offset, int64_t bytes) { return offset + round_up(bytes, kPartAlignment); };
  PartOffsets offsets{};
  offsets.scales =
      after(0, layout == WeightLayout::rows ? weight.n * row_pitch(weight.k, info) * info.bits / 8
                                            : fragments::total_bytes(weight.n, weight.k, info, weight.gated));
  offsets.low_bits = after(offsets.scales, scale_table_bytes(weight, shape_of(weight, layout)));
  offsets.order = after(offsets.low_bits, weight.scale_type == DType::f32 ? weight.n * weight.groups : 0);
  offsets.row_scales = after(offsets.order, weight.has_group_index ? 2 * 4 * weight.k : 0);
  offsets.end = offsets.row_scales + (4 * weight.n);
  offsets.expert_bytes = weight.experts > 0 ? round_up(offsets.end, kExpertAlignment) : 0;
  offsets.total = weight.experts > 0 ? weight.experts * offsets.expert_bytes : offsets.end;
  return offsets;
}

}  // namespace

bool groups_fit(int64_t k, int64_t groups) {
  if (k == 0 || groups == 1) return groups <= 1;
  return groups > 0 && k % groups == 0 && k / groups % group_word::kShortestSpan == 0;
}

TensorView block_scale_layout(const PackedWeight& weight) {
  return TensorView::dense(nullptr, DType::f32, {ceil_div(weight.n, kScaleBlock), ceil_div(weight.k, kScaleBlock)},
                           weight.device);
}

TensorView placed(TensorView layout, const void* data) {
  layout.data = const_cast<void*>(data);
  return layout;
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

void require_expert_count(std::string_view name, int64_t experts) {
  require(experts <= kMaxExperts, name, " has ", experts, " experts, past the limit of ", kMaxExperts);
}

TensorView stacked(const TensorView& layout, int64_t experts) {
  if (experts == 0) return layout;
  TensorView stack = unsqueezed(layout, 0);
  stack.shape[0] = experts;
  return dense_like(stack, stack.dtype);
}

TensorView expert_of(const TensorView& view, int64_t experts, int64_t expert) {
  if (experts == 0 || view.rank == 0) return view;
  TensorView one{.dtype = view.dtype, .device = view.device, .rank = view.rank - 1};
  std::copy_n(view.shape.begin() + 1, one.rank, one.shape.begin());
  std::copy_n(view.strides.begin() + 1, one.rank, one.strides.begin());
  if (view.data != nullptr)
    one.data = static_cast<std::byte*>(view.data) + (expert * view.strides[0] * size_of(view.dtype));
  return one;
}

PackedWeight expert_of(const PackedWeight& stack, int64_t expert) {
  PackedWeight weight = stack;
  weight.experts = 0;
  weight.storage = static_cast<std::byte*>(stack.storage) + (expert * parts_of(stack).ref.expert_bytes);
  return weight;
}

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

void run_checks(int64_t experts, const std::function<std::vector<ValueCheck>(int64_t)>& checks_of,
                const Backend& backend, const LaunchContext& context) {
  const std::vector<ValueCheck> checks = checks_of(0);
  auto* const flags = reinterpret_cast<uint8_t*>(context.workspace);
  backend.copy(
      copy_between(TensorView::dense(flags, DType::u8, {0}), TensorView::dense(flags, DType::u8, {std::ssize(checks)})),
      context);
  for (int64_t expert = 0; expert < weight_count(experts); ++expert) {
    const std::vector<ValueCheck> own = checks_of(expert);
    for (size_t i = 0; i < own.size(); ++i) backend.for_each(own[i].job(flags + i), context);
  }
  std::vector<uint8_t> found(checks.size());
  backend.read_back(found.data(), flags, found.size(), context);
  for (size_t i = 0; i < checks.size(); ++i) require(found[i] == 0, checks[i].message);
}

size_t PackedWeight::bytes() const { return offsets_of(*this, backend_for(device.kind).weight_layout()).total; }

PackedParts parts_of(const PackedWeight& weight) {
  const WeightLayout layout = backend_for(weight.device.kind).weight_layout();
  const PartOffsets offsets = offsets_of(weight, layout);
  const int64_t alignment = weight.device.kind == DeviceKind::cpu ? 16 : kPartAlignment;
  require(weight.n == 0 || reinterpret_cast<intptr_t>(weight.storage) % alignment == 0,
          "a packed weight's storage must be aligned to ", alignment, " bytes");
  auto* const bytes = static_cast<uint8_t*>(weight.storage);
  PackedParts parts{.storage = TensorView::dense(bytes, DType::u8, {offsets.total}, weight.device),
                    .ref = shape_of(weight, layout),
                    .tables = {.groups = weight.groups},
                    .row_scales = reinterpret_cast<float*>(bytes + offsets.row_scales)};
  PackedRef& ref = parts.ref;
  ref.codes = bytes;
  ref.expert_bytes = offsets.expert_bytes;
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

Call unpack_weight(const PackedWeight& weight, const Output& data, const Output& scale, const Output& row_scale,
                   const std::optional<Output>& zero_point, const std::optional<Output>& group_index) {
  Arguments arguments;
  const TensorView storage = parts_of(weight).storage;
  arguments.read("weight", storage, {DType::u8});
  const auto result = [&](std::string_view name, const Output& output, const TensorView& layout) {
    return arguments.result(name, output, stacked(layout, weight.experts));
  };
  const TensorView codes = result("data", data, data_layout(info_of(weight.format), weight.n, weight.k, weight.device));
  TensorView scales;
  TensorView zeros;
  TensorView indices;
  if (is_affine(weight.format)) {
    const TensorView layout = TensorView::dense(nullptr, weight.scale_type, {weight.n, weight.groups}, weight.device);
    scales = result("scale", scale, layout);
    zeros = result("zero_point", required("zero_point", zero_point, weight.format), dense_like(layout, DType::u8));
    if (weight.has_group_index) {
      indices = result("group_index", required("group_index", group_index, weight.format),
                       TensorView::dense(nullptr, DType::i32, {weight.k}, weight.device));
    }
  } else if (weight.block_scaled) {
    scales = result("scale", scale, block_scale_layout(weight));
  } else if (has_scale_bytes(weight.format)) {
    scales = result("scale", scale, group_scale_layout(info_of(weight.format), weight.n, weight.k, weight.device));
  }
  const TensorView rows =
      result("row_scale", row_scale, TensorView::dense(nullptr, DType::f32, {weight.n}, weight.device));
  return fixed_call(weight.device, 0, [=](const Backend& backend, const LaunchContext& context) {
    for (int64_t expert = 0; expert < weight_count(weight.experts); ++expert) {
      const PackedParts parts = parts_of(expert_of(weight, expert));
      const auto own = [&](const TensorView& view) { return expert_of(view, weight.experts, expert); };
      backend.for_each(UnpackBytes{.weight = parts.ref,
                                   .tables = parts.tables,
                                   .data = matrix_of(own(codes)),
                                   .scale = matrix_of(own(scales))},
                       context);
      if (is_affine(weight.format)) {
        backend.for_each(UnpackGroups{.weight = parts.ref,
                                      .tables = parts.tables,
                                      .scale = matrix_of(own(scales)),
                                      .zero_point = matrix_of(own(zeros)),
                                      .group_index = matrix_of(own(indices))},
                         context);
      }
      if (weight.block_scaled) {
        convert_scales(placed(block_scale_layout(weight), parts.ref.block_scales), own(scales), backend, context);
      }
      convert_scales(row_scale_column(parts), unsqueezed(own(rows), 1), backend, context);
    }
  });
}

Call dequantize(const PackedWeight& weight, DType dtype, const Output& out) {
  Arguments arguments;
  const TensorView storage = parts_of(weight).storage;
  arguments.read("weight", storage, {DType::u8});
  require_type("dtype", dtype, kFloats);
  const TensorView layout = TensorView::dense(nullptr, dtype, {weight.n, weight.k}, weight.device);
  const TensorView dense = arguments.result("out", out, stacked(layout, weight.experts));
  return fixed_call(weight.device, 0, [=](const Backend& backend, const LaunchContext& context) {
    for (int64_t expert = 0; expert < weight_count(weight.experts); ++expert) {
      const PackedParts parts = parts_of(expert_of(weight, expert));
      backend.for_each(Dequantize{.weight = parts.ref,
                                  .tables = parts.tables,
                                  .row_scales = parts.row_scales,
                                  .out = matrix_of(expert_of(dense, weight.experts, expert))},
                       context);
    }
  });
}

}  // namespace tilewright
