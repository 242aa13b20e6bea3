// The parts of a packed weight's storage: codes, group or block scales, any order of k, and an fp32 scale for each row.
#pragma once

#include <functional>
#include <span>

#include <tilewright/weights.hpp>

#include "core/backend.hpp"

namespace tilewright {

struct PackedParts {
  TensorView storage;
  PackedRef ref;
  GroupTables tables;
  float* row_scales = nullptr;
};

/// Validates the description and the storage's alignment.
PackedParts parts_of(const PackedWeight& weight);

/// Refuses a value that is no format, and a K that cuts one of its groups.
FormatInfo checked_info(WeightFormat format, int64_t k);

/// These are the layouts of a checkpoint's codes, and of its scale bytes.
TensorView data_layout(FormatInfo format, int64_t n, int64_t k, Device device);
TensorView group_scale_layout(FormatInfo format, int64_t n, int64_t k, Device device);

/// Refuses the absence of an output that the format needs.
const Output& required(std::string_view name, const std::optional<Output>& output, WeightFormat format);

/// A test of values that lie on the device. Its job is given a flag to set if they are wrong.
struct ValueCheck {
  std::function<Job(uint8_t* flag)> job;
  std::string message;
};

/// Looks for NaN and infinity in a tensor of rank 2.
ValueCheck finite_check(std::string_view name, const TensorView& matrix);

/// Throws std::invalid_argument with the message of the first check that fails. It takes a workspace byte for each,
/// and waits for the stream.
void run_checks(std::span<const ValueCheck> checks, const Backend& backend, const LaunchContext& context);

}  // namespace tilewright
