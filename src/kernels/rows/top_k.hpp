// The `ranks` kernel of softmax_top_k, for every GPU. Each thread counts the logits that come before its own. That
// sorts a row in one step, where choosing the largest k times would take k reductions, one after another.
#pragma once

#include "kernels/rows/teams.hpp"

namespace tilewright::rows {

/// A thread ranks up to this many logits. It is also how many keys are compared at a time.
TW_CONSTANT int kRanked = 4;
TW_CONSTANT int kMostLogits = kRanked * kThreads;

struct TopKParams {
  MatrixRef logits, weights, ids;
  Teams teams;
  int32_t cols, k;
  bool renormalize;
};

struct TopKScratch {
  Sums sums;
  uint32_t keys[kMostLogits];
  float sorted[kMostLogits];
};

/// Keys are padded with zeros, which are below every logit's, to a multiple of kRanked.
TW_DEVICE int rank_of(const TW_SHARED uint32_t* keys, int col, int cols) {
  const uint32_t own = keys[col];
  const int own_group = col & -kRanked;
  int rank = 0;
  for (int group = 0; group < cols; group += kRanked) {
    const uint32_t least = group < own_group ? own : own + 1;  // An equal key comes first if its column does.
    TW_UNROLL
    for (int i = 0; i < kRanked; ++i) rank += keys[group + i] >= least ? 1 : 0;
  }
  TW_UNROLL
  for (int i = 0; i < kRanked - 1; ++i) rank += own_group + i < col && keys[own_group + i] == own ? 1 : 0;
  return rank;
}

template <class Gpu>
TW_DEVICE void top_k(const TW_THREAD TopKParams& params, ThreadId id, TW_SHARED TopKScratch* scratch) {
  const Member member = member_of(params.teams, id);
  const int first = (static_cast<int>(id.local) - member.place) * kRanked;
  TW_SHARED uint32_t* const keys = scratch->keys + first;
  TW_SHARED float* const sorted = scratch->sorted + first;
  const int cols = member.has_row ? params.cols : 0;
  const int k = member.has_row ? params.k : 0;
  Gpu::pdl_wait();

  TW_NO_UNROLL
  for (int col = member.place; col < round_up(cols, kRanked); col += member.threads) {
    keys[col] = col < cols ? key_of(load(row_of(params.logits, 0, member.row), col)) : 0;
  }
  Gpu::barrier();
  TW_NO_UNROLL
  for (int col = member.place; col < cols; col += member.threads) {
    const int rank = rank_of(keys, col, cols);
    sorted[rank] = logit_of(keys[col]);
    if (rank < k) store_id(row_of(params.ids, 0, member.row), rank, col);
  }
  Gpu::barrier();
  float total = 0;
  TW_NO_UNROLL
  for (int rank = member.place; rank < (params.renormalize ? k : cols); rank += member.threads) {
    total += softmax_term(sorted[rank], sorted[0]);
  }
  total = sum_of_team<Gpu>(total, id, member.threads, &scratch->sums);
  TW_NO_UNROLL
  for (int rank = member.place; rank < k; rank += member.threads) {
    store(row_of(params.weights, 0, member.row), rank, softmax_term(sorted[rank], sorted[0]) / total);
  }
}

}  // namespace tilewright::rows
