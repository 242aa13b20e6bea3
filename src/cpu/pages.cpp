#include "cpu/pages.hpp"

#include <sys/mman.h>

#include <memory>

namespace tilewright::cpu {

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  auto room = static_cast<size_t>(bytes);
  if (data == nullptr || std::align(kHugePageBytes, kHugePageBytes, data, room) == nullptr) return;
  // This is only a hint, so failure is harmless.
  madvise(data, room / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
#endif
}

}  // namespace tilewright::cpu
