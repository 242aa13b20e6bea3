// What a back end offers. Validation and planning see devices through this interface alone.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "core/buffer_stream.hpp"
#include "core/convolution.hpp"
#include "core/jobs.hpp"
#include "core/route.hpp"
#include "core/row_problems.hpp"

namespace tilewright {

/// These are made of jobs, so they run anything on any back end.
const QuantizeRowsRoute& simple_quantize_rows_route();
const Conv1dRoute& simple_conv1d_route();
const Route<SortByExpertProblem>& simple_sort_by_expert_route();
const Route<CombineSlotsProblem>& simple_combine_slots_route();
const Route<RmsNormProblem>& simple_rms_norm_route();
const Route<GroupNormProblem>& two_pass_group_norm_route();
const Route<RotaryProblem>& simple_rotary_route();
const Route<TopKProblem>& simple_top_k_route();

/// It sorts, multiplies twice and combines, each by the back end's best route for that step.
const MoeRoute& sorted_moe_route();

/// This suits a back end that has a route for `pair_rows`.
const MoeRoute& unsorted_moe_route();

/// This suits a back end whose products take transposed operands as they lie.
const Route<Convolution>& pointwise_convolution_route();

/// This suits a back end that loads each tap's channels in k-tiles of their own.
const Route<Convolution>& folded_convolution_route();

/// A back end's routes for each type of problem, in order of preference. An operation that has a route made of jobs
/// starts with that one, so a back end lists only what it tunes.
class RouteTable {
 public:
  template <class Problem>
  void add(const Route<Problem>& route) {
    auto& list = std::get<List<Problem>>(lists_);
    list.routes.insert(list.routes.begin() + list.added++, &route);
  }

  template <class... Routes>
  void add(const Routes&... routes)
    requires(sizeof...(Routes) > 1)
  {
    (add(routes), ...);
  }

  template <class Problem>
  [[nodiscard]] std::span<const Route<Problem>* const> of() const {
    return std::get<List<Problem>>(lists_).routes;
  }

 private:
  template <class Problem>
  struct List {
    std::vector<const Route<Problem>*> routes;
    int added = 0;
  };

  std::tuple<List<GemmProblem>, List<QuantizeRowsProblem>, List<Conv1dParams>, List<SortByExpertProblem>,
             List<CombineSlotsProblem>, List<MoeProblem>, List<RmsNormProblem>, List<GroupNormProblem>,
             List<RotaryProblem>, List<TopKProblem>, List<Convolution>>
      lists_{{},
             {{&simple_quantize_rows_route()}},
             {{&simple_conv1d_route()}},
             {{&simple_sort_by_expert_route()}},
             {{&simple_combine_slots_route()}},
             {{&sorted_moe_route()}},
             {{&simple_rms_norm_route()}},
             {{&two_pass_group_norm_route()}},
             {{&simple_rotary_route()}},
             {{&simple_top_k_route()}},
             {}};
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

  /// The facts of a device that is about to be used, with those that can be learnt only by using it.
  [[nodiscard]] virtual const DeviceFacts& facts_for_planning(int index) const { return devices()[index]; }

  /// Says why `devices` is empty, if the back end can tell.
  [[nodiscard]] virtual std::string why_no_devices() const { return {}; }

  /// Makes a device the calling thread's current one. Unless it already was, returns what `restore_device` needs.
  [[nodiscard]] virtual std::optional<intptr_t> select_device(int /*index*/) const { return std::nullopt; }
  virtual void restore_device(intptr_t /*previous*/) const {}

  [[nodiscard]] virtual const RouteTable& routes() const = 0;

  /// A GPU that shares the host's memory adds routes to the CPU's table here.
  virtual void add_host_routes(RouteTable& /*cpu_routes*/) const {}

  /// Those routes then map a packed weight's host memory once, until the result is dropped.
  [[nodiscard]] virtual std::shared_ptr<void> keep_mapped(std::span<std::byte> /*storage*/) const { return nullptr; }

  /// Only a back end whose tensors come as buffers has one. Its work joins the producer's, if that is not null.
  [[nodiscard]] virtual std::unique_ptr<BufferStream> open_stream(const ProducerQueue* /*producer*/) const {
    return nullptr;
  }

  /// This is told of a result's memory that was just allocated, before anything is written to it.
  virtual void advise_new_output(void* /*data*/, int64_t /*bytes*/) const {}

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
