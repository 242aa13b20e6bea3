// An operation that is several matrix products, one after another.
#pragma once

#include <functional>

#include "core/staging.hpp"
#include "core/work.hpp"

namespace tilewright {

/// An operand that is written to the start of the workspace before the first product.
struct Prologue {
  Role role = kA;
  size_t bytes = 0;  ///< This is a multiple of kWorkspaceAlignment.
  std::function<void(const Backend&, const LaunchContext&)> launch;

  /// The products' views of the operand take this for the workspace's address.
  static std::byte* placeholder();
};

/// `algo` is one name for all the products, or one for each with "+" between them. No product is empty.
std::shared_ptr<const Work> sequence_work(std::vector<GemmCall> calls, Device device, std::string_view algo,
                                          Prologue prologue = {});

}  // namespace tilewright
