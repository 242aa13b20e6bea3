#include "kernels/gemm/stream/host/config.hpp"

#include <algorithm>
#include <stdexcept>

#include "core/alignment.hpp"

namespace tilewright::gpu {
namespace {

/// Positions are 32-bit, and a block of codes is found by multiplying k by its bytes.
constexpr int64_t kLongestAxis = int64_t{1} << 24;

/// AMD counts a grid's threads in 32 bits.
constexpr double kMostBlocks = 1 << 22;

/// The order of a row's sum depends on the waves along k, so a batch-invariant call always has this many.
constexpr int kInvariantKWaves = 4;

std::string_view why_no_packed_weight(const GemmProblem& problem) {
  const PackedRef& packed = problem.packed;
  if (packed.block_scales != nullptr && problem.gated() && problem.n % gating::kPair != 0) {
    return "with block scales, it needs gate and up rows in whole runs of eight";
  }
  if (packed.layout == WeightLayout::fragments) {
    return packed.gated == problem.gated()
               ? ""
               : "it needs a weight that was packed as gated for a gated activation, and for no other";
  }
  return problem.k * info_of(packed.format).bits / 8 % kChunkBytes == 0
             ? ""
             : "it needs rows of codes in whole chunks of 16 bytes";
}

}  // namespace

std::string_view why_no_stream(const GemmProblem& problem, const DeviceFacts& device) {
  if (problem.k == 0 || problem.k % stream::kRun != 0) return "it needs K to be a positive multiple of 8";
  const double row_tiles =
      static_cast<double>(problem.batch) *
      static_cast<double>(ceil_div(problem.m, problem.has_pair_rows() ? 1 : 8) + problem.groups.count);
  if (greater(problem.n, problem.k) > kLongestAxis ||
      row_tiles * static_cast<double>(ceil_div(problem.n, stream::kFragmentRows)) > kMostBlocks) {
    return "it needs N and K of at most 2^24, and at most 2^22 tiles";
  }
  if (problem.pairs.sums_slots() && problem.pairs.routing.slots > most_stream_waves(device.kind))
    return "a block cannot have a wave for each slot";
  if (!has_vector_rows(problem.a, problem.batch, problem.a_rows()) ||
      (!problem.is_packed && !has_vector_rows(problem.w, problem.weight_batch(), problem.n))) {
    return "it needs rows that start on 16-byte boundaries";
  }
  if (!problem.is_packed) return {};
  if (device.kind == DeviceKind::hip && problem.weight_exceeds_input_type())
    return "it would round this weight beyond fp16's range";
  return why_no_packed_weight(problem);
}

bool suits_stream(const GemmProblem& problem, const DeviceFacts& device) {
  // `pingpong` overtakes it later with packed weights, which it decodes through shared memory. Metal has no `pingpong`.
  const int64_t most_rows = device.kind == DeviceKind::metal ? 32 : (problem.is_packed ? 256 : 16);
  return !problem.batch_invariant && features_of(problem).why_not_within(kStreamFeatures).empty() &&
         why_no_stream(problem, device).empty() && StreamKey(problem, device).m <= most_rows;
}

std::span<const StreamKind> stream_kinds(DeviceKind device) {
  if (device == DeviceKind::cuda) return kNvidiaStreamKinds;
  if (device == DeviceKind::hip) return kAmdStreamKinds;
  return kAppleStreamKinds;
}

StreamKey::StreamKey(const GemmProblem& problem, const DeviceFacts& facts)
    : weights(problem.batch),
      m(problem.m),
      n(problem.n),
      k(problem.k),
      sums_slots(problem.pairs.sums_slots()),
      batch_invariant(problem.batch_invariant),
      kind{.input = problem.a.dtype, .packed = problem.is_packed},
      device(facts.kind),
      processors(facts.processors),
      memory_bandwidth(facts.memory_bandwidth) {
  if (problem.is_grouped()) experts = problem.groups.count;
  if (problem.is_grouped()) weights = likely_groups(problem.m, experts);
  if (problem.has_pair_rows()) weights = problem.m;
  if (problem.is_grouped() || problem.has_pair_rows()) m = ceil_div(problem.m, weights);
  if (sums_slots) slots = problem.pairs.routing.slots;
  if (!problem.is_packed) return;
  kind.format = problem.packed.format;
  kind.short_groups = problem.packed.layout == WeightLayout::fragments && problem.packed.group_words != nullptr &&
                      problem.packed.group_span == stream::kStep;
}

std::vector<StreamConfig> candidates(const StreamKey& key) {
  const std::span kinds = stream_kinds(key.device);
  const int most = most_stream_waves(key.device) / key.slots;
  std::vector<StreamConfig> configs;
  for (int instance = 0; instance < std::ssize(kinds); ++instance) {
    StreamKind wanted = key.kind;
    wanted.tokens = kinds[instance].tokens;
    if (kinds[instance] != wanted) continue;
    for (int k_waves = 1; k_waves <= most; k_waves *= 2) {
      if (key.batch_invariant && k_waves != (key.sums_slots ? 1 : kInvariantKWaves)) continue;
      for (int row_waves = 1; row_waves * k_waves <= most && (row_waves == 1 || !key.sums_slots); row_waves *= 2) {
        // Smaller blocks would run out of a processor's places for blocks before they filled it.
        if (row_waves * k_waves < 4 && !key.sums_slots) continue;
        for (const int prefetch : {0, 1}) configs.push_back({instance, row_waves, k_waves, prefetch});
      }
    }
  }
  return configs;
}

std::string name_of(const StreamConfig& config, const StreamKey& key) {
  return std::to_string(config.kind(key).tokens) + "x" + std::to_string(config.block_rows(key)) +
         (config.k_waves > 1 ? ",k_waves=" + std::to_string(config.k_waves) : "") +
         (config.prefetch != 0 ? ",prefetch=1" : "");
}

StreamConfig find_config(std::string_view name, const StreamKey& key) {
  for (const StreamConfig& config : candidates(key)) {
    if (name_of(config, key) == name) return config;
  }
  throw std::invalid_argument("it has no such variant for this call");
}

}  // namespace tilewright::gpu
