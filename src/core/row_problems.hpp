// The problems of the norms and the other row operations, as the planner sees them. None has a feature yet.
#pragma once

#include "core/features.hpp"
#include "kernels/group_norm/params.hpp"
#include "kernels/rows/params.hpp"

namespace tilewright {

inline Features features_of(const RmsNormProblem& /*problem*/) { return {}; }
inline Features features_of(const GroupNormProblem& /*problem*/) { return {}; }
inline Features features_of(const RotaryProblem& /*problem*/) { return {}; }
inline Features features_of(const TopKProblem& /*problem*/) { return {}; }

}  // namespace tilewright
