// The parts of a packed weight's storage: codes, group or block scales, and one fp32 scale for each row.
#pragma once

#include <span>

#include <tilewright/weights.hpp>

#include "core/backend.hpp"

namespace tilewright {

struct PackedParts {
  TensorView storage;
  PackedRef ref;
  float* row_scales = nullptr;
};

/// Validates the description and the storage's alignment.
PackedParts parts_of(const PackedWeight& weight);

/// Refuses a K that cuts an FP4 scale group.
void require_whole_groups(WeightFormat format, int64_t k);

/// Layouts of a checkpoint's codes, and of its FP4 group scales.
TensorView data_layout(WeightFormat format, int64_t n, int64_t k, Device device);
TensorView group_scale_layout(WeightFormat format, int64_t n, int64_t k, Device device);

struct NamedMatrix {
  std::string_view name;
  TensorView view;  ///< of rank 2
};

/// Throws std::invalid_argument if one holds NaN or infinity. Takes a workspace byte for each, and waits for the
/// stream.
void require_finite(std::span<const NamedMatrix> matrices, const Backend& backend, const LaunchContext& context);

}  // namespace tilewright
