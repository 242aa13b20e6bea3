// What a back end offers. Validation and planning see devices through this interface alone.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/jobs.hpp"
#include "core/route.hpp"

namespace tilewright {

using QuantizeRowsRoute = Route<QuantizeRowsProblem>;
using Conv1dRoute = Route<Conv1dParams>;

/// Each list is in order of preference, and ends with a route that takes anything.
struct RouteTable {
  std::vector<const GemmRoute*> gemm;
  std::vector<const QuantizeRowsRoute*> quantize_rows;
  std::vector<const Conv1dRoute*> conv1d;
};

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual DeviceKind kind() const = 0;

  /// By index. Empty where there is no driver.
  [[nodiscard]] virtual std::span<const DeviceFacts> devices() const = 0;

  /// Says why `devices` is empty, if the back end can tell.
  [[nodiscard]] virtual std::string why_no_devices() const { return {}; }

  /// Makes a device the calling thread's current one. Unless it already was, returns what `restore_device` needs.
  [[nodiscard]] virtual std::optional<intptr_t> select_device(int /*index*/) const { return std::nullopt; }
  virtual void restore_device(intptr_t /*previous*/) const {}

  [[nodiscard]] virtual const RouteTable& routes() const = 0;

  [[nodiscard]] virtual WeightLayout weight_layout() const { return WeightLayout::rows; }

  virtual void copy(const CopyProblem& problem, const LaunchContext& context) const = 0;

  /// Calls the job once with each index below its count(), in any order.
  virtual void for_each(const Job& job, const LaunchContext& context) const = 0;

  /// Copies device memory to the host, and waits for the stream even if `bytes` is 0. Only packing needs this.
  virtual void read_back(void* host, const void* device, size_t bytes, const LaunchContext& context) const = 0;
};

/// Makes a device current while `action` runs.
template <class Action>
void on_device(const Backend& backend, int index, const Action& action) {
  const std::optional<intptr_t> previous = backend.select_device(index);
  const auto restore = [&] {
    if (previous) backend.restore_device(*previous);
  };
  try {
    action();
  } catch (...) {
    restore();
    throw;
  }
  restore();
}

/// Those compiled in, the CPU first.
std::span<const Backend* const> backends();

/// Throws std::invalid_argument if none was compiled in for this kind.
const Backend& backend_for(DeviceKind kind);

/// Routes made of jobs, which therefore run anything on any back end.
const QuantizeRowsRoute& simple_quantize_rows_route();
const Conv1dRoute& simple_conv1d_route();

namespace cpu {
const Backend& backend();
}
namespace cuda {
const Backend& backend();
}
namespace hip {
const Backend& backend();
}
namespace metal {
const Backend& backend();
}

}  // namespace tilewright
