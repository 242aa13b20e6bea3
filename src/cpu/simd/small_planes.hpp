// A channels-first depthwise conv2d whose rows are too short for vectors. A vector's worth of channels is transposed,
// convolved and transposed back, all in L1.
#pragma once

#include "cpu/simd/depthwise_block.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// Takes blocks [first, last). A block is a vector's worth of one image's channels, and the images come fastest.
inline void small_planes(const SmallPlanes& plan, int64_t first, int64_t last, Scratch& scratch) {
  constexpr int kPitch = SmallPlanes::kMostPixels + kMaxLanes;
  const GemmProblem& problem = plan.problem;
  const auto inputs = static_cast<int>(plan.inputs.size());
  const auto outputs = static_cast<int>(plan.outputs.size());
  float* const weights = scratch.packed;
  float* const sums = weights + (kMaxDepthwiseTaps * kLanes);
  float* const patch = scratch.acc;
  int taps[kMaxDepthwiseTaps];
  int pixels[SmallPlanes::kMostPixels] = {};
  for (int i = 0; i < problem.k; ++i) taps[i] = plan.taps[i] * kLanes;
  for (int i = 0; i < outputs; ++i) pixels[i] = plan.outputs[i] * kLanes;
  fill(patch, int64_t{plan.positions} * kLanes, 0.0F);
  fill(sums, int64_t{round_up(outputs, kLanes)} * kLanes, 0.0F);
  for (int64_t block = first; block < last; ++block) {
    const int64_t channel = block / problem.batch * kLanes;
    const auto count = static_cast<int>(lesser<int64_t>(kLanes, problem.m - channel));
    const Tile tile{block % problem.batch, channel, channel, count, count};
    if (block == first || tile.batch == 0) {
      load_terms(problem.epilogue.bias, 0, channel, count, 0.0F, scratch.biases);
      pack_floats(Lines(problem, tile, true), 0, 0, static_cast<int>(problem.k), weights, kLanes, scratch);
    }
    pack_floats(Lines(problem, tile, false), 0, 0, inputs, sums, kLanes, scratch);
    for (int i = 0; i < inputs; ++i) store(load(sums + (i * kLanes)), patch + (plan.inputs[i] * kLanes));
    for (int i = 0; i < outputs; i += kDepthwiseRun) {
      multiply_run(patch, pixels + i, std::span(taps, problem.k), weights, kLanes, scratch.biases, sums + (i * kLanes),
                   kLanes);
    }
    activate(problem.epilogue.activation, sums, outputs * kLanes);
    for (int i = 0; i < outputs; i += kLanes)
      pack_lines({sums + (i * kLanes), kLanes}, kLanes, scratch.turned + i, kPitch);
    for (int i = 0; i < count; ++i) {
      write_out(problem.epilogue, &MatrixRef::col_stride, tile.batch, channel + i, 0, scratch.turned + (i * kPitch),
                outputs, scratch);
    }
  }
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
