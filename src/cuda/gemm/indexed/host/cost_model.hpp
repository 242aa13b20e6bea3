// The `indexed` kernel's cost model, and a rougher one of the fastest other route, with the copies that it makes. They
// are fitted together on an H100. Other cards get the same constants, with their own multiprocessors and bandwidth.
#pragma once

#include <optional>

#include "cuda/gemm/indexed/host/config.hpp"
#include "kernels/gemm/host/correction.hpp"

namespace tilewright::cuda::indexed {

// Each has the round guess from which the fit starts. Names that end in _ns are nanoseconds, and the others are
// factors.
// clang-format off
#define TW_FOR_EACH_INDEXED_CONSTANT(X)                                                                                \
  /* A multiprocessor takes these for a block. Each is for one warp, or for one instruction of a warp. */              \
  X(load_ns, 2)                                                                                                        \
  X(line_ns, 0.5)                /* This is for each further cache line that a load touches. */                        \
  X(split_ns, 2)                 /* This is for each further part of fp32. */                                          \
  X(mma_ns, 1)                                                                                                         \
  X(store_ns, 2)                                                                                                       \
  X(warp_ns, 30)                                                                                                       \
  X(axis_ns, 10)                 /* Each axis of an image adds this to the last. */                                    \
  /* A block takes at least these. Those for loads and stores count one thread's. */                                   \
  X(k_tile_ns, 300)                                                                                                    \
  X(k_tile_axis_ns, 50)                                                                                                \
  X(thread_load_ns, 10)                                                                                                \
  X(thread_split_ns, 10)                                                                                               \
  X(thread_store_ns, 30)                                                                                               \
  /* These are for the whole launch. */                                                                                \
  X(launch_ns, 1200)                                                                                                   \
  X(reduce_ns, 2000)                                                                                                   \
  X(partial_kib_ns, 0.3)                                                                                               \
  X(dram_efficiency, 0.7)                                                                                              \
  /* These are the other routes'. A tile is 128 x 128, and a step 128 bytes of k. */                                   \
  X(other_launch_ns, 2000)                                                                                             \
  X(thin_launch_ns, 1500)        /* The kernel for few channels takes this more, and this for each 64 k. */            \
  X(thin_k_ns, 500)                                                                                                    \
  X(other_steps_ns, 200)         /* This is for the square root of the steps, since deep products split k. */          \
  X(other_tile_ns, 1000)                                                                                               \
  X(other_step_ns, 400)                                                                                                \
  X(narrow_tile, 0.4)            /* A tile with one row or column takes this share. */                                 \
  X(im2col_step, 1.3)                                                                                                  \
  X(thin_step, 2)                /* The kernel for few channels takes this many steps for each 64 k. */                \
  X(depthwise_launch_ns, 1500)   /* Narrow groups take this, this for the square root of k, and this for an FMA. */    \
  X(depthwise_tap_ns, 500)                                                                                             \
  X(depthwise_fma_ns, 0.01)                                                                                            \
  X(untuned_fma_ns, 0.03)        /* Other narrow groups have no tuned kernel. */                                       \
  X(f32_step, 3)                                                                                                       \
  X(gemv_step, 0.3)                                                                                                    \
  X(split_operand_ns, 2000)                                                                                            \
  X(other_dram_efficiency, 0.9)                                                                                        \
  X(unaligned_kib_ns, 1)         /* An output that is not aligned takes this more. */                                  \
  X(copy_ns, 2000)                                                                                                     \
  X(copy_kib_ns, 1)
// clang-format on

struct CostConstants {
#define TW_MEMBER(name, guess) double name;
  TW_FOR_EACH_INDEXED_CONSTANT(TW_MEMBER)
#undef TW_MEMBER
};

inline constexpr size_t kCostFeatures = 36;

/// With no configuration, these two are for the other routes. The fit tries other constants.
Analysis<kCostFeatures> analyse(const std::optional<Config>& config, const Key& key, const CostConstants& constants);

/// Returns nanoseconds.
double estimate(const std::optional<Config>& config, const Key& key);

Config best_config(const Key& key);
bool beats_other_routes(const Key& key);

}  // namespace tilewright::cuda::indexed
