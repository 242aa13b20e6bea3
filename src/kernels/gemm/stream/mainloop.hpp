// A wave's share of the `stream` body: its weight rows times the block's tokens, over its turns along k.
//
// A turn is two k-tiles, whose loads all start before any is used. A ring that refilled one k-tile at a time would keep
// only that one in flight, because ptxas gives all loads that cross a loop's end one scoreboard.
#pragma once

#include "kernels/gemm/stream/loaders.hpp"

namespace tilewright::stream {

template <class Parts>
class Mainloop {
  using Op = typename Parts::Op;
  using WLoader = typename Parts::WLoader;
  TW_STATIC int kFragments = Parts::kFragments, kSteps = WLoader::kSteps;
  TW_STATIC int kTokenTiles = Parts::kTokens / Op::kTokens;
  TW_STATIC int kTileK = kSteps * kStep, kTurnK = kTurnTiles * kTileK;
  using Accumulators = Array<Array<Array<float, 4>, kTokenTiles>, kFragments>;
  using WeightTile = Array<typename WLoader::Tile, kFragments>;
  using Turn = Array<WeightTile, kTurnTiles>;

 public:
  TW_DEVICE Mainloop(const TW_THREAD Params& params, LaneCoord coord, int k_wave)
      : lane_(coord.lane), first_k_(k_wave * kTurnK), stride_(params.k_waves * kTurnK) {
    TW_UNROLL
    for (int i = 0; i < kFragments; ++i) weights_[i].start(params, coord, i * kFragmentRows);
  }

  TW_DEVICE void prefetch(const TW_THREAD Params& params) const { prefetch(params, first_k_); }

  /// Whole turns test no bounds. One wave then takes what is left of k.
  TW_DEVICE void run(const TW_THREAD Params& params, Rows rows) {
    TW_UNROLL
    for (int i = 0; i < kTokenTiles; ++i)
      tokens_[i].start(params, rows, i * Op::kTokens, lane_, WLoader::first_k(Op::token_quarter(lane_), 0));
    int k = first_k_;
    TW_NO_UNROLL
    for (; is_whole(params, k); k += stride_) {
      const Turn turn = load<false>(params, k);
      // This branch also keeps the compiler from moving the loads down among the MMAs.
      prefetch(params, k + stride_);
      multiply<false>(params, turn, k);
    }
    if (k < params.k) multiply<true>(params, load<true>(params, k), k);
  }

  TW_DEVICE void store(TW_SHARED float* sums) const {
    TW_UNROLL
    for (int i = 0; i < kFragments * kTokenTiles * 4; ++i) {
      const int tile = i / 4 % kTokenTiles;
      const int block = i / 4 / kTokenTiles;
      sums[(((tile * Op::kTokens) + Op::acc_token(lane_, i % 4)) * sums_pitch(kFragments)) + (block * kFragmentRows) +
           Op::acc_row(lane_, i % 4)] = acc_[block][tile][i % 4];
    }
  }

 private:
  static TW_DEVICE bool is_whole(const TW_THREAD Params& params, int k) { return k <= params.k - kTurnK; }

  TW_DEVICE void prefetch(const TW_THREAD Params& params, int k) const {
    if (!params.prefetches || !is_whole(params, k)) return;
    TW_UNROLL
    for (int i = 0; i < kTurnTiles * kFragments; ++i)
      weights_[i % kFragments].prefetch(params, k, i / kFragments * kTileK);
  }

  template <bool Bounded>
  [[nodiscard]] TW_DEVICE Turn load(const TW_THREAD Params& params, int k) const {
    Turn turn{};
    TW_UNROLL
    for (int i = 0; i < kTurnTiles * kFragments; ++i) {
      const int ahead = i / kFragments * kTileK;
      if (!Bounded || k + ahead < params.k)
        turn[i / kFragments][i % kFragments] = weights_[i % kFragments].template load<Bounded>(params, k, ahead);
    }
    return turn;
  }

  template <bool Bounded>
  TW_DEVICE void multiply(const TW_THREAD Params& params, const TW_THREAD Turn& turn, int k) {
    constexpr int kStepsPerScale = WLoader::kStepsPerScale;
    Accumulators partial{};
    TW_UNROLL
    for (int index = 0; index < kTurnTiles * kSteps; ++index) {
      const int step = index % kSteps;
      Array<typename TokenLoader<Op>::Chunks, kTokenTiles> x;
      TW_UNROLL
      for (int j = 0; j < kTokenTiles; ++j)
        x[j] = tokens_[j].template load<Bounded>(params, k, (index / kSteps * kTileK) + WLoader::first_k(0, step));
      TW_UNROLL
      for (int i = 0; i < kFragments; ++i) {
        const WeightRuns<Op> runs = weights_[i].decode(turn[index / kSteps][i], step);
        TW_UNROLL
        for (int j = 0; j < kTokenTiles; ++j)
          Op::multiply(kStepsPerScale > 0 ? partial[i][j] : acc_[i][j], runs, x[j], lane_);
      }
      if constexpr (kStepsPerScale > 0) {
        if ((step + 1) % kStepsPerScale == 0) add_scaled(partial, turn[index / kSteps], step);
      }
    }
  }

  TW_DEVICE void add_scaled(TW_THREAD Accumulators& partial, const TW_THREAD WeightTile& tile, int step) {
    TW_UNROLL
    for (int i = 0; i < kFragments * 4; ++i) {
      const float scale = WLoader::scale(tile[i / 4], step, Op::acc_row(lane_, i % 4) >= 8);
      TW_UNROLL
      for (int j = 0; j < kTokenTiles; ++j) {
        acc_[i / 4][j][i % 4] = fused_multiply_add(partial[i / 4][j][i % 4], scale, acc_[i / 4][j][i % 4]);
        partial[i / 4][j][i % 4] = 0.0F;
      }
    }
  }

  Array<WLoader, kFragments> weights_;
  Array<TokenLoader<Op>, kTokenTiles> tokens_;
  Accumulators acc_{};
  int lane_, first_k_, stride_;
};

}  // namespace tilewright::stream
