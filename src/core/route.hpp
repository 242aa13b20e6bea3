// The kernel table's entries. A route is one way of running a kind of problem on a kind of device.
#pragma once

#include <array>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include <tilewright/call.hpp>

#include "core/problem.hpp"

namespace tilewright {

/// What planning may know about a device. Tests fill it in by hand.
struct DeviceFacts {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;
  int architecture = 0;  ///< 90 for sm_90, 942 for gfx942, 5 for Apple's M5
  int processors = 1;    ///< multiprocessors, compute units or threads
  int shared_bytes = 0;  ///< the most that one block may use
  std::string name;
  double memory_bandwidth = 0;  ///< the peak, in bytes a second; 0 if unknown
};

struct Plan {
  size_t workspace_bytes = 0;
  std::array<int32_t, 12> choices{};  ///< the route's own: which instance, how many splits, and so on
};

struct LaunchContext {
  const DeviceFacts& device;  ///< already current
  void* stream;
  std::byte* workspace;  ///< uninitialised, and aligned to kWorkspaceAlignment
};

/// All members but `launch` are pure functions of shapes, strides, alignment and device facts.
/// `algo` is a route's name, or "name:variant".
template <class Problem>
class Route {
 public:
  Route() = default;
  Route(const Route&) = delete;
  Route& operator=(const Route&) = delete;
  virtual ~Route() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;

  /// Why this route cannot run the problem; empty if it can.
  [[nodiscard]] virtual std::string_view why_unsupported(const Problem&, const DeviceFacts&) const { return {}; }

  /// With no `algo`, a call takes the first route of its back end that can run it and volunteers.
  [[nodiscard]] virtual bool is_preferred(const Problem&, const DeviceFacts&) const { return true; }

  /// The best plan if `variant` is empty. Throws std::invalid_argument for a variant that cannot run the problem.
  [[nodiscard]] virtual Plan plan(const Problem&, const DeviceFacts&, std::string_view variant) const = 0;

  [[nodiscard]] virtual std::vector<std::string> variants(const Problem&, const DeviceFacts&) const { return {}; }

  /// The variant that forces this plan, or empty if the route has none.
  [[nodiscard]] virtual std::string variant_of(const Plan&) const { return {}; }

  /// Enqueues the work and never waits for it. Throws std::runtime_error if the driver refuses.
  virtual void launch(const Problem&, const Plan&, const LaunchContext&) const = 0;
};

/// A route with no variants.
template <class Problem>
class PlainRoute : public Route<Problem> {
 public:
  [[nodiscard]] virtual size_t workspace_bytes(const Problem&) const { return 0; }

  [[nodiscard]] Plan plan(const Problem& problem, const DeviceFacts&, std::string_view variant) const final {
    if (!variant.empty()) throw std::invalid_argument("the route has no variants");
    return {.workspace_bytes = workspace_bytes(problem)};
  }
};

using GemmRoute = Route<GemmProblem>;

}  // namespace tilewright
