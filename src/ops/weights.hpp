// The parts of a packed weight's storage: codes, group or block scales, any order of k, and an fp32 scale for each row.
#pragma once

#include <functional>
#include <vector>

#include <tilewright/weights.hpp>

#include "core/backend.hpp"

namespace tilewright {

struct PackedParts {
  TensorView storage;
  PackedRef ref;
  GroupTables tables;
  float* row_scales = nullptr;
};

/// Validates the description and the storage's alignment. For a stack, the tables are the first expert's.
PackedParts parts_of(const PackedWeight& weight);

inline bool has_scale_bytes(WeightFormat format) { return info_of(format).scaling == Scaling::group_bytes; }

inline bool is_affine(WeightFormat format) { return info_of(format).scaling == Scaling::affine_groups; }

/// Whether K can be cut into this many affine groups.
bool groups_fit(int64_t k, int64_t groups);

void require_expert_count(std::string_view name, int64_t experts);

/// In these functions, as in PackedWeight, no experts means one weight with no leading axis.
inline int64_t weight_count(int64_t experts) { return greater<int64_t>(experts, 1); }
TensorView stacked(const TensorView& layout, int64_t experts);
TensorView expert_of(const TensorView& view, int64_t experts, int64_t expert);
PackedWeight expert_of(const PackedWeight& stack, int64_t expert);

TensorView block_scale_layout(const PackedWeight& weight);
TensorView placed(TensorView layout, const void* data);
TensorView row_scale_column(const PackedParts& parts);

/// Copies a matrix of floats to one of any float type.
void convert_scales(const TensorView& from, const TensorView& to, const Backend& backend, const LaunchContext& context);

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
/// and waits for the stream once. `checks_of` gives each expert's, which differ only in where they look.
void run_checks(int64_t experts, const std::function<std::vector<ValueCheck>(int64_t)>& checks_of,
                const Backend& backend, const LaunchContext& context);

}  // namespace tilewright
