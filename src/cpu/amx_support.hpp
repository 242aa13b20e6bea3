// Whether this process may use AMX.
#pragma once

#include <cstdint>

namespace tilewright::cpu {

struct AmxSupport {
  bool bf16 = false, int8 = false;

  bool operator==(const AmxSupport&) const = default;
};

/// `features` is EDX of CPUID's leaf 7. `request_permission` is called only if all else is there.
AmxSupport amx_support(uint32_t features, uint64_t xcr0, bool (*request_permission)());

/// Asks the processor, which must have XGETBV, and then Linux. The permission covers every thread and forked child.
AmxSupport amx_support();

}  // namespace tilewright::cpu
