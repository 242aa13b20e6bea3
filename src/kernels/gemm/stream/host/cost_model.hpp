// The `stream` body's cost model. It is fitted together with Hopper's, so that the two can be compared. Other chips get
// the same constants, with their own processors and bandwidth.
#pragma once

#include "kernels/gemm/stream/host/config.hpp"

namespace tilewright::gpu {

// Each has the round guess from which the fit starts. Names that end in _ns are nanoseconds, and the others are
// factors.
// clang-format off
#define TW_FOR_EACH_STREAM_CONSTANT(X)                                                                                 \
  X(launch_ns, 2500)                                                                                                   \
  X(block_ns, 1000)              /* A block takes this to start and finish, and this more for each wave along k. */    \
  X(k_wave_ns, 30)                                                                                                     \
  X(search_ns, 500)              /* Finding a group takes this, in surplus blocks too. */                              \
  X(turn_ns, 900)                /* A wave waits this for each turn, or this share of it after a prefetch. */          \
  X(prefetched_turn, 0.7)                                                                                              \
  X(fragment_ns, 3)              /* A processor takes these for each fragment of a step: dense, and to decode it. */   \
  X(dequant_ns, 2)                                                                                                     \
  X(fp4_ns, 1)                   /* FP4 takes this more. */                                                            \
  X(short_groups_ns, 1)          /* Groups of 32 take this more. */                                                    \
  X(tokens_ns, 2)                /* It takes this for each eight tokens that a step has room for. */                   \
  X(token_ns, 0.3)               /* It takes this for each token that is there. */                                     \
  X(prefetch_ns, 0.3)                                                                                                  \
  X(stream_efficiency, 0.92)     /* This is the share of memory's bandwidth. */                                        \
  X(short_runs, 0.05)            /* A dense row that few waves read at once slows memory by this share. */             \
  X(prefetched_rows, 1)          /* This slows memory for dense rows that are prefetched. */                           \
  X(further_tiles, 0.1)          /* A further tile of tokens reads this share of the weights from memory again. */     \
  X(exposed_wait, 0.3)           /* A block that has no other beside it leaves this share of its waits exposed. */     \
  X(tail, 0.2)                   /* Memory is idle for this share of the last block's time. */
// clang-format on

struct StreamConstants {
#define TW_MEMBER(name, guess) double name;
  TW_FOR_EACH_STREAM_CONSTANT(TW_MEMBER)
#undef TW_MEMBER
};

/// Returns nanoseconds.
double estimate(const StreamConfig& config, const StreamKey& key);

/// The fit tries other constants.
double estimate(const StreamConfig& config, const StreamKey& key, const StreamConstants& constants);

/// The candidate with the least estimate. Each thread remembers it.
StreamConfig best_config(const StreamKey& key);

}  // namespace tilewright::gpu
