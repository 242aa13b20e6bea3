// A stand-in for libamdhip64, with a gfx942, a gfx950 and a gfx1100. It finds kernels in the real code objects as the
// runtime does, and records their launches. It runs none itself.
#pragma once

#include <string>
#include <vector>

namespace tilewright::model {

struct HipLaunch {
  int device;
  std::string symbol;
  void* stream;
};

struct HipRecord {
  int device = 0, modules = 0;
  bool is_capturing = false;  ///< Loading then fails unless the thread's capture mode is relaxed.
  int capture_mode = 0;
  std::vector<HipLaunch> launches;
};

}  // namespace tilewright::model
