// What the kernels and the host code that launches them must agree on.
//
// Every kernel is a `template <int Instance> void name(Argument)` in namespace tilewright::hip, so the host can spell
// its symbol from the name and the instance alone.
#pragma once

#include <cstdint>

namespace tilewright::hip {

/// It holds the kernel's own parameters, byte for byte.
struct Argument {
  uint64_t words[96];
};

inline constexpr int kJobThreads = 256;

/// A job with more indices than these blocks have threads takes several turns.
inline constexpr int64_t kMostJobBlocks = 1 << 20;

}  // namespace tilewright::hip
