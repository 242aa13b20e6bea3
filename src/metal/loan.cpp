#include "metal/loan.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>

namespace tilewright::metal {

struct Loan::Kept {
  int64_t first, end;
  std::shared_ptr<MTL::Buffer> buffer;
};

namespace {

int64_t page_floor(int64_t address) { return address - (address % sysconf(_SC_PAGESIZE)); }
int64_t page_ceiling(int64_t address) { return round_up(address, sysconf(_SC_PAGESIZE)); }

std::span<std::byte> pages_around(int64_t first, int64_t end) {
  return {std::bit_cast<std::byte*>(page_floor(first)), static_cast<size_t>(page_ceiling(end) - page_floor(first))};
}

struct KeptStorages {
  /// It is never destroyed, because other threads may still use it at exit.
  static KeptStorages& instance() {
    static auto* const storages = new KeptStorages;
    return *storages;
  }

  std::mutex mutex;
  std::map<const void*, std::weak_ptr<const Loan::Kept>> by_address;
};

/// The bytes between a view's elements may be another thread's, so only the elements are copied.
void copy_elements(int64_t address, int64_t source_offset, int64_t element_bytes, std::span<const Loan::Axis> axes) {
  const bool is_run = axes.empty() || (axes.size() == 1 && axes.front().stride == 1);
  if (is_run) {
    std::memcpy(std::bit_cast<void*>(address), std::bit_cast<void*>(address + source_offset),
                element_bytes * (axes.empty() ? 1 : axes.front().extent));
    return;
  }
  for (int64_t i = 0; i < axes.front().extent; ++i) {
    copy_elements(address + (i * axes.front().stride * element_bytes), source_offset, element_bytes, axes.subspan(1));
  }
}

}  // namespace

std::shared_ptr<void> keep_wrapped(std::span<std::byte> storage) {
  if (storage.empty() || devices().empty()) return nullptr;
  const auto first = std::bit_cast<int64_t>(storage.data());
  const int64_t end = first + std::ssize(storage);
  auto kept = std::make_shared<Loan::Kept>(Loan::Kept{first, end, wrap_pages(pages_around(first, end))});
  KeptStorages& storages = KeptStorages::instance();
  const std::scoped_lock lock(storages.mutex);
  std::erase_if(storages.by_address, [](const auto& entry) { return entry.second.expired(); });
  storages.by_address[storage.data()] = kept;
  return kept;
}

void Loan::add(Operand operand) {
  if (operand.address == 0) return;
  operand.first = operand.address;
  operand.end = operand.address + operand.element_bytes;
  for (const Axis axis : operand.axes) {
    if (axis.extent == 0) return;
    (axis.stride < 0 ? operand.first : operand.end) += (axis.extent - 1) * axis.stride * operand.element_bytes;
  }
  operands_.push_back(std::move(operand));
}

void Loan::use_kept(const void* storage) {
  KeptStorages& storages = KeptStorages::instance();
  const std::scoped_lock lock(storages.mutex);
  if (const auto found = storages.by_address.find(storage); found != storages.by_address.end()) {
    kept_ = found->second.lock();
  }
}

void Loan::lend_to(Queue& queue) {
  if (kept_ && kept_->buffer) {
    const int64_t offset = std::bit_cast<int64_t>(queue.use(kept_->buffer.get())) - page_floor(kept_->first);
    const auto is_kept = [&](const Operand& each) { return each.first >= kept_->first && each.end <= kept_->end; };
    for (const Operand& operand : operands_) {
      if (is_kept(operand)) operand.point_to(operand.address + offset);
    }
    std::erase_if(operands_, is_kept);
  }
  std::ranges::sort(operands_, {}, &Operand::first);
  for (auto group = operands_.begin(); group != operands_.end();) {
    int64_t end = group->end;
    auto next = group;
    for (; next != operands_.end() && next->first < page_ceiling(end); ++next) end = greater(end, next->end);
    lend_pages(pages_around(group->first, end), {group, next}, queue);
    group = next;
  }
}

void Loan::lend_pages(std::span<std::byte> pages, std::span<Operand> operands, Queue& queue) {
  const std::shared_ptr<MTL::Buffer> wrapped = wrap_pages(pages);
  const SharedMemory memory =
      wrapped ? SharedMemory{pages.data(), queue.use(wrapped.get()), wrapped.get()} : queue.allocate(pages.size());
  const auto start = std::bit_cast<int64_t>(pages.data());
  for (Operand& operand : operands) {
    operand.point_to(std::bit_cast<int64_t>(memory.gpu) + operand.address - start);
    if (wrapped) continue;
    operand.copy_offset = std::bit_cast<int64_t>(memory.host) - start;
    std::memcpy(memory.host + (operand.first - start), std::bit_cast<void*>(operand.first),
                operand.end - operand.first);
  }
}

void Loan::take_back() const {
  for (const Operand& operand : operands_) {
    if (operand.access != Access::write || operand.copy_offset == 0) continue;
    copy_elements(operand.address, operand.copy_offset, operand.element_bytes, operand.axes);
  }
}

}  // namespace tilewright::metal
