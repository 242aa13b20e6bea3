// What the cost models share: joining limits, finding the cheapest configuration, and remembering the answer.
#pragma once

#include <cmath>
#include <cstdint>
#include <limits>
#include <unordered_map>
#include <vector>

namespace tilewright {

inline constexpr double kKib = 1024;

/// Products of extents can overflow as integers.
inline double real(int64_t value) { return static_cast<double>(value); }

/// A device that does not tell its bandwidth is taken to have an H100's for each processor. Both are bytes a second.
inline double bandwidth_or_guess(double bandwidth, int processors) {
  return bandwidth > 0 ? bandwidth : 25e9 * processors;
}

/// Limits that are close to each other cost more than the largest alone.
inline double soft_maximum(std::initializer_list<double> limits) {
  double sum = 0;
  for (const double limit : limits) {
    const double fourth_power = limit * limit * limit * limit;
    sum += fourth_power * fourth_power;
  }
  return std::sqrt(std::sqrt(std::sqrt(sum)));
}

/// Groups of rows differ in size, so a cost is averaged over sizes around their mean.
template <class Cost>
double mean_over_group_sizes(int64_t mean_rows, Cost cost) {
  double sum = 0;
  for (const int tenths : {7, 10, 13}) sum += cost(((mean_rows * tenths) + 9) / 10);
  return sum / 3;
}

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

/// Gives `Search(key)`, which must be a pure function, and keeps the answers.
template <auto Search, class Key>
class Memo {
 public:
  auto operator()(const Key& key) {
    if (const auto found = known_.find(key); found != known_.end()) return found->second;
    if (known_.size() == kMostKept) known_.clear();
    return known_.emplace(key, Search(key)).first->second;
  }

 private:
  static constexpr size_t kMostKept = 1 << 14;
  std::unordered_map<Key, std::invoke_result_t<decltype(Search), Key>, typename Key::Hash> known_;
};

/// A model calls few shapes many times, and each thread keeps its own answers, so that it takes no lock.
template <auto Search, class Key>
auto memoized(const Key& key) {
  thread_local Memo<Search, Key> memo;
  return memo(key);
}

}  // namespace tilewright
