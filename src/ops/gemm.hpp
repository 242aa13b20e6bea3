// The last steps that matmul, linear, scaled_linear and the convolutions share.
#pragma once

#include <tilewright/tilewright.hpp>

#include "core/arguments.hpp"
#include "core/staging.hpp"

namespace tilewright {

/// Validates the epilogue against the output's layout and the count of weight rows, and gets the output.
TensorView bind_epilogue(GemmProblem& problem, Arguments& arguments, const Epilogue& epilogue, int64_t weight_rows,
                         const Output& out, const TensorView& layout);

/// Validates the options that routes see, for a problem that has its weight.
void bind_options(GemmProblem& problem, std::string_view weight_name, const Options& options);

Call plan_gemm(GemmCall& call, Device device, const Options& options);

}  // namespace tilewright
