// What the `indexed` kernel's planner knows of a problem, and the ways in which it can run it.
#pragma once

#include <string>
#include <vector>

#include "core/convolution.hpp"
#include "core/route.hpp"
#include "cuda/gemm/indexed/params.hpp"

namespace tilewright::cuda::indexed {

/// How the other routes would run the problem.
struct OtherRoutes {
  enum class Kernel : uint8_t { tuned, gemv, few_channels, depthwise, untuned };

  Kernel kernel = Kernel::tuned;
  int64_t launches = 1;  ///< They take the outer batch, or the phases, one by one.
  int64_t copies = 0;
  double copied_bytes = 0;
  bool has_aligned_output = true, splits_f32 = false;
};

/// The problem must be within the kernel's limits.
struct Key {
  Key(const GemmProblem& problem, const DeviceFacts& device);
  Key(const Convolution& conv, const DeviceFacts& device);

  Params params;
  int64_t batches;         ///< This counts the outer batch and the phases too.
  int64_t channels;        ///< This is the k of one tap.
  int64_t input_elements;  ///< What the batch shares, or what several taps read, counts once.
  bool can_split = false;
  bool batch_invariant;
  OtherRoutes others;
  int processors;
  double memory_bandwidth;
};

struct Config {
  int tile = 0;  ///< This is an index into kTiles.
  int splits = 1;
};

std::vector<Config> candidates(const Key& key);

/// A name is like "32x32x128" or "16x16x128,splits=12".
std::string name_of(const Config& config);

/// Throws std::invalid_argument unless it is one of the candidates.
Config find_config(std::string_view name, const Key& key);

int64_t count_blocks(const Config& config, const Key& key);

}  // namespace tilewright::cuda::indexed
