// Every operation returns a Call: validated, planned, and not yet run.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tilewright/tensor.hpp>

namespace tilewright {

inline constexpr size_t kWorkspaceAlignment = 256;

struct Explanation {
  std::string algo;                 ///< This name forces the same plan. It is "none" if there is nothing to compute.
  std::vector<std::string> algos;   ///< Each of these names can run the call.
  std::vector<std::string> staged;  ///< These operands pass through the workspace.
  size_t workspace_bytes = 0;
};

class Work;

/// Holds its operands' addresses but not their memory. It may be run any number of times, from any thread.
class [[nodiscard]] Call {
 public:
  explicit Call(std::shared_ptr<const Work> work) : work_(std::move(work)) {}

  [[nodiscard]] size_t workspace_bytes() const;
  [[nodiscard]] Explanation explain() const;

  /// Enqueues the work on `stream` (a cudaStream_t, a hipStream_t or a MetalStream's handle), or does it at once on a
  /// CPU. The workspace is memory of the operands' device, aligned to kWorkspaceAlignment. It needs no initialising,
  /// and is free once the work has ended.
  void run(void* stream = nullptr, std::span<std::byte> workspace = {}) const;

 private:
  std::shared_ptr<const Work> work_;
};

struct DeviceInfo {
  Device device;
  std::string name;
  int architecture = 0;  ///< This is 90 for sm_90.
  int processors = 0;
};

struct BackendInfo {
  std::string name;
  std::vector<std::string> routes;  ///< These serve matrix products and conv2d, in order of preference.
  std::vector<DeviceInfo> devices;
  std::string why_no_devices;  ///< This is empty if there are devices, or if the driver gives no reason.
};

/// The back ends that were compiled in, with the devices that each finds.
std::vector<BackendInfo> list_backends();

/// Blocks until the stream's work has ended.
void synchronize(Device device, void* stream);

std::string_view version();

}  // namespace tilewright
