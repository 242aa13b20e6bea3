// The kernel table's entries. A route is one way of running a kind of problem on a kind of device.
#pragma once

#include <array>
#include <cstddef>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include <tilewright/call.hpp>

#include "core/problem.hpp"

namespace tilewright {

inline constexpr int kMaxClusterSize = 8;

/// For each size, how many clusters run at once if a block fills a multiprocessor. Chips of one model may differ.
using ClusterCounts = std::array<int, kMaxClusterSize + 1>;

/// What planning may know about a device. Tests fill it in by hand.
struct DeviceFacts {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;
  int architecture = 0;  ///< It is 90 for sm_90, 942 for gfx942, and 5 for Apple's M5.
  int processors = 1;    ///< These are multiprocessors, compute units or threads.
  int shared_bytes = 0;  ///< One block may use this much shared memory.
  std::string name;
  double memory_bandwidth = 0;  ///< The peak is in bytes a second, and is 0 if it is unknown.
  ClusterCounts clusters{};     ///< Only Backend::facts_for_planning fills these in.
};

/// All that a route has decided about a problem, in a type of the route's own.
class Plan {
 public:
  explicit Plan(size_t workspace_bytes = 0) : workspace_bytes_(workspace_bytes) {}

  template <class Settings>
  Plan(size_t workspace_bytes, Settings settings)
      : workspace_bytes_(workspace_bytes), settings_(std::make_shared<Settings>(std::move(settings))) {}

  [[nodiscard]] size_t workspace_bytes() const { return workspace_bytes_; }

  /// Only the route that made the plan knows the type.
  template <class Settings>
  [[nodiscard]] const Settings& settings() const {
    return *static_cast<const Settings*>(settings_.get());
  }

 private:
  size_t workspace_bytes_;
  std::shared_ptr<const void> settings_;
};

struct LaunchContext {
  const DeviceFacts& device;  ///< It is already the current device.
  void* stream;
  std::byte* workspace;  ///< It is uninitialised, and aligned to kWorkspaceAlignment.

  /// The context of a step whose workspace follows the first `bytes` of this one.
  [[nodiscard]] LaunchContext after(size_t bytes) const { return {device, stream, workspace + bytes}; }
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

  /// The planner gives the route no problem that has any other feature.
  [[nodiscard]] virtual Features features() const = 0;

  /// Why the route cannot run a problem whose features it takes. It is empty if the route can.
  [[nodiscard]] virtual std::string_view why_unsupported(const Problem&, const DeviceFacts&) const { return {}; }

  /// Whether the GPU back ends share the source of its kernels. The `algo` "portable" chooses among such routes.
  [[nodiscard]] virtual bool is_portable() const { return false; }

  /// With no `algo`, a call takes the first route of its back end that can run it and is preferred for it.
  [[nodiscard]] virtual bool is_preferred(const Problem&, const DeviceFacts&) const { return true; }

  /// A route that is as fast on any layout is preferred for the first form that it can run, or for none.
  [[nodiscard]] virtual bool gains_from_staging() const { return true; }

  /// The best plan if `variant` is empty. Throws std::invalid_argument for a variant that cannot run the problem.
  [[nodiscard]] virtual Plan plan(const Problem&, const DeviceFacts&, std::string_view variant) const = 0;

  [[nodiscard]] virtual std::vector<std::string> variants(const Problem&, const DeviceFacts&) const { return {}; }

  /// The variant that forces this plan, or empty if the route has none.
  [[nodiscard]] virtual std::string variant_of(const Plan&) const { return {}; }

  /// Enqueues the work, never waits for it, and plans nothing. Throws std::runtime_error if the driver refuses.
  /// Each launch of one plan has the same problem, apart from the addresses that lie in the workspace.
  virtual void launch(const Problem&, const Plan&, const LaunchContext&) const = 0;
};

/// A route with no variants.
template <class Problem>
class PlainRoute : public Route<Problem> {
 public:
  [[nodiscard]] virtual size_t workspace_bytes(const Problem&) const { return 0; }

  [[nodiscard]] Plan plan(const Problem& problem, const DeviceFacts&, std::string_view variant) const final {
    if (!variant.empty()) throw std::invalid_argument("the route has no variants");
    return Plan(workspace_bytes(problem));
  }
};

using GemmRoute = Route<GemmProblem>;
using QuantizeRowsRoute = Route<QuantizeRowsProblem>;
using MoeRoute = Route<MoeProblem>;
using Conv1dRoute = Route<Conv1dParams>;

}  // namespace tilewright
