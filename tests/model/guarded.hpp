// Memory with an unmapped page at each end, so that a kernel which strays past an operand crashes the test.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <new>
#include <span>

#include "kernels/common/portable.hpp"

namespace tilewright::model {

class Guarded {
 public:
  /// The bytes, all 0xFF, start at the lower guard or end as near to the upper one as `alignment` lets them.
  Guarded(size_t size, size_t alignment, bool at_end)
      : page_(sysconf(_SC_PAGESIZE)),
        mapped_(round_up(size, page_) + (2 * page_)),
        base_(mmap(nullptr, mapped_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (base_ == MAP_FAILED) throw std::bad_alloc();
    const std::span usable(static_cast<uint8_t*>(base_) + page_, mapped_ - (2 * page_));
    mprotect(usable.data(), usable.size(), PROT_READ | PROT_WRITE);
    std::ranges::fill(usable, 0xFF);
    bytes_ = usable.subspan(at_end ? (usable.size() - size) / alignment * alignment : 0, size);
  }
  Guarded(const Guarded&) = delete;
  Guarded& operator=(const Guarded&) = delete;
  ~Guarded() { munmap(base_, mapped_); }

  [[nodiscard]] std::span<uint8_t> bytes() const { return bytes_; }
  [[nodiscard]] uint8_t* data() const { return bytes_.data(); }

 private:
  size_t page_, mapped_;
  void* base_;
  std::span<uint8_t> bytes_;
};

}  // namespace tilewright::model
