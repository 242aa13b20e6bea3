// The `stream` GEMM body, for a few tokens. The weights take the MMA's wide side, and go from memory straight to
// registers. Waves take turns along k, and meet only at the end, to add their sums in a fixed order.
//
// A turn is several k-tiles, whose loads all start before any is used. A ring that refilled one k-tile at a time would
// keep only that one in flight, because ptxas gives all loads that cross a loop's end one scoreboard.
#pragma once

#include "kernels/gemm/stream/loaders.hpp"

namespace tilewright::stream {

/// A wave multiplies `Fragments` times 16 weight rows by `Tokens` tokens, `KTiles` k-tiles in each turn.
template <class GpuType, class MmaOp, class Loader, int Tokens, int Fragments, int KTiles, bool Overlaps>
struct Parts {
  using Gpu = GpuType;
  using Op = MmaOp;
  using WLoader = Loader;
  TW_STATIC int kTokens = Tokens, kFragments = Fragments, kKTiles = KTiles;
  TW_STATIC bool kOverlaps = Overlaps;
};

/// A wave's sums lie in shared memory by token, and the padding spreads tokens over the banks.
TW_FN constexpr int sums_pitch(int fragments) { return (fragments * kFragmentRows) + 4; }

template <class Parts>
class Mainloop {
  using Op = typename Parts::Op;
  using WLoader = typename Parts::WLoader;
  TW_STATIC int kFragments = Parts::kFragments, kKTiles = Parts::kKTiles, kSteps = WLoader::kSteps;
  TW_STATIC int kTokenTiles = Parts::kTokens / Op::kTokens;
  TW_STATIC int kTileK = kSteps * kStep, kTurnK = kKTiles * kTileK;
  using Accumulators = Array<Array<Array<float, 4>, kTokenTiles>, kFragments>;
  using WeightTile = Array<typename WLoader::Tile, kFragments>;
  using Turn = Array<WeightTile, kKTiles>;

 public:
  TW_DEVICE Mainloop(const TW_THREAD Params& params, Seat seat, int k_wave)
      : lane_(seat.lane), first_k_(k_wave * kTurnK), stride_(params.k_waves * kTurnK) {
    TW_UNROLL
    for (int i = 0; i < kFragments; ++i) weights_[i].start(params, seat, i * kFragmentRows);
  }

  TW_DEVICE void prefetch(const TW_THREAD Params& params) const {
    TW_NO_UNROLL
    for (int turn = 0; turn < params.prefetch_turns; ++turn) prefetch(params, first_k_ + (turn * stride_));
  }

  /// Whole turns test no bounds. One wave then takes what is left of k.
  TW_DEVICE void run(const TW_THREAD Params& params, Rows rows) {
    TW_UNROLL
    for (int i = 0; i < kTokenTiles; ++i)
      tokens_[i].start(params, rows, i * Op::kTokens, lane_, WLoader::first_k(Op::token_quarter(lane_), 0));
    int k = first_k_;
    if constexpr (Parts::kOverlaps) {
      Turn next{};
      if (is_whole(params, k)) next = load<false>(params, k);
      TW_NO_UNROLL
      for (; is_whole(params, k); k += stride_) {
        const Turn turn = next;
        if (is_whole(params, k + stride_)) next = load<false>(params, k + stride_);
        if (params.ahead > 0) prefetch(params, k + (params.ahead * stride_));
        multiply<false>(params, turn, k);
      }
    } else {
      TW_NO_UNROLL
      for (; is_whole(params, k); k += stride_) {
        const Turn turn = load<false>(params, k);
        if (params.ahead > 0) prefetch(params, k + (params.ahead * stride_));
        multiply<false>(params, turn, k);
      }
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
    if (!is_whole(params, k)) return;
    TW_UNROLL
    for (int i = 0; i < kKTiles * kFragments; ++i)
      weights_[i % kFragments].prefetch(params, k, i / kFragments * kTileK);
  }

  template <bool Bounded>
  [[nodiscard]] TW_DEVICE Turn load(const TW_THREAD Params& params, int k) const {
    Turn turn{};
    TW_UNROLL
    for (int i = 0; i < kKTiles * kFragments; ++i) {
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
    for (int index = 0; index < kKTiles * kSteps; ++index) {
      const int step = index % kSteps;
      Array<typename TokenLoader<Op>::Chunks, kTokenTiles> x;
      TW_UNROLL
      for (int j = 0; j < kTokenTiles; ++j)
        x[j] = tokens_[j].template load<Bounded>(params, k, (index / kSteps * kTileK) + WLoader::first_k(0, step));
      TW_UNROLL
      for (int i = 0; i < kFragments; ++i) {
        const WeightRuns<Op> runs = weights_[i].decode(turn[index / kSteps][i], step);
        TW_UNROLL
        for (int j = 0; j < kTokenTiles; ++j) Op::multiply(kStepsPerScale > 0 ? partial[i][j] : acc_[i][j], runs, x[j]);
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

/// Each thread finishes two neighbouring columns, of every so many of the block's tokens.
template <class Parts>
class Epilogue {
  TW_STATIC int kWaveRows = Parts::kFragments * kFragmentRows;
  TW_STATIC int kPitch = sums_pitch(Parts::kFragments);

 public:
  TW_DEVICE Epilogue(const TW_THREAD Params& params, Rows rows, int col_tile, int local) {
    const int block_cols = (params.waves / params.k_waves * kWaveRows) >> (params.gated ? 1 : 0);
    const int col = (col_tile * block_cols) + (2 * local & (block_cols - 1));
    columns_ = StockEpilogue::columns<2>(params.epilogue, rows.weight, col,
                                         at_most((params.gated ? params.n / 2 : params.n) - col, 2));
  }

  /// The scales and biases would otherwise come from memory while nothing else is under way.
  static TW_DEVICE void prefetch(const TW_THREAD Params& params, Seat seat) {
    const VectorRef vector = seat.lane % 2 == 0 ? params.epilogue.col_scale : params.epilogue.bias;
    const int64_t row = weight_row(params, seat.first_row + (seat.lane / 2 * gating::kRows % kWaveRows));
    const int64_t offset = ((seat.weight * vector.batch_stride) + (row * vector.stride)) * size_of(vector.dtype);
    if (vector.data != nullptr) Parts::Gpu::prefetch(static_cast<const TW_GLOBAL uint8_t*>(vector.data) + offset);
  }

  TW_DEVICE void finish(const TW_THREAD Params& params, Rows rows, int local, const TW_SHARED float* sums) const {
    if (columns_.count == 0) return;
    const int threads_per_token = (params.waves / params.k_waves * kWaveRows / 2) >> (params.gated ? 1 : 0);
    const int within = local % threads_per_token * 2;
    const int stored = params.gated ? gating::interleave(within, 2 * threads_per_token) : within;
    sums += (stored / kWaveRows * params.k_waves * Parts::kTokens * kPitch) + (stored % kWaveRows);
    TW_NO_UNROLL
    for (int token = local / threads_per_token; token < rows.count;
         token += params.waves * Parts::Op::kLanes / threads_per_token) {
      Array<float, 2> total{};
      Array<float, 2> up_total{};
      for (int wave = 0; wave < params.k_waves; ++wave) {
        const TW_SHARED float* own = sums + (((wave * Parts::kTokens) + token) * kPitch);
        TW_UNROLL
        for (int i = 0; i < 2; ++i) {
          total[i] += own[i];
          if (params.gated) up_total[i] += own[gating::kRows + i];
        }
      }
      TW_UNROLL
      for (int i = 0; i < 2; ++i) {
        total[i] *= Parts::WLoader::kPrescale;
        up_total[i] *= Parts::WLoader::kPrescale;
      }
      StockEpilogue::finish(params.epilogue, columns_, rows.weight, rows.first + token, total, up_total);
    }
  }

 private:
  StockEpilogue::Columns<2> columns_;
};

/// `shared` has room for `waves * kTokens * sums_pitch(kFragments)` floats.
template <class Parts>
TW_DEVICE void body(const TW_THREAD Params& params, ThreadId id, TW_SHARED float* shared) {
  using Gpu = typename Parts::Gpu;
  constexpr int kLanes = Parts::Op::kLanes;
  // Blocks that read the same weights are neighbours, so that they meet in L2.
  auto batch = static_cast<int>(id.block);
  const int row_tile = params.row_tiles.divmod(batch);
  const int col_tile = params.col_tiles.divmod(batch);
  const auto local = static_cast<int>(id.local);
  const int wave = Gpu::uniform(static_cast<int>(id.local / kLanes));
  const int first_row = ((col_tile * params.waves) + wave) / params.k_waves * Parts::kFragments * kFragmentRows;

  if (!params.knows_rows_early) Gpu::wait_then_release();
  const Rows rows = find_rows(params, batch, row_tile, Parts::kTokens);
  if (rows.count <= 0) return Gpu::wait_then_release();
  const Seat seat{static_cast<int>(id.local % kLanes), rows.weight, first_row};
  Mainloop<Parts> mainloop(params, seat, wave & (params.k_waves - 1));
  mainloop.prefetch(params);
  Epilogue<Parts>::prefetch(params, seat);
  Gpu::wait_then_release();

  mainloop.run(params, rows);
  mainloop.store(shared + (wave * Parts::kTokens * sums_pitch(Parts::kFragments)));
  const Epilogue<Parts> epilogue(params, rows, col_tile, local);
  Gpu::barrier();
  epilogue.finish(params, rows, local, shared);
}

}  // namespace tilewright::stream
