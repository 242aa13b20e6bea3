// A stable counting sort of pairs by expert, with no atomics. Each chunk of pairs has counters of its own.
#pragma once

#include "kernels/experts/params.hpp"

namespace tilewright {

/// A scan over experts is cut into this many spans at most. Each reads all that precede it, so the work stays linear.
TW_CONSTANT int32_t kMostScanSpans = 1024;

/// The whole sort in one job, for few pairs: each pair, and each offset, counts the pairs that come before it.
struct SortFewPairs {
  SortByExpertProblem sort;

  TW_STATIC int kMostPairs = 128;

  [[nodiscard]] TW_FN int64_t count() const { return sort.routing.pairs() + sort.routing.experts + 1; }

  TW_FN void operator()(int64_t index) const {
    const int32_t pair = static_cast<int32_t>(index) - (sort.routing.experts + 1);
    const int32_t own = pair < 0 ? static_cast<int32_t>(index) : sort.routing.expert(pair);
    int32_t before = 0;
    for (int32_t other = 0; other < sort.routing.pairs(); ++other) {
      const int32_t expert = sort.routing.expert(other);
      before += expert >= 0 && (expert < own || (expert == own && other < pair)) ? 1 : 0;
    }
    if (pair < 0) {
      sort.offsets[own] = before;
    } else {
      sort.positions[pair] = own < 0 ? -1 : before;
      if (own >= 0) sort.sources[before] = pair / sort.routing.slots;
    }
  }
};

struct ChunkedSort {
  SortByExpertProblem sort;
  TW_GLOBAL int32_t* counters;  ///< This is (chunks + 1, experts). The last row has the totals.

  /// A chunk is no shorter than its row of counters, so there are at most pairs + 2 * experts counters.
  [[nodiscard]] TW_FN int32_t chunk_pairs() const { return greater(sort.routing.experts, 64); }
  [[nodiscard]] TW_FN int32_t chunks() const { return ceil_div(sort.routing.pairs(), chunk_pairs()); }
  [[nodiscard]] TW_FN TW_GLOBAL int32_t* row(int32_t chunk) const {
    return counters + (int64_t{chunk} * sort.routing.experts);
  }
};

/// Fills the counters, and makes each pair's position its rank among its chunk's pairs of the same expert. Each of
/// those is counted by a thread of its own, so no load waits for a store.
struct CountPairs {
  ChunkedSort state;

  [[nodiscard]] TW_FN int32_t counters() const { return state.chunks() * state.sort.routing.experts; }
  [[nodiscard]] TW_FN int64_t count() const { return int64_t{counters()} + state.sort.routing.pairs(); }

  [[nodiscard]] TW_FN int32_t count_in(int32_t first, int32_t end, int32_t expert) const {
    int32_t found = 0;
    for (int32_t pair = first; pair < end; ++pair) found += state.sort.routing.expert(pair) == expert ? 1 : 0;
    return found;
  }

  TW_FN void operator()(int64_t index) const {
    const int32_t experts = state.sort.routing.experts;
    if (index < counters()) {
      const int32_t first = static_cast<int32_t>(index) / experts * state.chunk_pairs();
      const int32_t end = lesser(first + state.chunk_pairs(), state.sort.routing.pairs());
      state.counters[index] = count_in(first, end, static_cast<int32_t>(index) % experts);
      return;
    }
    const auto pair = static_cast<int32_t>(index - counters());
    const int32_t expert = state.sort.routing.expert(pair);
    state.sort.positions[pair] = expert < 0 ? -1 : count_in(pair - (pair % state.chunk_pairs()), pair, expert);
  }
};

/// Replaces each of an expert's counters by the sum of those before it.
struct ScanChunks {
  ChunkedSort state;

  /// This many counters are loaded before any is stored, so that their latencies overlap.
  TW_STATIC int kRun = 8;

  [[nodiscard]] TW_FN int64_t count() const { return state.sort.routing.experts; }

  TW_FN void operator()(int64_t expert) const {
    const int32_t chunks = state.chunks();
    int32_t sum = 0;
    for (int32_t first = 0; first < chunks; first += kRun) {
      int32_t counts[kRun];
      TW_UNROLL
      for (int i = 0; i < kRun; ++i) counts[i] = first + i < chunks ? state.row(first + i)[expert] : 0;
      TW_UNROLL
      for (int i = 0; i < kRun; ++i) {
        if (first + i < chunks) state.row(first + i)[expert] = sum;
        sum += counts[i];
      }
    }
    state.row(chunks)[expert] = sum;
  }
};

/// Writes a span of the offsets, from the experts' totals.
struct ScanExperts {
  ChunkedSort state;

  [[nodiscard]] TW_FN int32_t span() const { return ceil_div(state.sort.routing.experts + 1, kMostScanSpans); }
  [[nodiscard]] TW_FN int64_t count() const { return ceil_div(state.sort.routing.experts + 1, span()); }

  TW_FN void operator()(int64_t index) const {
    const TW_GLOBAL int32_t* const totals = state.row(state.chunks());
    const int32_t experts = state.sort.routing.experts;
    const int32_t first = static_cast<int32_t>(index) * span();
    int32_t sum = 0;
    for (int32_t expert = 0; expert < first; ++expert) sum += totals[expert];
    for (int32_t expert = first; expert < lesser(first + span(), experts + 1); ++expert) {
      state.sort.offsets[expert] = sum;
      if (expert < experts) sum += totals[expert];
    }
  }
};

/// Turns a pair's rank into its row.
struct PlacePairs {
  ChunkedSort state;

  [[nodiscard]] TW_FN int64_t count() const { return state.sort.routing.pairs(); }

  TW_FN void operator()(int64_t index) const {
    const auto pair = static_cast<int32_t>(index);
    const int32_t expert = state.sort.routing.expert(pair);
    if (expert < 0) return;
    const int32_t row =
        state.sort.offsets[expert] + state.row(pair / state.chunk_pairs())[expert] + state.sort.positions[pair];
    state.sort.positions[pair] = row;
    state.sort.sources[row] = pair / state.sort.routing.slots;
  }
};

}  // namespace tilewright
