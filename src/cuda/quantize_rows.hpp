// Rounding x inside a product with a packed FP8 weight.
#pragma once

#include "core/route.hpp"

namespace tilewright::cuda {

/// Does quantize_rows on 16-bit rows that are dense and aligned. Each 16 codes come out in the order in which a thread
/// holds a packed weight's k: 0, 1, 8, 9, 2, 3, 10, 11 and so on. Rows of q are padded with zeros to a multiple of 16.
void quantize_rows_for_packed(const QuantizeRowsProblem& problem, const LaunchContext& context);

}  // namespace tilewright::cuda
