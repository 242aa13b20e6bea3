#include <algorithm>
#include <utility>

#include "core/errors.hpp"
#include "core/work.hpp"

namespace tilewright {
namespace {

using Launcher = std::function<void(const Backend&, const LaunchContext&)>;

class FixedWork final : public Work {
 public:
  FixedWork(Device device, size_t bytes, Launcher launcher)
      : Work(Target::of(device)), bytes_(bytes), launcher_(std::move(launcher)) {}

  [[nodiscard]] size_t workspace_bytes() const override { return bytes_; }
  [[nodiscard]] Explanation explain() const override {
    return {.algo = launcher_ ? "simple" : "none", .workspace_bytes = bytes_};
  }
  void launch(const LaunchContext& context) const override {
    if (launcher_) launcher_(*target().backend, context);
  }

 private:
  size_t bytes_;
  Launcher launcher_;
};

}  // namespace

Target Target::of(Device device) {
  const Backend& backend = backend_for(device.kind);
  const auto devices = backend.devices();
  if (const std::string reason = devices.empty() ? backend.why_no_devices() : ""; !reason.empty()) {
    refuse("the tensors are on device ", device, ", but ", reason);
  }
  require(device.index >= 0 && std::cmp_less(device.index, devices.size()), "the tensors are on device ", device,
          ", but the driver reports ", std::ssize(devices), " such devices");
  return {.backend = &backend, .facts = &backend.facts_for_planning(device.index)};
}

Call fixed_call(Device device, size_t workspace_bytes, Launcher launch) {
  return Call(std::make_shared<FixedWork>(device, workspace_bytes, std::move(launch)));
}

Call empty_call(Device device) { return fixed_call(device, 0, nullptr); }

size_t Call::workspace_bytes() const { return work_->workspace_bytes(); }

Explanation Call::explain() const { return work_->explain(); }

void Call::run(void* stream, std::span<std::byte> workspace) const {
  if (const size_t needed = workspace_bytes(); needed > 0) {
    require(workspace.size() >= needed, "workspace has ", std::ssize(workspace), " bytes but the call needs ",
            static_cast<int64_t>(needed));
    require(reinterpret_cast<uintptr_t>(workspace.data()) % kWorkspaceAlignment == 0, "workspace must be aligned to ",
            int64_t{kWorkspaceAlignment}, " bytes");
  }
  const Target& target = work_->target();
  on_device(*target.backend, target.facts->index,
            [&] { work_->launch({.device = *target.facts, .stream = stream, .workspace = workspace.data()}); });
}

void synchronize(Device device, void* stream) {
  const Target target = Target::of(device);
  const LaunchContext context{.device = *target.facts, .stream = stream, .workspace = nullptr};
  on_device(*target.backend, target.facts->index, [&] { target.backend->read_back(nullptr, nullptr, 0, context); });
}

std::vector<BackendInfo> list_backends() {
  std::vector<BackendInfo> list;
  for (const Backend* backend : backends()) {
    BackendInfo& info = list.emplace_back(BackendInfo{.name = text(backend->kind())});
    for (const GemmRoute* route : backend->routes().of<GemmProblem>()) {
      if (std::ranges::count(info.routes, route->name()) == 0) info.routes.emplace_back(route->name());
    }
    if (backend->devices().empty()) info.why_no_devices = backend->why_no_devices();
    for (const DeviceFacts& facts : backend->devices()) {
      info.devices.push_back({.device = {.kind = facts.kind, .index = facts.index},
                              .name = facts.name,
                              .architecture = facts.architecture,
                              .processors = facts.processors});
    }
  }
  return list;
}

std::string_view version() { return TILEWRIGHT_VERSION; }

}  // namespace tilewright
