// Searching for the cheapest of a problem's kernel configurations, and remembering the answer.
#pragma once

#include <limits>
#include <unordered_map>
#include <vector>

namespace tilewright::cuda {

/// `candidates` must not be empty. The first of equals wins.
template <class Config, class Cost>
Config cheapest(const std::vector<Config>& candidates, Cost cost) {
  const Config* best = &candidates.front();
  double least = std::numeric_limits<double>::infinity();
  for (const Config& candidate : candidates) {
    if (const double estimate = cost(candidate); estimate < least) {
      least = estimate;
      best = &candidate;
    }
  }
  return *best;
}

/// Returns `Search(key)`, which must be a pure function. A model calls few shapes many times, and each thread keeps its
/// own answers, so that it takes no lock.
template <auto Search, class Key>
auto memoized(const Key& key) {
  constexpr size_t kMostKept = 1 << 14;
  thread_local std::unordered_map<Key, decltype(Search(key)), typename Key::Hash> known;
  if (const auto found = known.find(key); found != known.end()) return found->second;
  if (known.size() == kMostKept) known.clear();
  return known.emplace(key, Search(key)).first->second;
}

}  // namespace tilewright::cuda
