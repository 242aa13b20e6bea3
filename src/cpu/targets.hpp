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
  std::optional<DType> dot_type;  ///< If this is set, the blocked kernel takes only inputs of this type.
};

/// The best come first. There are none in a build without SIMD, or on an x86 processor without AVX2.
std::span<const Target> targets();

/// `kernels` with an AMX op's kernels.
Target amx_target(std::string_view name, const Kernels& kernels, DType type, decltype(Kernels::blocked) blocked,
                  decltype(Kernels::amx_patch) patch = nullptr);

/// Offers one more target, such as a model of instructions that the processor lacks, after all others. It must come
/// before any call is planned.
void add_target(const Target& target);

}  // namespace tilewright::cpu
