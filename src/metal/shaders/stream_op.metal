// The `stream` body's MMA op: 8 x 8 simdgroup matrices, on every chip. With so few tokens, memory is the limit.
#pragma once

#include "kernels/gemm/stream/loaders.hpp"
#include "metal/shaders/simdgroup_op.metal"

namespace tilewright::apple {

/// Its members mean what those of stream/mma_ops.hpp do. Lane (g, t) holds row g and columns 2t and 2t + 1 of a matrix.
/// In product s of a step, column 2t + e of the weights is k = 8t + 2s + e. So row g of the tokens' matrix, which has
/// that k, comes from the run of quarter g / 2.
template <DType Input>
struct StreamOp {
  TW_STATIC DType kOperand = DType::f32;
  TW_STATIC int kLanes = 32, kTokens = 8, kRowsPerLane = 2, kTokensPerLane = 2;
  using Simdgroup = SimdgroupOp<float>;

  static TW_FN int row(int lane, int i) { return seat_of(lane).g + (8 * i); }
  static TW_FN int quarter(int lane) { return seat_of(lane).t; }
  static TW_FN int token(int lane, int i) { return (2 * seat_of(lane).t) + i; }
  static TW_FN int token_quarter(int lane) { return seat_of(lane).g / 2; }
  static TW_FN int acc_row(int lane, int i) { return row(lane, i / 2); }
  static TW_FN int acc_token(int lane, int i) { return token(lane, i % 2); }

  static TW_FN void multiply(thread Array<float, 4>& acc, Array<Words<8>, 2> w, Array<Chunk, 2> x, int lane) {
    const int shift = seat_of(lane).g % 2 * 16;
    TW_UNROLL
    for (int s = 0; s < 4; ++s) {
      const Simdgroup::Matrix right = Simdgroup::matrix_of(decode<Input, 2>({{x[0].word[s] >> shift}})[0],
                                                           decode<Input, 2>({{x[1].word[s] >> shift}})[0]);
      TW_UNROLL
      for (int i = 0; i < 2; ++i) {
        const Simdgroup::Matrix left =
            Simdgroup::matrix_of(as_type<float>(w[i].word[2 * s]), as_type<float>(w[i].word[(2 * s) + 1]));
        Simdgroup::Matrix sum = Simdgroup::matrix_of(acc[2 * i], acc[(2 * i) + 1]);
        metal::simdgroup_multiply_accumulate(sum, left, right, sum);
        acc[2 * i] = sum.thread_elements()[0];
        acc[(2 * i) + 1] = sum.thread_elements()[1];
      }
    }
  }
};

}  // namespace tilewright::apple
