// The `one_pass` kernel of rotary_embedding, for every GPU. A team has a head, and a thread a chunk of each half.
#pragma once

#include "kernels/rows/teams.hpp"

namespace tilewright::rows {

struct RotaryParams {
  RotaryProblem problem;  ///< All its rows have one type, and each half of a row is whole aligned chunks.
  Teams teams;
  FastDivmod heads, tokens;
};

template <class Gpu, DType Type>
TW_DEVICE void rotary(const TW_THREAD RotaryParams& params, ThreadId id, TW_SHARED Sums* sums) {
  constexpr int kCount = kChunkBytes / size_of(Type);
  const TW_THREAD RotaryProblem& problem = params.problem;
  const Member member = member_of(params.teams, id);
  int batch = member.row;
  const int head = params.heads.divmod(batch);
  const int token = params.tokens.divmod(batch);
  const HeadRows own = rows_of_head(problem, batch, token, head);
  const int chunks = static_cast<int>(problem.cols) / (2 * kCount);
  const bool active = member.has_row && member.place < chunks;
  Gpu::pdl_wait();

  Array<Chunk, 2> in{};
  Array<Chunk, 2> weight{};
  Array<Chunk, 2> cosines{};
  Array<Chunk, 2> sines{};
  TW_UNROLL
  for (int side = 0; side < 2; ++side) {
    if (!active) continue;
    const int chunk = member.place + (side * chunks);
    in[side] = load_words<4>(chunks_of<Type>(own.in) + chunk);
    cosines[side] = load_words<4>(chunks_of<Type>(own.cos) + chunk);
    sines[side] = load_words<4>(chunks_of<Type>(own.sin) + chunk);
    if (problem.normalizes()) weight[side] = load_words<4>(chunks_of<Type>(own.weight) + chunk);
  }
  Array<Array<float, kCount>, 2> values{{decode<Type, kCount>(in[0]), decode<Type, kCount>(in[1])}};
  if (problem.normalizes()) {
    float squares = 0;
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) squares += (values[0][i] * values[0][i]) + (values[1][i] * values[1][i]);
    squares = sum_of_team<Gpu>(squares, id, member.threads, sums);
    const float factor = inverse_rms(squares, static_cast<float>(2 * kCount * chunks), problem.eps);
    TW_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Array<float, kCount> scale = decode<Type, kCount>(weight[side]);
      TW_UNROLL
      for (int i = 0; i < kCount; ++i) values[side][i] = values[side][i] * factor * (problem.weight_offset + scale[i]);
    }
  }
  if (!active) return;
  TW_UNROLL
  for (int side = 0; side < 2; ++side) {
    const Array<float, kCount> cosine = decode<Type, kCount>(cosines[side]);
    const Array<float, kCount> sine = decode<Type, kCount>(sines[side]);
    Array<float, kCount> turned;
    TW_UNROLL
    for (int i = 0; i < kCount; ++i) {
      turned[i] = (values[side][i] * cosine[i]) + ((side == 0 ? -values[1][i] : values[0][i]) * sine[i]);
    }
    store_words(chunks_of<Type>(own.out) + member.place + (side * chunks), encode<Type>(turned));
  }
}

}  // namespace tilewright::rows
