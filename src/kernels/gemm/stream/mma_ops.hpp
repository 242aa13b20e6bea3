// The `stream` body's MMA ops for NVIDIA and AMD. An op multiplies a fragment of 16 weight rows by kTokens tokens, over
// one step of k. Any order of k that both operands follow gives the same sum, so a lane brings whole runs:
//
//   row(lane, i), quarter(lane)            Its kRowsPerLane weight rows, and which of the step's four runs it has.
//   token(lane, i), token_quarter(lane)    The same for its kTokensPerLane tokens.
//   acc_row(lane, i), acc_token(lane, i)   Where its four accumulators lie.
#pragma once

#include "kernels/gemm/stream/loaders.hpp"

namespace tilewright::stream {

template <class Mma>
struct MmaSyncOp {
  static constexpr DType kOperand = Mma::kOperand;
  static constexpr int kLanes = 32, kTokens = 8, kRowsPerLane = 2, kTokensPerLane = 1;

  static TW_FN int row(int lane, int i) { return (lane / 4) + (8 * i); }
  static TW_FN int quarter(int lane) { return lane % 4; }
  static TW_FN int token(int lane, int /*i*/) { return lane / 4; }
  static TW_FN int token_quarter(int lane) { return quarter(lane); }
  static TW_FN int acc_row(int lane, int i) { return (lane / 4 % 8) + (i / 2 * 8); }
  static TW_FN int acc_token(int lane, int i) { return (lane % 4 * 2) + (i % 2); }

  static TW_DEVICE void multiply(Array<float, 4>& acc, const Array<Chunk, 2>& w, const Array<Chunk, 1>& x,
                                 int /*lane*/) {
    TW_UNROLL
    for (int i = 0; i < 4; i += 2) {
      Mma::run(acc[0], acc[1], acc[2], acc[3], {{w[0].word[i], w[1].word[i], w[0].word[i + 1], w[1].word[i + 1]}},
               {{x[0].word[i], x[0].word[i + 1]}});
    }
  }
};

template <class Mfma>
struct MfmaOp {
  static constexpr DType kOperand = Mfma::kOperand;
  static constexpr int kLanes = 64, kTokens = 16, kRowsPerLane = 1, kTokensPerLane = 1;

  static TW_FN int row(int lane, int /*i*/) { return lane % 16; }
  static TW_FN int quarter(int lane) { return lane / 16; }
  static TW_FN int token(int lane, int /*i*/) { return lane % 16; }
  static TW_FN int token_quarter(int lane) { return quarter(lane); }
  static TW_FN int acc_row(int lane, int i) { return (lane / 16 * 4) + i; }
  static TW_FN int acc_token(int lane, int /*i*/) { return lane % 16; }

  static TW_DEVICE void multiply(Array<float, 4>& acc, const Array<Chunk, 1>& w, const Array<Chunk, 1>& x,
                                 int /*lane*/) {
    using Parts = Array<Words<Mfma::kWords>, 4 / Mfma::kWords>;
    TW_UNROLL
    for (int i = 0; i < 4 / Mfma::kWords; ++i) Mfma::run(acc, bit_cast<Parts>(w[0])[i], bit_cast<Parts>(x[0])[i]);
  }
};

}  // namespace tilewright::stream
