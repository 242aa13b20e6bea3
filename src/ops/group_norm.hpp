// The two steps of planning a group norm, for operations that end in one.
#pragma once

#include <tilewright/tilewright.hpp>

#include "core/arguments.hpp"
#include "core/work.hpp"

namespace tilewright {

/// What errors call the norm's arguments, and the tensor whose channels they must suit.
struct GroupNormNames {
  std::string_view groups = "groups", weight = "weight", bias = "bias", channels_of = "x";
};

/// The result lacks its images.
GroupNormProblem read_group_norm(Arguments& arguments, const GroupNorm& norm, int64_t channels,
                                 GroupNormNames names = {});

/// The tensors are not empty.
std::shared_ptr<const Work> group_norm_work(GroupNormProblem problem, const TensorView& x, const TensorView& out,
                                            std::string_view algo);

}  // namespace tilewright
