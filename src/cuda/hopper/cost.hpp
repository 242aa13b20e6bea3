// The cost model: how long a choice should take.
#pragma once

#include "cuda/hopper/choice.hpp"

namespace tilewright::hopper {

/// The model's constants, fitted to timings of several candidates on assorted shapes. Times are in nanoseconds.
struct Rates {
  // One step
  double cycle = 0.641;
  double shared_kib = 3.76;
  double request = 1.27;                          ///< for 128 bytes, by one multiprocessor
  double straddling = 1.48;                       ///< requests for a row that crosses a cache line
  double gathering = 1.15;                        ///< and for a pixel
  double decode_byte = 102, decode_nibble = 102;  ///< for a block of 64 x 64 weights
  double decode_overlap = 0.306;                  ///< the share of the shorter of decoding and multiplying that shows
  double promotion = 0.203;                       ///< the share of time and power that it adds
  double lone_step = 69.9;                        ///< a block's least time for a step
  double lone_promotion = 88.5;                   ///< and what adding its products takes more
  double lone_multiply = 1.43;                    ///< slowdown of a lone consumer with one row block
  double pingpong = 0.98;
  double operand_kib = 1.75;                          ///< that wgmma reads, which is the limit for narrow tiles
  double third_consumer = 1.04, second_block = 1.02;  ///< slowdowns of tiles of 192 and 256 rows
  double lone_decode = 1.21;                          ///< slowdown of a consumer with no other to fill its gaps
  double latency = 1320;                              ///< of a stage
  double cold_request = 0.967;   ///< more requests, for the operand that is most of what comes from memory
  double ragged_cluster = 1.02;  ///< slowdown where clusters share tiles that are mostly past the edge
  // One tile
  double tile = 925;
  double store = 34.8;                        ///< for 1,024 sums
  double chunk = 18.6;                        ///< and for each chunk, where the epilogue loops over them
  double activation = 51.4, residual = 1100;  ///< for 1,024 sums, and for a chunk
  double narrow_store = 19.4;                 ///< for 1,024 sums that leave in rows of 32 bytes, and not hidden
  double straddling_store = 11.5;             ///< the same, in other tiles that do not end at a cache line
  double hidden_store = 0.0474;               ///< the share that shows when another consumer multiplies meanwhile
  // One launch
  double cold_start = 759;  ///< if the block cannot start beside the previous kernel's
  double cluster = 553, large_cluster = 365;
  double gather = 169, gather_kib = 67.1;
  double wave = 2000;  ///< for each further wave of clusters that split k
  double reduce = 2390, reduce_kib = 0.652;
  // The whole device
  double memory_share = 0.959;
  double reread = 1.39;             ///< the slowdown when several clusters read the same weights
  double crowding = 1.17;           ///< blocks that start early land unevenly: the share of a spare place that is taken
  double narrow_reads = 1.04;       ///< slowdown of memory for many blocks that each read little
  double cold_activations = 0.589;  ///< the share that comes from memory
  double stream_kib = 21.6;
  double huddled_streams = 1.11;  ///< the slowdown in large clusters, whose blocks share one path to memory
  double l2_kib = 0.0917;
  double power_cycle = 0.398, power_l2_kib = 0.0102, power_shared_kib = 1.07;
};

/// In nanoseconds, for a choice with no open setting.
double estimate(const Choice& choice, const Shape& shape, const Rates& rates = {});

}  // namespace tilewright::hopper
