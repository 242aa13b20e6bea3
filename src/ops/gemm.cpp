#include "ops/gemm.hpp"

#include "ops/gemm_work.hpp"

namespace tilewright {

TensorView bind_epilogue(GemmProblem& problem, Arguments& arguments, const Epilogue& epilogue, int64_t weight_rows,
                         const Output& out, const TensorView& layout) {
  arguments.read("bias", epilogue.bias, kFloats);
  arguments.read("residual", epilogue.residual, kFloats);
  if (const auto& bias = epilogue.bias) {
    require_shape("bias", *bias, {weight_rows});
    const int64_t stride = weight_rows > 1 ? bias->strides[0] : 1;
    problem.epilogue.bias = {.data = bias->data,
                             .batch_stride = problem.batch > 1 ? problem.n * stride : 0,
                             .stride = stride,
                             .dtype = bias->dtype};
  }
  const TensorView* residual = epilogue.residual ? &*epilogue.residual : nullptr;
  if (residual != nullptr) {
    require(same_shape(*residual, layout), "residual has shape ", *residual, " but must be the output's, ", layout);
  }
  std::ignore = text(epilogue.activation);  // This refuses a value that is no enumerator.
  problem.epilogue.activation = epilogue.activation;
  if (problem.gated()) problem.epilogue.up_offset = problem.n / 2;
  return arguments.result("out", out, layout, residual);
}

void bind_options(GemmProblem& problem, std::string_view weight_name, const Options& options) {
  if (const auto dtype = options.quantize_input) {
    require(*dtype == DType::e4m3, "quantize_input is ", *dtype, " but must be ", DType::e4m3);
    require(problem.is_packed && info_of(problem.packed.format).code_type == *dtype,
            "quantize_input needs a packed fp8 weight, but ", weight_name, " is ",
            problem.is_packed ? text(problem.packed.format) : "not packed");
    problem.may_quantize_input = true;
  }
  problem.precision = options.precision;
  problem.batch_invariant = options.batch_invariant;
}

Call plan_gemm(GemmCall& call, Device device, const Options& options) {
  GemmProblem& problem = call.problem;
  bind_options(problem, "weight", options);
  if (problem.batch == 0 || problem.m == 0 || problem.n == 0) return empty_call(device);
  return Call(std::make_shared<GemmWork>(call, Target::of(device), options.algo));
}

}  // namespace tilewright
