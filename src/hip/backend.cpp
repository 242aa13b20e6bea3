#include "core/backend.hpp"

#include <charconv>
#include <stdexcept>

#include "hip/api.hpp"
#include "hip/launch.hpp"
#include "kernels/conv1d/host/route.hpp"
#include "kernels/copy/host/plan.hpp"
#include "kernels/gemm/direct/host/catalogue.hpp"
#include "kernels/gemm/direct/host/routes.hpp"
#include "kernels/gemm/pingpong/host/route.hpp"
#include "kernels/gemm/stream/host/route.hpp"
#include "kernels/quantize/host/route.hpp"
#include "kernels/rows/host/routes.hpp"

namespace tilewright::hip {
namespace {

void launch_pingpong(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
  constexpr int kThreads = pingpong::kWaves * gpu::amd::Traits<gpu::amd::kCdna3>::kLanes;
  const int shared_bytes = gpu::pingpong_kinds(context.device)[instance].shape.shared_bytes();
  launch({"pingpong", "pingpong_kernel", instance}, {blocks, kThreads, shared_bytes}, params, context);
}

void launch_stream(int instance, const stream::Params& params, uint32_t blocks, int shared_bytes,
                   const LaunchContext& context) {
  launch({"stream", "stream_kernel", instance},
         {blocks, params.waves * gpu::amd::Traits<gpu::amd::kCdna3>::kLanes, shared_bytes}, params, context);
}

void launch_direct(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
  launch({"general", "direct_kernel", instance}, {blocks, direct::kThreads}, params, context);
}

void launch_reduce(const reduce::Params& params, bool integer_acc, const LaunchContext& context) {
  launch({"general", "reduce_kernel", integer_acc ? 1 : 0}, {reduce::block_count(params), reduce::kThreads}, params,
         context);
}

void launch_quantize(const quantize::Params& params, const LaunchContext& context) {
  launch({"general", "quantize_kernel", static_cast<int>(params.x.dtype)},
         {quantize::block_count(params), quantize::kThreads}, params, context);
}

void launch_rms_norm(const rows::NormParams& params, const LaunchContext& context) {
  launch({"general", "rms_norm_kernel", static_cast<int>(params.x.dtype)}, {params.teams.blocks(), rows::kThreads},
         params, context);
}

void launch_rotary(const rows::RotaryParams& params, const LaunchContext& context) {
  launch({"general", "rotary_kernel", static_cast<int>(params.problem.q.in.dtype)},
         {params.teams.blocks(), rows::kThreads}, params, context);
}

void launch_top_k(const rows::TopKParams& params, const LaunchContext& context) {
  launch({"general", "top_k_kernel", 0}, {params.teams.blocks(), rows::kThreads}, params, context);
}

RouteTable list_routes() {
  static const gpu::PingpongRoute pingpong({launch_pingpong, launch_reduce});
  static const gpu::DirectRoutes direct({launch_direct, launch_reduce});
  static const gpu::StreamRoute stream(launch_stream);
  RouteTable table;
  table.add(stream, pingpong, unsorted_moe_route());
  direct.add_to(table);
  static const gpu::OnePassQuantizeRoute one_pass(launch_quantize);
  table.add(one_pass, gpu::sliding_conv1d_route());
  static const gpu::RowRoutes row_routes({launch_rms_norm, launch_rotary, launch_top_k});
  row_routes.add_to(table);
  return table;
}

/// "gfx942:sramecc+:xnack-" gives 942.
int architecture_of(std::string_view target) {
  int architecture = 0;
  if (target.starts_with("gfx")) std::from_chars(target.data() + 3, target.data() + target.size(), architecture);
  return architecture;
}

std::vector<DeviceFacts> list_devices() {
  int count = 0;
  check(api().hipGetDeviceCount(&count), "counting devices");
  std::vector<DeviceFacts> devices;
  for (int index = 0; index < count; ++index) {
    DeviceProperties properties{};
    check(api().hipGetDevicePropertiesR0600(&properties, index), "reading a device's properties");
    devices.push_back({.kind = DeviceKind::hip,
                       .index = index,
                       .architecture = architecture_of(properties.target.data()),
                       .processors = properties.compute_units,
                       .shared_bytes = static_cast<int>(properties.shared_bytes),
                       .name = std::string(properties.name.data()) + " (" + properties.target.data() + ")"});
  }
  return devices;
}

struct Found {
  std::span<const DeviceFacts> devices;
  std::string why_none;
};

/// A failure is not remembered, because the program may load a runtime later.
Found find_devices() {
  try {
    static const std::vector<DeviceFacts> devices = list_devices();
    return {.devices = devices};
  } catch (const std::runtime_error& error) {
    return {.why_none = error.what()};
  }
}

class HipBackend final : public Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::hip; }
  [[nodiscard]] std::span<const DeviceFacts> devices() const override { return find_devices().devices; }
  [[nodiscard]] std::string why_no_devices() const override { return find_devices().why_none; }

  [[nodiscard]] std::optional<intptr_t> select_device(int index) const override {
    int previous = 0;
    check(api().hipGetDevice(&previous), "reading the current device");
    if (previous == index) return std::nullopt;
    check(api().hipSetDevice(index), "selecting a device");
    return previous;
  }

  void restore_device(intptr_t previous) const override {
    check(api().hipSetDevice(static_cast<int>(previous)), "restoring the current device");
  }

  [[nodiscard]] const RouteTable& routes() const override { return routes_; }

  void copy(const CopyProblem& problem, const LaunchContext& context) const override {
    const gpu::CopyPlan plan = gpu::plan_copy(problem);
    launch({"general", plan.transposes ? "copy_transposed" : "copy_rows", plan.element_bytes},
           {plan.blocks, strided_copy::kThreads}, plan.params, context);
  }

  void for_each(const Job& job, const LaunchContext& context) const override {
    std::visit(
        [&](const auto& body) {
          launch({"general", "job_kernel", static_cast<int>(job.index())},
                 {lesser(ceil_div(body.count(), kJobThreads), kMostJobBlocks), kJobThreads}, body, context);
        },
        job);
  }

  void read_back(void* host, const void* device, size_t bytes, const LaunchContext& context) const override {
    if (bytes > 0)
      check(api().hipMemcpyAsync(host, device, bytes, kDeviceToHost, context.stream), "copying to the host");
    check(api().hipStreamSynchronize(context.stream), "waiting for the stream");
  }

 private:
  RouteTable routes_ = list_routes();
};

}  // namespace

const Backend& backend() {
  static const HipBackend instance;
  return instance;
}

}  // namespace tilewright::hip
