#include "core/backend.hpp"

#include <cstring>

#include "cpu/pages.hpp"
#include "cpu/routes.hpp"
#include "cpu/targets.hpp"
#include "cpu/tasks.hpp"

namespace tilewright::cpu {
namespace {

RouteTable list_routes() {
  RouteTable table;
  if (!targets().empty()) {
    table.add(pointwise_convolution_route());
    add_conv_routes(table);
    add_product_routes(table);
    add_line_routes(table);
  }
  table.add(loops_route());
  add_direct_routes(table);
  for (const Backend* backend : backends()) backend->add_host_routes(table);
  return table;
}

std::string name_with_targets() {
  std::string names;
  for (const Target& target : targets()) names.append(names.empty() ? "" : " ").append(target.name);
  return "CPU (" + (names.empty() ? "no SIMD" : names) + ")";
}

class CpuBackend final : public Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::cpu; }
  [[nodiscard]] std::span<const DeviceFacts> devices() const override { return {&facts_, 1}; }

  /// The table is made on first use, because the other back ends must exist by then.
  [[nodiscard]] const RouteTable& routes() const override {
    static const RouteTable table = list_routes();
    return table;
  }

  void advise_new_output(void* data, int64_t bytes) const override { prefer_huge_pages(data, bytes); }

  void copy(const CopyProblem& problem, const LaunchContext& /*context*/) const override { cpu::copy(problem); }

  void for_each(const Job& job, const LaunchContext& /*context*/) const override {
    constexpr double kCyclesPerIndex = 30;
    std::visit(
        [&](const auto& body) {
          run_ranges(body.count(), kCyclesPerIndex, [&](int64_t first, int64_t last) {
            for (int64_t index = first; index < last; ++index) body(index);
          });
        },
        job);
  }

  void read_back(void* host, const void* device, size_t bytes, const LaunchContext& /*context*/) const override {
    if (bytes > 0) std::memcpy(host, device, bytes);
  }

 private:
  DeviceFacts facts_{.processors = thread_limit(), .name = name_with_targets()};
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace tilewright::cpu
