// Validation of linear and scaled_linear.
#include "ops/gemm.hpp"
#include "ops/weights.hpp"

namespace tilewright {
namespace {

/// 128 * 128 * K must stay below 2^31.
constexpr int64_t kMaxInt8Depth = 131071;

Operand rows_of(const TensorView& view) { return {.view = view, .first_col = view.rank - 1}; }

/// Completes a product of x (..., K) with `n` weight rows, and plans it.
Call finish(GemmCall& call, Arguments& arguments, const TensorView& x, int64_t n, const Output& out,
            const Epilogue& epilogue, const Options& options) {
  GemmProblem& problem = call.problem;
  problem.m = extent_of(x, 0, x.rank - 1);
  problem.n = n;
  problem.k = x.shape[x.rank - 1];
  const bool gated = is_gated(epilogue.activation);
  require(!gated || n % 2 == 0, epilogue.activation, " needs weight rows [gate; up], an even number, but weight has ",
          n);

  TensorView layout = x;
  layout.shape[x.rank - 1] = gated ? n / 2 : n;
  layout = dense_like(layout, result_type(out, options.out_dtype, kFloats.has(x.dtype) ? x.dtype : DType::bf16));
  call.operands[kA] = rows_of(x);
  call.operands[kOut] = rows_of(bind_epilogue(problem, arguments, epilogue, n, out, layout));
  if (epilogue.residual) call.operands[kResidual] = rows_of(*epilogue.residual);
  return plan_gemm(call, x.device, options);
}

void require_depth(std::string_view name, const TensorView& x, int64_t n, int64_t k) {
  require(x.rank > 0 && x.shape[x.rank - 1] == k, name, " has shape ", x, " but must be (..., ", k,
          ") to match weight (", n, ", ", k, ")");
}

void read_weight(GemmCall& call, Arguments& arguments, std::string_view name, const TensorView& x,
                 const TensorView& weight) {
  require_type("weight", weight.dtype, kFloats.has(x.dtype) ? kFloats : kBytes);
  require<TypeError>(weight.dtype == x.dtype, "weight is ", weight.dtype, " but must be ", x.dtype, ", as ", name,
                     " is");
  arguments.read("weight", weight, {x.dtype});
  require_rank("weight", weight, 2, "(N, K)");
  require_depth(name, x, weight.shape[0], weight.shape[1]);
  call.operands[kWeight] = rows_of(weight);
}

/// One value, or one for each row of `a`, as (..., 1).
std::optional<TensorView> as_row_scales(const TensorView& scale, const TensorView& a) {
  const TensorView rows = leading(a, a.rank - 1);
  TensorView column = unsqueezed(rows, rows.rank);
  if (same_shape(scale, column)) return scale;
  if (same_shape(scale, rows)) return unsqueezed(scale, scale.rank);
  if (scale.elements() != 1) return std::nullopt;
  column.data = scale.data;
  column.dtype = scale.dtype;
  column.strides = {};
  return column;
}

/// Shapes that can be read as row scales are. If one side has block scales, the other's are repeated to match.
void read_scales(GemmCall& call, const TensorView& a, int64_t n, const TensorView& a_scale,
                 const TensorView& weight_scale) {
  const int last = a.rank - 1;
  const int64_t k_blocks = ceil_div(a.shape[last], kScaleBlock);
  TensorView a_blocks = a;
  a_blocks.shape[last] = k_blocks;
  const TensorView w_blocks = TensorView::dense(nullptr, DType::f32, {ceil_div(n, kScaleBlock), k_blocks});
  const auto row_scales = as_row_scales(a_scale, a);
  const auto col_stride = vector_stride(weight_scale, n);
  require(row_scales || same_shape(a_scale, a_blocks), "a_scale has shape ", a_scale,
          " but must hold one value, or one for each row of a: ", leading(a, last),
          ", or one for each 128 k of a row: ", a_blocks);
  require(col_stride || same_shape(weight_scale, w_blocks), "weight_scale has shape ", weight_scale,
          " but must hold one value, or one for each of weight's ", n,
          " rows, or one for each 128 x 128 block: ", w_blocks);
  if (row_scales && col_stride) {
    call.problem.epilogue.col_scale = {.data = weight_scale.data, .stride = *col_stride};
    call.operands[kRowScale] = rows_of(*row_scales);
    return;
  }
  require(a.dtype == DType::e4m3, row_scales ? "weight_scale" : "a_scale", " has shape ",
          row_scales ? weight_scale : a_scale, ", which means block scales, but they need ", DType::e4m3,
          " operands and a is ", a.dtype);
  const bool one_value = weight_scale.elements() == 1;
  require(one_value || same_shape(weight_scale, w_blocks), "weight_scale has shape ", weight_scale,
          ", but with block scales in a_scale it must hold one value, or one for each 128 x 128 block: ", w_blocks);
  if (k_blocks == 0) return;
  TensorView blocks = row_scales.value_or(a_scale);
  if (row_scales) blocks.strides[last] = 0;
  blocks.shape[last] = k_blocks;
  call.operands[kBlockScales] = rows_of(blocks);
  call.problem.w_block_scales = one_value ? MatrixRef{.data = weight_scale.data} : matrix_of(weight_scale);
}

}  // namespace

Call linear(const TensorView& x, const TensorView& weight, const Output& out, const Epilogue& epilogue,
            const Options& options) {
  Arguments arguments;
  GemmCall call;
  arguments.read("x", x, kFloats);
  read_weight(call, arguments, "x", x, weight);
  return finish(call, arguments, x, weight.shape[0], out, epilogue, options);
}

Call linear(const TensorView& x, const PackedWeight& weight, const Output& out, const Epilogue& epilogue,
            const Options& options) {
  Arguments arguments;
  arguments.read("x", x, {DType::f16, DType::bf16});
  require(weight.experts == 0, "weight is a stack of ", weight.experts,
          " experts but must be (N, K): grouped_linear and moe take stacks");
  const PackedParts parts = parts_of(weight);
  arguments.read("weight", parts.storage, {DType::u8});
  require_depth("x", x, weight.n, weight.k);
  GemmCall call;
  call.problem.is_packed = true;
  call.problem.packed = parts.ref;
  call.column_order = parts.tables.order;
  call.problem.epilogue.col_scale = {.data = parts.row_scales, .stride = 1};
  return finish(call, arguments, x, weight.n, out, epilogue, options);
}

Call scaled_linear(const TensorView& a, const TensorView& weight, const TensorView& a_scale,
                   const TensorView& weight_scale, const Output& out, const Epilogue& epilogue,
                   const Options& options) {
  Arguments arguments;
  GemmCall call;
  arguments.read("a", a, kBytes);
  read_weight(call, arguments, "a", a, weight);
  arguments.read("a_scale", a_scale, {DType::f32});
  arguments.read("weight_scale", weight_scale, {DType::f32});
  require(a.dtype != DType::i8 || weight.shape[1] <= kMaxInt8Depth, "K is ", weight.shape[1],
          ", but int8 sums could overflow int32 beyond K = ", kMaxInt8Depth);
  read_scales(call, a, weight.shape[0], a_scale, weight_scale);
  return finish(call, arguments, a, weight.shape[0], out, epilogue, options);
}

}  // namespace tilewright
