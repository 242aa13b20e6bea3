// The cost model: how long a choice should take.
#pragma once

#include "cuda/gemm/sm90/host/kernel_config.hpp"

namespace tilewright::hopper {

/// The model's constants, fitted to timings of several candidates on assorted shapes. Times are in nanoseconds.
struct Rates {
  // One step
  double cycle = 0.645;
  double shared_kib = 3.79;
  double request = 1.25;                          ///< for 128 bytes, by one multiprocessor
  double straddling = 1.45;                       ///< requests for a row that crosses a cache line
  double gathering = 1.16;                        ///< and for a pixel
  double decode_byte = 101, decode_nibble = 102;  ///< for a block of 64 x 64 weights
  double decode_overlap = 0.305;                  ///< the share of the shorter of decoding and multiplying that shows
  double promotion = 0.203;                       ///< the share of time and power that it adds
  double lone_step = 69.3;                        ///< a block's least time for a step
  double lone_promotion = 86.9;                   ///< and what adding its products takes more
  double lone_multiply = 1.42;                    ///< slowdown of a lone consumer with one row block
  double pingpong = 0.986;
  double operand_kib = 1.71;                          ///< that wgmma reads, which is the limit for narrow tiles
  double third_consumer = 1.04, second_block = 1.02;  ///< slowdowns of tiles of 192 and 256 rows
  double lone_decode = 1.21;                          ///< slowdown of a consumer with no other to fill its gaps
  double latency = 1300;                              ///< of a stage
  double cold_request = 0.952;   ///< more requests, for the operand that is most of what comes from memory
  double ragged_cluster = 1.03;  ///< slowdown where clusters share tiles that are mostly past the edge
  // One tile
  double tile = 903;
  double store = 36.6;                        ///< for 1,024 sums
  double chunk = 18.3;                        ///< and for each chunk, where the epilogue loops over them
  double activation = 52.1, residual = 1080;  ///< for 1,024 sums, and for a chunk
  double narrow_store = 23.7;                 ///< for 1,024 sums that leave in rows of 32 bytes
  double straddling_store = 16.5;             ///< the same, in other tiles that do not end at a cache line
  double hidden_narrow = 0.561;               ///< the share of these two that shows with ping-pong
  double hidden_store = 0.0626;               ///< and of the rest, when another consumer multiplies meanwhile
  // One launch
  double cold_start = 807;  ///< if the block cannot start beside the previous kernel's
  double cluster = 563, large_cluster = 394;
  double gather = 129, gather_kib = 65.4;
  double wave = 1880;  ///< for each further wave of clusters that split k
  double reduce = 2280, reduce_kib = 0.661;
  // The whole device
  double memory_share = 0.953;
  double reread = 1.41;        ///< the slowdown when several clusters read the same weights
  double crowding = 0.668;     ///< blocks that start early land unevenly: the share of a spare place that is taken
  double pairing = 1.06;       ///< slowdown of memory where they nearly fill the device, and some therefore pair up
  double narrow_reads = 1.07;  ///< slowdown of memory for many blocks that each read little
  double cold_activations = 0.602;  ///< the share of them that comes from memory
  double stream_kib = 21;
  double huddled_streams = 1.1;  ///< the slowdown in large clusters, whose blocks share one path to memory
  double l2_kib = 0.0903;
  double power_cycle = 0.309, power_l2_kib = 0.0243, power_shared_kib = 1.15;
};

/// In nanoseconds, for a choice with no open setting.
double estimate(const KernelConfig& choice, const ProblemKey& shape, const Rates& rates = {});

}  // namespace tilewright::hopper
