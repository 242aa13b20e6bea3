// Seeded calls of causal conv1d with every kind of sequence, slot and layout, checked against loops in double.
#pragma once

#include <map>

#include "model/operations.hpp"

namespace tilewright::model {

/// Each runs every route that starts with the subject's prefix and some of their variants, and counts runs by route.
using RouteCounts = std::map<std::string, int>;

/// `before_each` is called before each run, with a seeded coin.
RouteCounts check_prefill(const Subject& subject, unsigned seeds, const std::function<void(bool)>& before_each = {});
RouteCounts check_update(const Subject& subject, unsigned seeds);

/// Some counts are out of range, so the device must be one that answers those with NaN.
RouteCounts check_rollback(const Subject& subject, unsigned seeds);

/// A stray access meets an unmapped page, or the end of the model's shared memory.
void run_with_wrong_offsets(Device device, unsigned seeds);

}  // namespace tilewright::model
