// Work with no cooperation between threads, written once for all back ends. A job has count() and operator()(index).
#pragma once

#include <variant>

#include "kernels/conv1d/jobs.hpp"
#include "kernels/formats/packing_jobs.hpp"
#include "kernels/formats/quantize_jobs.hpp"

namespace tilewright {

using Job = std::variant<Conv1dOutputs, Conv1dNewStates, Conv1dLastTokens, RowMaxima, QuantizeElements, QuantizeFp4,
                         FindNonFinite, MultiplyScales, PackFragments, UnpackBytes, Dequantize>;

}  // namespace tilewright
