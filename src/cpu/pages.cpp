#include "cpu/pages.hpp"

#include <sys/mman.h>

#include <memory>

#include "cpu/kernels.hpp"

namespace tilewright::cpu {

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  auto room = static_cast<size_t>(bytes);
  if (data == nullptr || std::align(kHugePageBytes, kHugePageBytes, data, room) == nullptr) return;
  // This is only a hint, so failure is harmless.
  madvise(data, room / kHugePageBytes * kHugePageBytes, MADV_HUGEPAGE);
#endif
}

Scratch& scratch() {
  // On one huge page, the packed block spreads evenly over L2's sets.
  struct alignas(kHugePageBytes) Page {
    Page() { prefer_huge_pages(this, sizeof(Page)); }
    Scratch scratch;
  };
  thread_local const auto page = std::make_unique<Page>();
  return page->scratch;
}

}  // namespace tilewright::cpu
