// An operation that is several matrix products, one after another.
#pragma once

#include <functional>

#include "core/staging.hpp"
#include "core/work.hpp"

namespace tilewright {

/// Operands that all the products have at the start of the workspace.
struct Intermediates {
  using Step = std::function<void(const Backend&, const LaunchContext&)>;

  Staging staging;
  size_t bytes = 0;          ///< This is a multiple of kWorkspaceAlignment.
  std::vector<Step> before;  ///< These write the inputs among them.
  std::vector<Step> after;   ///< These copy the output to its place.

  /// Makes room for an operand, and returns the address that its views must have until the launch.
  std::byte* add(Role role, size_t size);

  /// Gives the real address for one of those.
  static std::byte* resolve(const void* placeholder, const LaunchContext& context);
};

/// `algo` is one name for all the products, or one for each with "+" between them. No product is empty.
std::shared_ptr<const Work> sequence_work(std::vector<GemmCall> calls, Device device, std::string_view algo,
                                          Intermediates intermediates = {});

}  // namespace tilewright
