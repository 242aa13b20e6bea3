// Validation of matmul, and its statement as batched products whose operands each have one batch stride.
#include <algorithm>

#include "core/work.hpp"
#include "ops/gemm.hpp"
#include "ops/gemm_sequence.hpp"
#include "ops/whole_or_steps.hpp"

namespace tilewright {
namespace {

/// Where batch axes that broadcast have no single stride, some are looped over. Beyond this many launches, each must
/// save a copy of this many bytes, which takes about as long as it does.
constexpr int64_t kFewLaunches = 64;
constexpr int64_t kBytesPerLaunch = 4 << 20;

/// The operands have one rank and equal batch axes. `weight` is b, transposed.
struct Matrices {
  TensorView a, weight, out;

  [[nodiscard]] int batch_axes() const { return a.rank - 2; }

  [[nodiscard]] bool is_shared(int first, int last) const { return collapse(weight, first, last) == 0; }

  /// Keeps one index of a batch axis.
  void select(int axis, int64_t index) {
    for (TensorView* view : {&a, &weight, &out}) *view = sliced(*view, axis, index, 1);
  }
};

/// `view` has two axes or more.
TensorView broadcast_to(TensorView view, const TensorView& batch) {
  while (view.rank < batch.rank + 2) view = unsqueezed(view, 0);
  for (int axis = 0; axis < batch.rank; ++axis) {
    if (view.shape[axis] != batch.shape[axis]) view.strides[axis] = 0;
    view.shape[axis] = batch.shape[axis];
  }
  return view;
}

TensorView batch_shape(const TensorView& a, const TensorView& b) {
  TensorView batch{.device = a.device, .rank = std::max({a.rank, b.rank, 2}) - 2};
  for (int axis = 0; axis < batch.rank; ++axis) {
    const auto extent_in = [&](const TensorView& view) {
      const int own = axis - (batch.rank + 2 - view.rank);
      return own >= 0 ? view.shape[own] : 1;
    };
    require(extent_in(a) == extent_in(b) || extent_in(a) == 1 || extent_in(b) == 1, "a has shape ", a, " and b ", b,
            ", whose batch axes do not broadcast");
    batch.shape[axis] = extent_in(a) == 1 ? extent_in(b) : extent_in(a);
  }
  return batch;
}

/// The last batch axes count as rows of a if they share one weight, as with `linear`, and need no copy for that.
int first_row_axis(const Matrices& matrices) {
  const int last = matrices.batch_axes();
  if (matrices.is_shared(0, last)) return 0;
  int first = last;
  while (matrices.is_shared(first - 1, last) && collapse(matrices.a, first - 1, last + 1) &&
         collapse(matrices.out, first - 1, last + 1)) {
    --first;
  }
  return first;
}

GemmCall product_of(const GemmProblem& problem, Matrices matrices, int first_row) {
  const int last = matrices.batch_axes();
  GemmCall call{.problem = problem};
  call.problem.batch = extent_of(matrices.a, 0, first_row);
  call.problem.m = extent_of(matrices.a, first_row, last + 1);
  std::fill(matrices.weight.shape.begin() + first_row, matrices.weight.shape.begin() + last, 1);
  call.operands[kA] = Operand{.view = matrices.a, .first_row = first_row, .first_col = last + 1};
  call.operands[kWeight] = Operand{.view = matrices.weight, .first_row = last, .first_col = last + 1};
  call.operands[kOut] = Operand{.view = matrices.out, .first_row = first_row, .first_col = last + 1};
  return call;
}

struct AxisRange {
  int first, last;
};

/// The batch axes that one launch takes. That is all of them, unless a copy would repeat an operand's matrices.
AxisRange launched_axes(const Matrices& matrices, int first_row) {
  int64_t repeated_bytes = 0;
  for (const TensorView* view : {&matrices.a, &matrices.weight}) {
    bool repeats = false;
    for (int axis = 0; axis < first_row; ++axis) repeats |= view->shape[axis] > 1 && view->strides[axis] == 0;
    if (repeats && !collapse(*view, 0, first_row)) repeated_bytes += view->elements() * size_of(view->dtype);
  }
  if (repeated_bytes == 0) return {0, first_row};
  AxisRange best{0, 0};
  for (int first = 0; first < first_row; ++first) {
    for (int last = first + 1; last <= first_row; ++last) {
      const bool has_strides = collapse(matrices.a, first, last) && collapse(matrices.weight, first, last) &&
                               collapse(matrices.out, first, last);
      if (has_strides && extent_of(matrices.a, first, last) >= extent_of(matrices.a, best.first, best.last)) {
        best = {first, last};
      }
    }
  }
  const int64_t launches = extent_of(matrices.a, 0, first_row) / extent_of(matrices.a, best.first, best.last);
  return launches <= greater(kFewLaunches, repeated_bytes / kBytesPerLaunch) ? best : AxisRange{0, first_row};
}

/// The product of one launch, in which the other batch axes have the indices that `launch` counts to.
GemmCall launch_of(const GemmProblem& problem, const Matrices& matrices, int first_row, AxisRange launched,
                   int64_t launch) {
  Matrices part = matrices;
  for (int axis = first_row - 1; axis >= 0; --axis) {
    if (axis >= launched.first && axis < launched.last) continue;
    part.select(axis, launch % matrices.a.shape[axis]);
    launch /= matrices.a.shape[axis];
  }
  return product_of(problem, part, first_row);
}

/// The launches as one batch, if each operand has one stride between them.
std::optional<OuterBatch> outer_batch(Matrices matrices, int first_row, AxisRange launched) {
  for (int axis = launched.first; axis < launched.last; ++axis) matrices.select(axis, 0);
  const auto a = collapse(matrices.a, 0, first_row);
  const auto weight = collapse(matrices.weight, 0, first_row);
  const auto out = collapse(matrices.out, 0, first_row);
  if (!a || !weight || !out) return std::nullopt;
  return OuterBatch{extent_of(matrices.a, 0, first_row), *a, *weight, *out};
}

std::shared_ptr<const Work> broadcast_work(const GemmProblem& problem, const Matrices& matrices, int first_row,
                                           AxisRange launched, int64_t launches, std::string_view algo) {
  const auto one_by_one = [=](const GemmProblem& /*whole*/, std::string_view name) {
    std::vector<GemmCall> calls;
    calls.reserve(launches);
    for (int64_t launch = 0; launch < launches; ++launch)
      calls.push_back(launch_of(problem, matrices, first_row, launched, launch));
    return sequence_work(std::move(calls), matrices.a.device, name);
  };
  const std::optional<OuterBatch> outer = outer_batch(matrices, first_row, launched);
  if (!outer) return one_by_one(problem, algo);
  GemmProblem whole = lower(launch_of(problem, matrices, first_row, launched, 0), {});
  whole.outer = *outer;
  return std::make_shared<WholeOrSteps<GemmProblem>>(whole, Target::of(matrices.a.device), algo, one_by_one);
}

}  // namespace

Call matmul(const TensorView& a, const TensorView& b, const Output& out, const Options& options) {
  Arguments arguments;
  arguments.read("a", a, kFloats);
  arguments.read("b", b, {a.dtype});
  require(a.rank > 0, "a has shape () but must be (..., M, K) or (K)");
  require(b.rank > 0, "b has shape () but must be (..., K, N) or (K)");
  require(a.shape[a.rank - 1] == b.shape[greater(b.rank - 2, 0)], "a has shape ", a, " and b ", b,
          ", but a's last axis must match b's ", b.rank > 1 ? "second to last" : "only one");
  const TensorView batch = batch_shape(a, b);
  const int rows = batch.rank;
  Matrices matrices{.a = broadcast_to(a.rank > 1 ? a : unsqueezed(a, 0), batch),
                    .weight = broadcast_to(b.rank > 1 ? b : unsqueezed(b, 1), batch)};
  std::swap(matrices.weight.shape[rows], matrices.weight.shape[rows + 1]);
  std::swap(matrices.weight.strides[rows], matrices.weight.strides[rows + 1]);
  require_size("a, once broadcast,", matrices.a);
  require_size("b, once broadcast,", matrices.weight);

  GemmProblem problem{.n = matrices.weight.shape[rows], .k = matrices.weight.shape[rows + 1]};
  TensorView layout = batch;
  if (a.rank > 1) layout.shape[layout.rank++] = matrices.a.shape[rows];
  if (b.rank > 1) layout.shape[layout.rank++] = problem.n;
  matrices.out = arguments.result("out", out, dense_like(layout, result_type(out, options.out_dtype, a.dtype)));
  if (a.rank == 1) matrices.out = unsqueezed(matrices.out, rows);
  if (b.rank == 1) matrices.out = unsqueezed(matrices.out, rows + 1);
  bind_options(problem, "weight", options);
  if (layout.elements() == 0) return empty_call(a.device);

  const int first_row = first_row_axis(matrices);
  const auto [first, last] = launched_axes(matrices, first_row);
  const int64_t launches = extent_of(matrices.a, 0, first) * extent_of(matrices.a, last, first_row);
  if (launches == 1) {
    GemmCall call = product_of(problem, matrices, first_row);
    return plan_gemm(call, a.device, options);
  }
  return Call(broadcast_work(problem, matrices, first_row, {first, last}, launches, options.algo));
}

}  // namespace tilewright
