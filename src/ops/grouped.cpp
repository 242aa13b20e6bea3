// Validation of stacks of weights, and grouped_linear.
#include "ops/grouped.hpp"

#include "ops/gemm.hpp"
#include "ops/gemm_work.hpp"
#include "ops/weights.hpp"

namespace tilewright {
namespace {

Operand operand_of(const MatrixRef& matrix, int64_t batch, int64_t rows, int64_t cols) {
  return {.view = {.data = matrix.data,
                   .dtype = matrix.dtype,
                   .rank = 3,
                   .shape = {batch, rows, cols},
                   .strides = {matrix.batch_stride, matrix.row_stride, matrix.col_stride}},
          .first_row = 1,
          .first_col = 2};
}

Operand operand_of(const MatrixRef& matrix, int64_t rows, int64_t cols) {
  return {.view = operand_of(matrix, 1, rows, cols).view.permuted({1, 2}), .first_col = 1};
}

/// Makes the offsets safe, multiplies, and zeroes the rows in no group.
class GroupedLinearWork final : public Work {
 public:
  GroupedLinearWork(Device device, const GroupedProduct& product, IndexRef offsets, std::string_view algo)
      : Work(Target::of(device)), product_(product), offsets_(offsets) {
    WorkspaceParts parts(nullptr);
    product_.problem.groups.offsets = parts.take_indices(entries());
    offset_bytes_ = parts.bytes();
    if (product.problem.groups.count > 0) gemm_.emplace(grouped_call(product_), target(), algo);
  }

  [[nodiscard]] size_t workspace_bytes() const override {
    return offset_bytes_ + (gemm_ ? gemm_->workspace_bytes() : 0);
  }

  [[nodiscard]] Explanation explain() const override {
    Explanation explanation = gemm_ ? gemm_->explain() : Explanation{.algo = "none"};
    explanation.workspace_bytes = workspace_bytes();
    return explanation;
  }

  void launch(const LaunchContext& context) const override {
    const Backend& backend = *target().backend;
    GroupedProduct product = product_;
    GemmProblem& problem = product.problem;
    int32_t* const safe = WorkspaceParts(context.workspace).take_indices(entries());
    problem.groups.offsets = safe;
    backend.for_each(ClampOffsets{offsets_, safe, entries(), static_cast<int32_t>(problem.m)}, context);
    if (gemm_) gemm_->launch(grouped_call(product), context.after(offset_bytes_));
    // This comes last, because a staged output is copied back whole.
    backend.for_each(ZeroUngroupedRows{problem.groups, problem.epilogue.out, problem.m, problem.out_cols()}, context);
  }

 private:
  [[nodiscard]] int32_t entries() const { return product_.problem.groups.count + 1; }

  GroupedProduct product_;
  IndexRef offsets_;
  size_t offset_bytes_ = 0;
  std::optional<GemmWork> gemm_;  ///< There is none without experts.
};

}  // namespace

StackArgument::StackArgument(Arguments& arguments, const TensorView& x, std::string_view name, const WeightStack& stack)
    : name_(name) {
  GemmProblem& problem = product_.problem;
  problem.a.dtype = x.dtype;
  if (const auto* dense = std::get_if<TensorView>(&stack)) {
    require_type(name, dense->dtype, kFloats);
    require<TypeError>(dense->dtype == x.dtype, name, " is ", dense->dtype, " but must be ", x.dtype, ", as x is");
    arguments.read(name, *dense, {x.dtype});
    require_rank(name, *dense, 3, "(E, N, K)");
    require_expert_count(name, dense->shape[0]);
    problem.groups.count = static_cast<int32_t>(dense->shape[0]);
    problem.n = dense->shape[1];
    problem.k = dense->shape[2];
    problem.w = matrix_of(*dense);
    return;
  }
  const auto& weight = std::get<PackedWeight>(stack);
  require_type("x", x.dtype, {DType::f16, DType::bf16});
  require(weight.experts > 0, name, " has shape (", weight.n, ", ", weight.k, ") but must be a stack (E, N, K)");
  const PackedParts parts = parts_of(weight);
  storage_ = parts.storage;
  arguments.read(name, storage_, {DType::u8});
  problem.groups.count = static_cast<int32_t>(weight.experts);
  problem.n = weight.n;
  problem.k = weight.k;
  problem.is_packed = true;
  problem.packed = parts.ref;
  problem.epilogue.col_scale = {
      .data = parts.row_scales, .batch_stride = parts.ref.expert_bytes / size_of(DType::f32), .stride = 1};
  product_.column_order = parts.tables.order;
}

void StackArgument::read_bias(Arguments& arguments, std::string_view name, const OptionalView& bias) {
  if (!bias) return;
  GemmProblem& problem = product_.problem;
  arguments.read(name, *bias, kFloats);
  require_shape(name, *bias, {problem.groups.count, problem.n});
  problem.epilogue.bias = {.data = bias->data,
                           .batch_stride = problem.groups.count > 1 ? bias->strides[0] : 0,
                           .stride = problem.n > 1 ? bias->strides[1] : 1,
                           .dtype = bias->dtype};
}

void StackArgument::set_activation(Activation activation) {
  GemmProblem& problem = product_.problem;
  std::ignore = text(activation);  // This refuses a value that is no enumerator.
  problem.epilogue.activation = activation;
  if (!problem.gated()) return;
  require(problem.n % 2 == 0, activation, " needs weight rows [gate; up], an even number, but ", name_, " has ",
          problem.n);
  problem.epilogue.up_offset = problem.n / 2;
}

void StackArgument::set_options(const Options& options) { bind_options(product_.problem, name_, options); }

TensorView StackArgument::shape() const {
  const GemmProblem& problem = product_.problem;
  return {.rank = 3, .shape = {problem.groups.count, problem.n, problem.k}};
}

GemmCall grouped_call(const GroupedProduct& product) {
  const GemmProblem& problem = product.problem;
  GemmCall call{.problem = problem, .column_order = product.column_order};
  call.operands[kA] = operand_of(problem.a, problem.a_rows(), problem.k);
  call.operands[kOut] = operand_of(problem.epilogue.out, problem.m, problem.out_cols());
  if (!problem.is_packed) call.operands[kWeight] = operand_of(problem.w, problem.groups.count, problem.n, problem.k);
  return call;
}

Call grouped_linear(const TensorView& x, const WeightStack& weight, const TensorView& offsets, const Output& out,
                    const GroupedEpilogue& epilogue, const Options& options) {
  Arguments arguments;
  arguments.read("x", x, kFloats);
  StackArgument stack(arguments, x, "weight", weight);
  stack.read_bias(arguments, "bias", epilogue.bias);
  stack.set_activation(epilogue.activation);
  stack.set_options(options);
  GroupedProduct product = stack.product();
  GemmProblem& problem = product.problem;
  require(x.rank == 2 && x.shape[1] == problem.k, "x has shape ", x, " but must be (T, ", problem.k,
          ") to match weight ", stack.shape());
  require(x.shape[0] <= kMaxGroupedRows, "x has ", x.shape[0], " rows, past the limit of 2^30");
  arguments.read("offsets", offsets, kIndices);
  require_shape("offsets", offsets, {problem.groups.count + 1});
  problem.m = x.shape[0];
  problem.a = matrix_of(x);
  const DType dtype = result_type(out, options.out_dtype, x.dtype);
  problem.epilogue.out = matrix_of(
      arguments.result("out", out, TensorView::dense(nullptr, dtype, {problem.m, problem.out_cols()}, x.device)));
  if (problem.m == 0 || problem.n == 0) return empty_call(x.device);
  const IndexRef given{.data = offsets.data, .stride = offsets.strides[0], .dtype = offsets.dtype};
  return Call(std::make_shared<GroupedLinearWork>(x.device, product, given, options.algo));
}

}  // namespace tilewright
