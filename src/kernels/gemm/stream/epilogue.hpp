// The `stream` body's epilogues. Each is made before the barrier after which all waves' sums lie in shared memory, so
// that its own loads overlap that wait.
#pragma once

#include "kernels/gemm/stream/params.hpp"

namespace tilewright::stream {

/// Each thread finishes two neighbouring columns, of every so many of the block's tokens.
template <class Parts>
class Epilogue {
  TW_STATIC int kWaveRows = Parts::kFragments * kFragmentRows;
  TW_STATIC int kPitch = sums_pitch(Parts::kFragments);

 public:
  TW_DEVICE Epilogue(const TW_THREAD Params& params, Rows rows, int col_tile, int local) {
    const int block_cols = (params.row_waves * kWaveRows) >> (params.gated ? 1 : 0);
    const int col = (col_tile * block_cols) + (2 * local & (block_cols - 1));
    columns_ = StockEpilogue::columns<2>(params.epilogue, rows.weight, col,
                                         at_most((params.gated ? params.n / 2 : params.n) - col, 2));
  }

  /// The scales and biases would otherwise come from memory while nothing else is under way.
  static TW_DEVICE void prefetch(const TW_THREAD Params& params, LaneCoord coord) {
    const VectorRef vector = coord.lane % 2 == 0 ? params.epilogue.col_scale : params.epilogue.bias;
    const int64_t row = weight_row(params, coord.first_row + (coord.lane / 2 * gating::kRows % kWaveRows));
    const int64_t offset = ((coord.weight * vector.batch_stride) + (row * vector.stride)) * size_of(vector.dtype);
    if (vector.data != nullptr) Parts::Gpu::prefetch(static_cast<const TW_GLOBAL uint8_t*>(vector.data) + offset);
  }

  TW_DEVICE void finish(const TW_THREAD Params& params, Rows rows, int local, const TW_SHARED float* sums) const {
    if (columns_.count == 0) return;
    const int threads_per_token = (params.row_waves * kWaveRows / 2) >> (params.gated ? 1 : 0);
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

/// The block has waves for each slot of one token, and adds the slots' weighted results in their order.
template <class Parts>
class SlotsEpilogue {
  TW_STATIC int kWaveRows = Parts::kFragments * kFragmentRows;
  TW_STATIC int kPitch = sums_pitch(Parts::kFragments);
  TW_STATIC int kWaveSums = Parts::kTokens * kPitch;

 public:
  TW_DEVICE SlotsEpilogue(const TW_THREAD Params& params, Rows rows, LaneCoord coord, int token)
      : token_(token),
        col_(coord.first_row + coord.lane),
        lane_(coord.lane),
        has_column_(coord.lane < kWaveRows && col_ < params.n),
        has_expert_(rows.count > 0) {
    if (!has_column_ || !has_expert_) return;
    const MatrixRef weights = params.pairs.weights;
    weight_ = load_float(weights.data, weights.dtype,
                         offset_of(weights, 0, token, rows.first - (token * params.pairs.routing.slots)));
    scale_ = element_or(params.epilogue.col_scale, rows.weight, col_, 1.0F);
    bias_ = element_or(params.epilogue.bias, rows.weight, col_, 0.0F);
  }

  /// A slot's first wave leaves its term where a second token's sums would lie.
  TW_DEVICE void finish(const TW_THREAD Params& params, int wave, TW_SHARED float* sums) const {
    if (has_column_ && wave % params.k_waves == 0) {
      float total = 0.0F;
      for (int other = wave; other < wave + params.k_waves; ++other) total += sums[(other * kWaveSums) + lane_];
      total = scale_and_bias(total, Parts::WLoader::kPrescale, scale_, bias_);
      sums[(wave * kWaveSums) + kPitch + lane_] = has_expert_ ? weight_ * total : 0.0F;
    }
    Parts::Gpu::barrier();
    if (!has_column_ || wave > 0) return;
    float total = 0.0F;
    for (int first = 0; first < params.waves; first += params.k_waves)
      total += sums[(first * kWaveSums) + kPitch + lane_];
    const MatrixRef residual = params.epilogue.residual;
    if (residual.data != nullptr)
      total += load_float(residual.data, residual.dtype, offset_of(residual, 0, token_, col_));
    store_float(params.epilogue.out.data, params.epilogue.out.dtype, offset_of(params.epilogue.out, 0, token_, col_),
                total);
  }

 private:
  int token_, col_, lane_;
  bool has_column_, has_expert_;
  float weight_ = 0.0F, scale_ = 0.0F, bias_ = 0.0F;
};

}  // namespace tilewright::stream
