// Whether TMA can address a problem, and the summary of it that planning works from.
#pragma once

#include <array>
#include <string_view>

#include "core/route.hpp"

namespace tilewright::hopper {

inline constexpr int kMaxCluster = 8;

/// For each size, how many clusters run at once if a block fills a multiprocessor. Chips of one model may differ.
using ClusterCounts = std::array<int, kMaxCluster + 1>;

/// Everything that a plan depends on. It holds no address, so it can key a cache.
struct ProblemKey {
  int64_t batch = 1, m = 0, n = 0;
  int64_t taps = 1, tap_k = 0;  ///< k is their product
  DType type = DType::bf16;
  WeightFormat format = WeightFormat::fp8;
  bool packed = false;
  bool conv = false;
  bool promotes = false;
  bool a_transposed = false, w_transposed = false;
  bool a_straddles = false, w_straddles = false;  ///< rows do not start at cache lines, which doubles the requests
  bool gated = false;
  bool must_defer = false;  ///< gate and up rows cannot meet in one thread, so a second kernel finishes the sums
  bool can_defer = true;
  bool activates = false, adds_residual = false;
  bool long_activation = false;  ///< the epilogue must loop over chunks for it
  bool tma_output = true;
  bool batch_invariant = false;
  int out_bytes = 2;
  int processors = 0, shared_bytes = 0;
  ClusterCounts clusters{};
  double memory_bandwidth = 0;

  [[nodiscard]] bool plain_epilogue() const { return !long_activation && !adds_residual; }
  bool operator==(const ProblemKey&) const = default;
};

/// Why the Hopper body cannot run the problem; empty if it can.
std::string_view refusal_of(const GemmProblem& problem, const DeviceFacts& device);

ProblemKey shape_of(const GemmProblem& problem, const DeviceFacts& device, const ClusterCounts& clusters);

/// Whether TMA can address a matrix whose columns are dense.
bool tma_addresses(const MatrixRef& matrix, int64_t batch, int64_t rows);

}  // namespace tilewright::hopper
