// The problems that the `stream` body takes, and the ways of running one.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/route.hpp"
#include "kernels/gemm/stream/host/catalogue.hpp"

namespace tilewright::gpu {

inline constexpr Features kStreamFeatures =
    kDenseProducts | kPackedProducts | kStockEpilogue | Features{Feature::half_inputs,       Feature::zero_points,
                                                                 Feature::weight_beyond_f16, Feature::grouped_rows,
                                                                 Feature::gathered_rows,     Feature::pair_rows};

/// Why the body cannot run a problem that has only those features. It is empty if the body can.
std::string_view why_no_stream(const GemmProblem& problem, const DeviceFacts& device);

/// Whether the body can run the problem, and each weight meets so few rows that it beats the other portable bodies. A
/// batch-invariant call cannot choose by their number.
bool suits_stream(const GemmProblem& problem, const DeviceFacts& device);

/// The list that a device's `instance` numbers index.
std::span<const StreamKind> stream_kinds(DeviceKind device);

/// Everything about a problem and its device that a plan depends on. It holds no address, so it can key a cache.
struct StreamKey {
  int64_t weights = 1;  ///< This many weights are likely to be read: batch entries, experts in use, or pairs.
  int64_t m = 0;        ///< Each meets this many rows, on average.
  int64_t n = 0, k = 0;
  int experts = 0;  ///< It is 0 unless the rows lie in groups.
  int slots = 1;    ///< A block sums this many of the weights' products.
  bool sums_slots = false;
  bool batch_invariant = false;
  StreamKind kind;  ///< Its number of tokens means nothing.
  DeviceKind device = DeviceKind::cuda;
  int processors = 0;
  double memory_bandwidth = 0;

  StreamKey(const GemmProblem& problem, const DeviceFacts& facts);
  bool operator==(const StreamKey&) const = default;

  struct Hash {
    size_t operator()(const StreamKey& key) const {
      return (((((key.weights * 31) + key.m) * 8191) + key.n) * 131071) + key.k;
    }
  };
};

struct StreamConfig {
  int instance = 0;
  int row_waves = 1, k_waves = 1;
  int prefetch = 0;

  [[nodiscard]] const StreamKind& kind(const StreamKey& key) const { return stream_kinds(key.device)[instance]; }
  [[nodiscard]] int waves(const StreamKey& key) const { return row_waves * k_waves * key.slots; }
  [[nodiscard]] int block_rows(const StreamKey& key) const {
    return row_waves * kind(key).fragments() * stream::kFragmentRows;
  }
};

std::vector<StreamConfig> candidates(const StreamKey& key);

/// The form is "<tokens>x<weight rows>[,k_waves=<count>][,prefetch=1]".
std::string name_of(const StreamConfig& config, const StreamKey& key);

/// Throws std::invalid_argument unless the name is a candidate's.
StreamConfig find_config(std::string_view name, const StreamKey& key);

}  // namespace tilewright::gpu
