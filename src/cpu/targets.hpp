// The SIMD targets that this processor can run.
#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "cpu/kernels.hpp"

namespace tilewright::cpu {

struct Target {
  std::string_view name;
  Kernels kernels;
  std::optional<DType> dot_type;  ///< If this is set, the blocked kernel takes only dense products of this type.
};

/// The best come first. There are none in a build without SIMD, or on an x86 processor without AVX2.
std::span<const Target> targets();

}  // namespace tilewright::cpu
