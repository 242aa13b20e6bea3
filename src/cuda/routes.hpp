// The CUDA back end's routes. Each function returns an object that lives as long as the program.
#pragma once

#include "core/backend.hpp"

namespace tilewright::cuda {

void for_each(const Job& job, const LaunchContext& context);

/// A kernel that does nothing, about which the driver can be asked occupancy questions.
const void* empty_kernel();

// Matrix products and conv2d
const GemmRoute& depthwise_route();
const GemmRoute& few_filters_route();
const GemmRoute& few_channels_route();
const Route<Convolution>& strided_convolution_route();
const GemmRoute& gemv_route();
const GemmRoute& indexed_route();
const Route<Convolution>& indexed_convolution_route();
const GemmRoute& hopper_route();
const GemmRoute& stream_route();
const GemmRoute& pingpong_route();
void add_direct_routes(RouteTable& table);

// Experts
const Route<SortByExpertProblem>& histogram_sort_route();

// quantize_rows
const QuantizeRowsRoute& quantize_rows_route();
const QuantizeRowsRoute& one_pass_quantize_route();

// rms_norm, rotary_embedding and softmax_top_k
void add_row_routes(RouteTable& table);

// group_norm
const Route<GroupNormProblem>& slabs_group_norm_route();

// Causal conv1d
const Conv1dRoute& step_conv1d_route();
const Conv1dRoute& short_conv1d_route();
const Conv1dRoute& vectors_conv1d_route();
const Conv1dRoute& rows_conv1d_route();
const Conv1dRoute& tiled_conv1d_route();

}  // namespace tilewright::cuda
