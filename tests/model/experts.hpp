// Seeded calls of grouped_linear and moe, checked as those of operations.hpp are.
#pragma once

#include "model/operations.hpp"

namespace tilewright::model {

/// Dense stacks of each input type, and packed ones of each format, each of which some algo must take.
void check_every_grouped_product(const Subject& subject, bool with_fp32);

/// The same for the `stream` route, and moe through it with and without a sort.
void check_streamed_experts(Device device);

/// An even seed has few enough pairs for the sort of one job.
int check_moe(const Subject& subject, DType input, unsigned seed);

}  // namespace tilewright::model
