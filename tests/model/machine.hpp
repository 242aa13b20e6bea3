// A GPU on the host. Every thread of a block is a fiber that runs the real kernel source.
//
// The model is as unkind as hardware may be. A wave runs alone until a barrier stops it, shared memory starts as NaN,
// a copy spoils its target at once but lands only when waited for, and a shared-memory read happens at the last moment.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>

#include "kernels/common/registers.hpp"

namespace tilewright::model {

inline constexpr int kMaxLanes = 64;

struct Grid {
  int64_t blocks = 0;
  int threads = 0;
  int lanes = 32;  ///< of a wave
  size_t shared_bytes = 0;
  bool last_block_first = false;
};

/// Runs the blocks one after another. Throws std::runtime_error if some threads wait where others never come.
void run(const Grid& grid, const std::function<void(ThreadId, void* shared)>& kernel);

/// Whether the last wave or the first is given the first turn after each barrier. A race shows under one or the other.
void set_waves_reversed(bool reversed);

ThreadId thread_id();
int lane();

/// Each of the barriers opens once every thread of the block has arrived at it. `arrive` does not wait for that.
void barrier(int name);
void arrive(int name);
void barrier();  ///< number 0

/// Returns how often this thread has called it before.
int count_barrier();

/// Throws std::out_of_range unless the block's shared memory has this address.
void* shared_at(int address);

/// What a lane hands to its wave for one matrix instruction.
struct Operands {
  std::array<float, 32> left, right;
};

/// Waits until the whole wave has called it, and returns every lane's operands.
const std::array<Operands, kMaxLanes>& exchange(const Operands& mine);

/// Starts copying `valid` bytes to shared memory, followed by zeros up to `bytes`.
void start_copy(void* target, const void* source, int valid, int bytes);

/// Closes a group of this thread's copies.
void commit_copies();

/// Lands this thread's oldest groups until at most `groups` are left.
void wait_for_copies(int groups);

/// Starts a read of shared memory into registers.
void start_read(void* registers, const void* shared, int bytes);

/// Performs this thread's reads.
void wait_for_reads();

/// The part of a vendor's interface that the model serves alike for all.
struct Gpu {
  static void barrier() { model::barrier(); }
  static void pdl_wait() {}
};

}  // namespace tilewright::model
