// Whether the sm_90 kernel can run a problem, which is mostly whether TMA can address its operands.
#pragma once

#include <string_view>

#include "core/route.hpp"

namespace tilewright::cuda::sm90 {

inline constexpr Features kFeatures =
    kEveryInputType | kDenseProducts | kDenseConvolutions | kPackedProducts | kStockEpilogue |
    Features{Feature::weight_beyond_f16, Feature::zero_points,    Feature::input_block_scales, Feature::grouped_rows,
             Feature::gathered_rows,     Feature::convolution_3d, Feature::batched_lines,      Feature::output_moments};

/// Why the kernel cannot run a problem that has only those features. It is empty if the kernel can.
std::string_view why_unsupported(const GemmProblem& problem, const DeviceFacts& device);

/// Whether the product needs six bf16 products for each of its own.
bool splits_f32(const GemmProblem& problem);

/// Whether a gated weight can be loaded such that its gate and up rows meet in one thread.
bool joins_gates(const GemmProblem& problem);

/// Whether TMA can address a matrix with its rows as they lie.
bool tma_addresses(const MatrixRef& matrix, int64_t batch, int64_t rows);

}  // namespace tilewright::cuda::sm90
