// The cost model, which estimates how long a configuration takes. Its constants are fitted to rank a problem's
// configurations, and are not figures of the hardware. tuning/fit.py writes their values to fitted_constants.hpp.
#pragma once

#include "cuda/gemm/sm90/host/kernel_config.hpp"
#include "kernels/gemm/host/correction.hpp"
#include "kernels/gemm/host/search.hpp"
#include "kernels/gemm/stream/host/config.hpp"

namespace tilewright::cuda::sm90 {

// Each has the round guess from which the fit starts. Names that end in _ns are nanoseconds, and the others are
// factors.
// clang-format off
#define TW_FOR_EACH_COST_CONSTANT(X)                                                                                   \
  /* These limit one k-tile of one CTA. */                                                                             \
  X(mma_cycle_ns, 0.6)           /* The tensor cores take this for a cycle. */                                         \
  X(smem_kib_ns, 4)              /* Shared memory takes this for each KiB that is written or read. */                  \
  X(operand_kib_ns, 2)           /* wgmma takes this to read a KiB, which is the limit for narrow tiles. */            \
  X(request_ns, 1)               /* A multiprocessor takes this to request 128 bytes. */                               \
  X(straddling_requests, 1.5)    /* A row that crosses a cache line takes this many requests. */                       \
  X(short_lines, 1.5)            /* So does a transposed line that ends within its box. */                             \
  X(cold_requests, 0.5)          /* The operand that is most of what comes from memory takes this share more. */       \
  X(dequant_ns, 80)              /* A block of 64 x 64 packed weights takes this to decode. */                         \
  X(dequant_column_ns, 0.3)      /* It takes this more for each token that it multiplies. */                           \
  X(wide_dequant_ns, 50)         /* A k-tile of a wide packed tile takes this more for its barriers. */                \
  X(unit_change_ns, 5)           /* Changing the unit of 1,024 accumulators takes this. */                             \
  X(block_scales_share, 0.1)     /* Block scales add this share of time, unless three consumers hide it. */            \
  X(swapped_scales_share, 0.1)   /* Scales along N add this share more for each MMA tile. */                           \
  X(k_tile_ns, 100)              /* A CTA takes at least this for a k-tile. */                                         \
  X(promotion_ns, 100)           /* Promotion adds this to that least time. */                                         \
  X(load_latency_ns, 1000)       /* The stages in flight must cover this. */                                           \
  X(one_warpgroup_mma, 1)        /* These slow a consumer that has no other to fill its gaps. */                       \
  X(one_warpgroup_dequant, 1)                                                                                          \
  X(bf16x6_mma, 3)               /* Split fp32 takes the tensor cores this many times as long as TF32. */              \
  X(split_k_tile_ns, 200)        /* A consumer takes this to split A, and starts its MMAs only then. */                \
  X(pingpong, 1)                 /* This scales the mainloop and the power of ping-pong tiles. */                      \
  X(two_mma_tiles, 1)            /* This scales the mainloop of dense tiles with 256 rows. */                          \
  X(crowded_clusters, 1.2)       /* Clusters of three share multiprocessors although others are free. */               \
  X(grouped_drift, 1.1)          /* Partial tiles put CTAs out of step, and they then share less in L2. */             \
  X(drift_k_tiles, 16)           /* Tiles with this many k-tiles have half of that drift. */                           \
  X(grouped_cluster, 1.05)       /* This scales a grouped cluster, whose CTAs wait for each other's partial tiles. */  \
  /* These make up an epilogue. Those for outputs count them in units of 1,024. */                                     \
  X(epilogue_ns, 1000)                                                                                                 \
  X(store_ns, 30)                                                                                                      \
  X(subtile_ns, 20)              /* This is added for each subtile where the epilogue loops over them. */              \
  X(activation_ns, 50)                                                                                                 \
  X(residual_ns, 1000)           /* This is for each subtile of each consumer of a tile. */                            \
  X(narrow_store_ns, 20)         /* Swapped tiles store rows of only 32 bytes. */                                      \
  X(straddling_store_ns, 20)     /* Other tiles may not end at a cache line. */                                        \
  X(narrow_store_exposed, 0.5)   /* Ping-pong hides all but this share of those two. */                                \
  X(unaligned_store_ns, 100)     /* They are slow to store fp32 rows that are not whole chunks. */                     \
  X(grouped_store_ns, 50)        /* Grouped ping-pong tiles take this more, which shows where k is short. */           \
  X(grouped_store_k_tiles, 16)   /* This many k-tiles hide half of it. */                                              \
  X(pingpong_exposed, 0.1)       /* This takes the place of the next for ping-pong tiles. */                           \
  X(epilogue_exposed, 0.1)       /* Another consumer's mainloop hides all but this share of the rest. */               \
  /* These are paid once in a launch. */                                                                               \
  X(cold_start_ns, 1000)         /* The CTA cannot start beside the previous kernel's. */                              \
  X(round_input_ns, 2000)        /* Rounding x takes this, and this for each 1,024 elements. */                        \
  X(round_input_kib_ns, 1)                                                                                             \
  X(split_operand_ns, 2000)      /* The same two are for splitting B. */                                               \
  X(split_operand_kib_ns, 4)                                                                                           \
  X(list_tiles_ns, 2000)         /* A grouped product first lists its tiles. */                                        \
  X(cluster_ns, 500)                                                                                                   \
  X(large_cluster_ns, 500)       /* The cluster has more than two CTAs. */                                             \
  X(cluster_reduce_kib_ns, 50)                                                                                         \
  X(cluster_wave_ns, 2000)       /* Clusters that split k are not persistent, so each further wave starts afresh. */   \
  X(workspace_reduce_ns, 2000)                                                                                         \
  X(workspace_kib_ns, 0.5)                                                                                             \
  /* These limit the whole device. */                                                                                  \
  X(dram_efficiency, 0.9)                                                                                              \
  X(grouped_dram, 1.1)           /* This slows memory for groups, whose CTAs start cold and end unevenly. */           \
  X(reread_weights, 1)           /* This slows memory where several clusters read the same weights. */                 \
  X(split_packed_dram, 1)        /* This slows memory where a cluster splits the k of 8-bit packed weights. */         \
  X(narrow_reads, 1)             /* This slows memory for each further CTA on a multiprocessor. */                     \
  X(l2_mib, 30)                  /* If the pixels in flight exceed this, some taps read them from memory again. */     \
  X(reread_pixels, 0.5)          /* At most this share of the taps do. */                                              \
  X(cold_activations, 0.5)       /* This share of the activations comes from memory. */                                \
  X(sm_dram_kib_ns, 20)          /* One multiprocessor can draw only so much from memory. */                           \
  X(large_cluster_dram, 1)       /* This slows that in clusters of more than four, which share one path. */            \
  X(l2_kib_ns, 0.1)                                                                                                    \
  X(power_cycle_ns, 0.3)         /* At the power limit, MMA cycles and bytes moved cost this wherever they happen. */  \
  X(power_smem_kib_ns, 1)                                                                                              \
  X(power_request_ns, 0.2)
// clang-format on

/// `stream` competes with this kernel where each weight has few rows. It does for small packed products too, in which
/// its many warps decode sooner than a few consumers do.
inline bool stream_competes(const GemmProblem& problem, const DeviceFacts& device) {
  constexpr int64_t kFewRows = 32;
  constexpr double kFewProducts = 1 << 27;
  const bool is_small =
      problem.is_packed && !problem.is_grouped() && real(problem.m) * real(problem.n) * real(problem.k) < kFewProducts;
  return (is_small || gpu::StreamKey(problem, device).m <= kFewRows) && gpu::suits_stream(problem, device);
}

struct CostConstants {
#define TW_MEMBER(name, guess) double name;
  TW_FOR_EACH_COST_CONSTANT(TW_MEMBER)
#undef TW_MEMBER
};

/// Returns nanoseconds. The configuration must have no open setting. An estimate that no correction could bring below
/// `bound` is left without one.
double estimate(const KernelConfig& config, const ProblemKey& key, double bound = HUGE_VAL);

inline constexpr size_t kCostFeatures = 61;

/// The estimate before its correction. The fit tries other constants.
Analysis<kCostFeatures> analyse(const KernelConfig& config, const ProblemKey& key, const CostConstants& constants);

}  // namespace tilewright::cuda::sm90
