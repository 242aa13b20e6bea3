#include "cuda/gemm/sm90/host/search.hpp"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <utility>

#include "cuda/gemm/sm90/host/cost_model.hpp"

namespace tilewright::hopper {
namespace {

constexpr int kBytesInFlight = 52 << 10;
constexpr int kBytesPrefetched = 64 << 10;
constexpr int kStepsPrefetched = 4;  // of operands that several blocks read

void add_if_valid(std::vector<KernelConfig>& choices, const KernelConfig& choice, const ProblemKey& shape) {
  if (why_invalid(choice, shape).empty()) choices.push_back(choice);
}

void add_splits(std::vector<KernelConfig>& choices, KernelConfig choice, const ProblemKey& shape) {
  const DerivedSizes layout(shape, choice);
  const int64_t blocks = layout.units * choice.cluster_size();
  for (const int parts : {2, 3, 4, 6, 8}) {
    choice.cluster_k = parts;
    const int size = choice.cluster_size();
    if (size > kMaxCluster) break;
    if (blocks * parts <= resident_blocks(shape, size, layout.tile.ctas_per_sm) * (size == 2 ? 2 : 1))
      add_if_valid(choices, choice, shape);
  }
  for (const int parts : {1, 2, 4}) {
    choice.cluster_k = parts;
    choice.splits = static_cast<int>(std::min(shape.processors / (blocks * parts), layout.steps / parts));
    if (choice.splits > 1) add_if_valid(choices, choice, shape);
  }
}

void add_clusters(std::vector<KernelConfig>& choices, KernelConfig choice, const DerivedSizes& alone,
                  const ProblemKey& shape) {
  for (const auto& [p, q] : {std::pair{1, 1}, {2, 1}, {1, 2}, {2, 2}, {4, 1}, {4, 2}}) {
    if (p > alone.p_units || q > alone.q_units || (p == 4 && (alone.width < 64 || shape.packed))) continue;
    choice.cluster_p = p;
    choice.cluster_q = q;
    add_if_valid(choices, choice, shape);
    if (p < 4) add_splits(choices, choice, shape);
  }
}

struct ShapeHash {
  size_t operator()(const ProblemKey& shape) const {
    uint64_t hash = 0;
    for (const int64_t term : {shape.batch, shape.m, shape.n, shape.tap_k * shape.taps})
      hash = (hash + static_cast<uint64_t>(term)) * 0x9E3779B97F4A7C15U;
    return hash;
  }
};

KernelConfig search(const ProblemKey& shape) {
  KernelConfig best;
  double least = std::numeric_limits<double>::infinity();
  for (const KernelConfig& candidate : candidates(shape)) {
    if (const double cost = estimate(completed(candidate, shape), shape); cost < least) {
      least = cost;
      best = candidate;
    }
  }
  return best;
}

}  // namespace

std::vector<KernelConfig> candidates(const ProblemKey& shape) {
  std::vector<KernelConfig> choices;
  for (int tile = 0; tile < static_cast<int>(kTiles.size()); ++tile) {
    // Of the widths that need equally many tiles, only the least is any use.
    int64_t tiles = 0;
    for (int width = kTiles[tile].narrowest(); width <= kTiles[tile].width; width += 8) {
      const KernelConfig choice{.tile = tile, .width = width};
      if (!why_invalid(choice, shape).empty()) continue;
      const DerivedSizes alone(shape, choice);
      if (std::exchange(tiles, alone.q_units) != alone.q_units) add_clusters(choices, choice, alone, shape);
    }
  }
  return choices;
}

KernelConfig completed(KernelConfig choice, const ProblemKey& shape) {
  const DerivedSizes layout(shape, choice);
  const Tile& tile = layout.tile;
  const auto fill = [](int& setting, int64_t value) {
    if (setting == kOpen) setting = static_cast<int>(value);
  };
  const int64_t blocks = layout.units * choice.cluster_size();
  // Room for one more block lets the next kernel start early, but a multiprocessor needs enough bytes in flight.
  // Behind a kernel that adds partial sums, early blocks would pair up on the multiprocessors that it leaves free.
  const int64_t needed = ceil_div(blocks, shape.processors);
  const auto leaves_enough = [&](int ctas_per_sm) {
    const int stages = layout.most_stages(shape, ctas_per_sm);
    const int64_t in_flight = std::min<int64_t>(needed, ctas_per_sm) * stages * layout.p_bytes;
    return stages >= std::max(layout.fewest_stages(choice), 3) &&
           (ctas_per_sm <= needed || in_flight >= kBytesInFlight);
  };
  int ctas_per_sm =
      static_cast<int>(std::min<int64_t>(needed + (layout.uses_workspace_split_k ? 0 : 1), tile.ctas_per_sm));
  while (ctas_per_sm > 1 && !leaves_enough(ctas_per_sm)) --ctas_per_sm;
  fill(choice.stages, layout.most_stages(shape, ctas_per_sm));
  fill(choice.blocks, resident_blocks(shape, choice.cluster_size(), ctas_per_sm));
  // Neighbouring blocks that read the same weights have their requests merged.
  const bool few_tokens = tile.swapped() && choice.cluster_q == 1 && layout.q_units <= 4;
  fill(choice.band, few_tokens ? 2 : std::max(2048 / (tile.rows * choice.cluster_p), 1));
  fill(choice.streams, (tile.swapped() ? layout.q_units : layout.p_units) == 1 && shape.batch == 1 ? 1 : 0);
  fill(choice.prefetch,
       choice.streams == 1
           ? std::min(choice.stages, kBytesPrefetched / (tile.swapped() ? layout.p_bytes : layout.q_bytes))
           : kStepsPrefetched);
  fill(choice.lead, 8);  // any later, and the next blocks are placed unevenly as these exit
  return choice;
}

/// A search takes some 200 us, and a model calls few shapes many times.
KernelConfig best_choice(const ProblemKey& shape) {
  constexpr size_t kMostKept = 1 << 14;
  thread_local std::unordered_map<ProblemKey, KernelConfig, ShapeHash> known;
  if (const auto found = known.find(shape); found != known.end()) return found->second;
  if (known.size() == kMostKept) known.clear();
  return known.emplace(shape, search(shape)).first->second;
}

}  // namespace tilewright::hopper
