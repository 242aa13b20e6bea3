// Fibers switch with _longjmp, because swapcontext makes a system call. The fortified form refuses to change stacks.
#undef _FORTIFY_SOURCE

#include "model/machine.hpp"

#include <setjmp.h>  // NOLINT(modernize-deprecated-headers): _setjmp is POSIX, not C++
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>
#include <span>
#include <stdexcept>
#include <vector>

namespace tilewright::model {
namespace {

constexpr size_t kStackBytes = size_t{96} * 1024;
constexpr int kPoison = 0xFF;  // NaN in every float format

enum class State : uint8_t { ready, at_exchange, at_barrier, finished };

struct Transfer {
  void* target;
  const void* source;
  int valid, bytes;
  int64_t group;

  void land() const {
    if (valid > 0) std::memcpy(target, source, valid);
    std::memset(static_cast<std::byte*>(target) + valid, 0, bytes - valid);
  }
};

struct Barrier {
  int arrivals = 0, openings = 0;
};

struct Fiber {
  jmp_buf registers{};
  std::unique_ptr<std::byte[]> stack = std::make_unique_for_overwrite<std::byte[]>(kStackBytes);
  ThreadId id{};
  State state = State::finished;
  int exchanges = 0, barriers = 0;
  int awaited = 0, openings_seen = 0;  ///< of the barrier that it waits at
  int64_t groups = 0;
  std::deque<Transfer> copies;
  std::vector<Transfer> reads;
};

struct Machine {
  jmp_buf scheduler{};
  std::vector<std::unique_ptr<Fiber>> fibers;
  Fiber* current = nullptr;
  const std::function<void(ThreadId, void*)>* kernel = nullptr;
  std::vector<Chunk> shared;
  /// A lane may post its next operands while others still read these, so there are two boards.
  std::array<std::array<Operands, kMaxLanes>, 2> boards{};
  std::array<Barrier, 3> barriers{};
  int lanes = 0, threads = 0;
  bool reversed = false;
};

Machine machine;

// NOLINTBEGIN(modernize-avoid-setjmp-longjmp): no frame is abandoned, each jump returns to a live stack
void pause(State state) {
  machine.current->state = state;
  if (_setjmp(machine.current->registers) == 0) _longjmp(machine.scheduler, 1);
}

void resume(Fiber& fiber) {
  machine.current = &fiber;
  if (_setjmp(machine.scheduler) == 0) _longjmp(fiber.registers, 1);
}

void fiber_main() {
  for (;;) {
    pause(State::finished);
    (*machine.kernel)(machine.current->id, machine.shared.data());
  }
}

void add_fiber() {
  machine.current = machine.fibers.emplace_back(std::make_unique<Fiber>()).get();
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = machine.current->stack.get();
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, fiber_main, 0);
  if (_setjmp(machine.scheduler) == 0) setcontext(&context);
}
// NOLINTEND(modernize-avoid-setjmp-longjmp)

using Wave = std::span<const std::unique_ptr<Fiber>>;

size_t count_in(Wave wave, State state) {
  return std::ranges::count_if(wave, [&](const auto& fiber) { return fiber->state == state; });
}

[[noreturn]] void hang(const char* reason) {
  machine.fibers.clear();
  throw std::runtime_error(reason);
}

void run_to_barrier(Wave wave) {
  for (;;) {
    for (const auto& fiber : wave) {
      if (fiber->state != State::finished) resume(*fiber);
    }
    const size_t exchanging = count_in(wave, State::at_exchange);
    if (exchanging == 0) return;
    if (exchanging != wave.size()) hang("only part of a wave reached a matrix instruction");
  }
}

bool can_run(const std::unique_ptr<Fiber>& fiber) {
  if (fiber->state == State::at_barrier) return machine.barriers.at(fiber->awaited).openings != fiber->openings_seen;
  return fiber->state != State::finished;
}

void run_block(Wave block) {
  const size_t waves = block.size() / machine.lanes;
  machine.barriers = {};
  while (count_in(block, State::finished) != block.size()) {
    if (std::ranges::none_of(block, can_run)) hang("only part of a block reached a barrier");
    for (size_t turn = 0; turn < waves; ++turn) {
      const Wave wave = block.subspan((machine.reversed ? waves - 1 - turn : turn) * machine.lanes, machine.lanes);
      if (std::ranges::any_of(wave, can_run)) run_to_barrier(wave);
    }
  }
}

}  // namespace

void run(const Grid& grid, const std::function<void(ThreadId, void*)>& kernel) {
  while (std::ssize(machine.fibers) < grid.threads) add_fiber();
  machine.kernel = &kernel;
  machine.lanes = grid.lanes;
  machine.threads = grid.threads;
  const Wave block = std::span(machine.fibers).first(grid.threads);
  for (int64_t index = 0; index < grid.blocks; ++index) {
    machine.shared.assign(ceil_div(grid.shared_bytes, sizeof(Chunk)), Chunk{{~0U, ~0U, ~0U, ~0U}});
    uint32_t thread = 0;
    for (const auto& fiber : block) {
      fiber->id = {static_cast<uint32_t>(grid.last_block_first ? grid.blocks - 1 - index : index), thread++};
      fiber->state = State::ready;
      fiber->exchanges = fiber->barriers = 0;
      fiber->copies.clear();
      fiber->reads.clear();
    }
    run_block(block);
  }
}

void set_waves_reversed(bool reversed) { machine.reversed = reversed; }

ThreadId thread_id() { return machine.current->id; }

int lane() { return static_cast<int>(machine.current->id.local) & (machine.lanes - 1); }

int count_barrier() { return machine.current->barriers++; }

void* shared_at(int address) {
  return reinterpret_cast<std::byte*>(&machine.shared.at(address / kChunkBytes)) + (address % kChunkBytes);
}

void arrive(int name) {
  Barrier& barrier = machine.barriers.at(name);
  if (++barrier.arrivals == machine.threads) barrier = {.openings = barrier.openings + 1};
}

void barrier(int name) {
  machine.current->awaited = name;
  machine.current->openings_seen = machine.barriers.at(name).openings;
  arrive(name);
  pause(State::at_barrier);
}

void barrier() { barrier(0); }

const std::array<Operands, kMaxLanes>& exchange(const Operands& mine) {
  std::array<Operands, kMaxLanes>& board = machine.boards[machine.current->exchanges++ % 2];
  board[lane()] = mine;
  pause(State::at_exchange);
  return board;
}

void start_copy(void* target, const void* source, int valid, int bytes) {
  std::memset(target, kPoison, bytes);
  machine.current->copies.push_back({target, source, valid, bytes, machine.current->groups});
}

void commit_copies() { ++machine.current->groups; }

void wait_for_copies(int groups) {
  Fiber& fiber = *machine.current;
  for (; !fiber.copies.empty() && fiber.copies.front().group < fiber.groups - groups; fiber.copies.pop_front()) {
    fiber.copies.front().land();
  }
}

void start_read(void* registers, const void* shared, int bytes) {
  machine.current->reads.push_back({registers, shared, bytes, bytes, 0});
}

void wait_for_reads() {
  for (const Transfer& read : machine.current->reads) read.land();
  machine.current->reads.clear();
}

}  // namespace tilewright::model
