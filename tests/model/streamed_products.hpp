// Seeded products for the `stream` route, checked as those of operations.hpp are.
#pragma once

#include "model/operations.hpp"

namespace tilewright::model {

/// Dense and packed products of each kind, with ragged extents.
void check_every_streamed_product(Device device, unsigned rounds, const std::string& prefix = "stream:");

/// A product with each weight that is so deep that every wave takes several turns along k, however many there are.
void check_deep_streamed_products(Device device, const std::string& prefix = "stream:");

}  // namespace tilewright::model
