// The cost model: how long a choice should take.
#pragma once

#include "cuda/hopper/choice.hpp"

namespace tilewright::hopper {

/// The model's constants, fitted to timings of several candidates on assorted shapes. Times are in nanoseconds.
struct Rates {
  // One step
  double cycle = 0.632;
  double shared_kib = 3.84;
  double request = 1.26;                          ///< for 128 bytes, by one multiprocessor
  double straddling = 1.41;                       ///< requests for a row that crosses a cache line
  double gathering = 1.11;                        ///< and for a pixel
  double decode_byte = 101, decode_nibble = 101;  ///< for a block of 64 x 64 weights
  double decode_overlap = 0.327;                  ///< the share of the shorter of decoding and multiplying that shows
  double promotion = 0.23;                        ///< for each cycle of multiplying, if each consumer has one row block
  double lone_step = 69.5;                        ///< a block's least time for a step
  double lone_promotion = 88.1;                   ///< and what adding its products takes more
  double lone_multiply = 1.47;                    ///< slowdown of a lone consumer with one row block
  double pingpong = 0.978;
  double operand_kib = 1.85;                          ///< that wgmma reads, which is the limit for narrow tiles
  double third_consumer = 1.03, second_block = 1.02;  ///< slowdowns of tiles of 192 and 256 rows
  double lone_decode = 1.19;                          ///< slowdown of a consumer with no other to fill its gaps
  double latency = 1300;                              ///< of a stage
  double cold_request = 0.933;   ///< more requests, for the operand that is most of what comes from memory
  double ragged_cluster = 1.03;  ///< slowdown where clusters share tiles that are mostly past the edge
  // One tile
  double tile = 951;
  double store = 41.3;                     ///< for 1,024 sums
  double chunk = 17;                       ///< and for each chunk, where the epilogue loops over them
  double activation = 71, residual = 975;  ///< for 1,024 sums, and for a chunk
  double swapped_store = 1.01;
  double narrow_store = 19;        ///< for 1,024 sums that leave in rows of 32 bytes, and not hidden
  double straddling_store = 11.2;  ///< the same, in tiles that do not end at a cache line
  double hidden_store = 0.0433;    ///< the share that shows when another consumer multiplies meanwhile
  // One launch
  double cold_start = 729;  ///< if the block cannot start beside the previous kernel's
  double cluster = 456, large_cluster = 402;
  double gather = 171, gather_kib = 69.4;
  double wave = 1740;  ///< for each further wave of clusters that split k
  double reduce = 2130, reduce_kib = 0.768;
  // The whole device
  double memory_share = 0.945;
  double reread = 1.31;        ///< the slowdown when several clusters read the same weights
  double crowding = 0.629;     ///< blocks that start early land unevenly: the share of a spare place that is taken
  double narrow_reads = 1.07;  ///< slowdown of memory for many blocks that each read little
  double stream_kib = 21.2;
  double l2_kib = 0.0943;
  double power_cycle = 0.397, power_l2_kib = 0.00967, power_shared_kib = 1.03;
};

/// In nanoseconds, for a choice with no open setting.
double estimate(const Choice& choice, const Shape& shape, const Rates& rates = {});

}  // namespace tilewright::hopper
