// Validation of quantize_rows and quantize_weight, and quantize_rows' route of last resort.
#include <tilewright/tilewright.hpp>

#include "core/arguments.hpp"
#include "core/planner.hpp"
#include "ops/weights.hpp"

namespace tilewright {
namespace {

size_t float_bytes(int64_t count) { return round_up(sizeof(float) * count, kWorkspaceAlignment); }

float* find_row_maxima(const MatrixRef& x, int64_t rows, ColumnGroups groups, const Backend& backend,
                       const LaunchContext& context) {
  auto* const maxima = reinterpret_cast<float*>(context.workspace);
  backend.for_each(RowMaxima{.x = x, .out = maxima, .rows = rows, .groups = groups, .divisor = 1.0F}, context);
  return maxima;
}

class SimpleQuantizeRowsRoute final : public PlainRoute<QuantizeRowsProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "simple"; }
  [[nodiscard]] bool is_portable() const override { return true; }
  [[nodiscard]] Features features() const override { return {Feature::row_groups}; }

  [[nodiscard]] size_t workspace_bytes(const QuantizeRowsProblem& problem) const override {
    return float_bytes(problem.rows * ColumnGroups{problem.cols, problem.group_size}.count());
  }

  void launch(const QuantizeRowsProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const Backend& backend = backend_for(context.device.kind);
    const ColumnGroups groups{problem.cols, problem.group_size};
    backend.for_each(QuantizeElements{.x = problem.x,
                                      .q = problem.q,
                                      .maxima = find_row_maxima(problem.x, problem.rows, groups, backend, context),
                                      .scale = problem.scale,
                                      .scale_stride = problem.scale_stride,
                                      .scale_group_stride = problem.scale_group_stride,
                                      .rows = problem.rows,
                                      .groups = groups},
                     context);
  }
};

MatrixRef rows_of(std::string_view name, const TensorView& view) {
  const int last = view.rank - 1;
  const auto stride = collapse(view, 0, last);
  if (!stride) refuse(name, " is written, so its leading axes must be evenly spaced in memory");
  return {.data = view.data,
          .row_stride = extent_of(view, 0, last) == 1 ? round_up(view.shape[last], 16) : *stride,
          .col_stride = view.shape[last] == 1 ? 1 : view.strides[last],
          .dtype = view.dtype};
}

QuantizeRowsProblem rows_problem(const TensorView& x, const TensorView& q, const TensorView& scale,
                                 int64_t group_size) {
  const int64_t rows = extent_of(x, 0, x.rank - 1);
  const MatrixRef scales = rows_of("scale", group_size > 0 ? scale : unsqueezed(scale, scale.rank));
  return {.rows = rows,
          .cols = x.shape[x.rank - 1],
          .x = rows_of("x", x),
          .q = rows_of("q", q),
          .scale = static_cast<float*>(scale.data),
          .scale_stride = rows == 1 ? 1 : scales.row_stride,
          .group_size = group_size,
          .scale_group_stride = group_size > 0 ? scales.col_stride : 0};
}

/// Rows that are not evenly spaced are first copied to the workspace.
class GatheredRowsWork final : public RoutedWork<QuantizeRowsProblem> {
 public:
  GatheredRowsWork(const TensorView& x, const TensorView& q, const TensorView& scale, int64_t group_size,
                   std::string_view algo)
      : RoutedWork(x.device, rows_problem(dense_like(x, x.dtype), q, scale, group_size), algo), x_(x) {}

  [[nodiscard]] size_t workspace_bytes() const override { return copy_bytes() + RoutedWork::workspace_bytes(); }

  void launch(const LaunchContext& context) const override {
    TensorView copy = dense_like(x_, x_.dtype);
    QuantizeRowsProblem gathered = problem();
    gathered.x.data = copy.data = context.workspace;
    if (copy_bytes() > 0) target().backend->copy(copy_between(x_, copy), context);
    selection().route->launch(gathered, selection().plan,
                              {context.device, context.stream, context.workspace + copy_bytes()});
  }

 private:
  [[nodiscard]] size_t copy_bytes() const {
    return round_up(static_cast<size_t>(x_.elements()) * size_of(x_.dtype), kWorkspaceAlignment);
  }

  TensorView x_;
};

Call plan_rows(const TensorView& x, const TensorView& q, const TensorView& scale, int64_t group_size,
               std::string_view algo) {
  if (scale.elements() == 0) return empty_call(x.device);
  if (!collapse(x, 0, x.rank - 1)) return Call(std::make_shared<GatheredRowsWork>(x, q, scale, group_size, algo));
  return Call(std::make_shared<RoutedWork<QuantizeRowsProblem>>(x.device, rows_problem(x, q, scale, group_size), algo));
}

int64_t choose_group_size(WeightFormat format, int64_t k, std::optional<int64_t> asked) {
  const FormatInfo info = info_of(format);
  if (info.scaling != Scaling::affine_groups) {
    if (!asked) return info.group_size;
    require(info.scaling == Scaling::group_bytes, "group_size is ", *asked, " but ", format, " has no groups");
    require(*asked == info.group_size, "group_size is ", *asked, " but that of ", format, " is always ",
            info.group_size);
    return *asked;
  }
  require(k % 2 == 0, "K is ", k, " but must be even: a byte holds two codes of ", format);
  if (asked) {
    require(*asked > 0 && k % *asked == 0, "group_size is ", *asked, " but must be positive and divide K = ", k);
    require(*asked == k || *asked % group_word::kShortestSpan == 0, "group_size is ", *asked,
            " but must be a multiple of 32, or K = ", k);
    return *asked;
  }
  require(k % group_word::kShortestSpan == 0, "K is ", k,
          ", which no group size of 128, 64 or 32 divides: group_size = ", k, " makes one group of each row");
  int64_t size = group_word::kLongestSpan;
  while (k % size != 0) size /= 2;
  return size;
}

}  // namespace

const QuantizeRowsRoute& simple_quantize_rows_route() {
  static const SimpleQuantizeRowsRoute route;
  return route;
}

Call quantize_rows(const TensorView& x, DType dtype, const Output& q, const Output& scale, std::string_view algo,
                   std::optional<int64_t> group_size) {
  Arguments arguments;
  arguments.read("x", x, kFloats);
  require(x.rank > 0, "x has shape () but must be (..., K)");
  require_type("dtype", dtype, kBytes);
  require(group_size.value_or(1) > 0, "group_size is ", group_size.value_or(1), " but must be positive");
  const int64_t k = x.shape[x.rank - 1];
  TensorView layout = group_size ? x : leading(x, x.rank - 1);
  // A group that is longer than any row means the same at every length, and a bound keeps sums from overflowing.
  const int64_t size = lesser(group_size.value_or(0), greater(k, int64_t{1} << 30));
  if (group_size) layout.shape[x.rank - 1] = ceil_div(k, size);
  const TensorView codes = arguments.result("q", q, dense_like(x, dtype));
  const TensorView scales = arguments.result("scale", scale, dense_like(layout, DType::f32));
  return plan_rows(x, codes, scales, size, algo);
}

Call quantize_weight(const TensorView& weight, WeightFormat format, const Output& data, const Output& scale,
                     const Output& global_scale, const std::optional<Output>& zero_point,
                     std::optional<int64_t> group_size) {
  Arguments arguments;
  arguments.read("weight", weight, kFloats);
  require(weight.rank == 2 || weight.rank == 3, "weight has shape ", weight, " but must be (N, K) or (E, N, K)");
  const int64_t experts = weight.rank == 3 ? weight.shape[0] : 0;
  require(weight.rank == 2 || experts > 0, "weight has shape ", weight, ", but a stack needs at least one expert");
  require_expert_count("weight", experts);
  const int64_t n = weight.shape[weight.rank - 2];
  const int64_t k = weight.shape[weight.rank - 1];
  const Device device = weight.device;
  const FormatInfo info = checked_info(format, k);
  const bool by_rows = info.scaling == Scaling::rows_or_blocks;
  const bool affine = info.scaling == Scaling::affine_groups;
  const int64_t size = choose_group_size(format, k, group_size);
  const TensorView codes = arguments.result("data", data, stacked(data_layout(info, n, k, device), experts));
  const DType own_type = weight.dtype == DType::f16 ? DType::f16 : DType::bf16;
  const TensorView scale_layout =
      by_rows ? TensorView::dense(nullptr, DType::f32, {n}, device)
              : TensorView::dense(nullptr, affine ? own_type : info.scale_type, {n, k / size}, device);
  const TensorView scales = arguments.result("scale", scale, stacked(scale_layout, experts));
  TensorView zeros;
  if (affine)
    zeros = arguments.result("zero_point", required("zero_point", zero_point, format), dense_like(scales, DType::u8));
  const auto checks_of = [=](int64_t expert) {
    return std::vector{finite_check("weight", expert_of(weight, experts, expert))};
  };
  if (by_rows) {
    const Call rows = plan_rows(weight, codes, scales, 0, {});
    return fixed_call(device, greater(rows.workspace_bytes(), kWorkspaceAlignment),
                      [=](const Backend& backend, const LaunchContext& context) {
                        run_checks(experts, checks_of, backend, context);
                        rows.run(context.stream, {context.workspace, rows.workspace_bytes()});
                      });
  }
  TensorView globals;
  if (info.global_range != 0) {
    globals = arguments.result("global_scale", global_scale,
                               stacked(TensorView::dense(nullptr, DType::f32, {}, device), experts));
  }
  return fixed_call(device, float_bytes(n + 1), [=](const Backend& backend, const LaunchContext& context) {
    run_checks(experts, checks_of, backend, context);
    for (int64_t expert = 0; expert < weight_count(experts); ++expert) {
      const auto own = [&](const TensorView& view) { return matrix_of(expert_of(view, experts, expert)); };
      auto* const global = static_cast<float*>(own(globals).data);
      if (global != nullptr) {
        const MatrixRef maxima{.data = find_row_maxima(own(weight), n, {.cols = k}, backend, context), .col_stride = 1};
        backend.for_each(
            RowMaxima{.x = maxima, .out = global, .rows = 1, .groups = {.cols = n}, .divisor = info.global_range},
            context);
      }
      backend.for_each(QuantizeGroups{.weight = own(weight),
                                      .data = own(codes),
                                      .scale = own(scales),
                                      .zero_point = own(zeros),
                                      .global_scale = global,
                                      .n = n,
                                      .k = k,
                                      .group_size = size,
                                      .format = format},
                       context);
    }
  });
}

}  // namespace tilewright
