// An fp32 conv2d with small square groups, whose inputs are read where they lie. That hides the wait for memory.
#pragma once

#include "cpu/simd/depthwise_block.hpp"
#include "kernels/conv/im2col.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

/// A vector of inputs holds whole groups of `Group` channels. It has that many sums: lane l of sum t belongs to the
/// output in lane l ^ t. So no input is shuffled or repeated, and the sums are folded only once, after the last tap.
template <int Group>
class DepthwiseInPlace : DepthwiseBlock {
 public:
  DepthwiseInPlace(const GemmProblem& problem, const Tile& tile, Scratch& scratch)
      : DepthwiseBlock(problem, tile, kPitch, scratch), taps_(static_cast<int>(problem.k) / Group) {
    if constexpr (Group > 1) {
      for (int tap = 0; tap < taps_; ++tap) {
        for (int i = 0; i < count_; i += kLanes) arrange(scratch.packed + (tap * Group * kPitch) + i);
      }
    }
  }

  void run(int64_t first, int64_t last) const {
    im2col::Tap taps[kMaxDepthwiseTaps];
    int64_t offsets[kMaxDepthwiseTaps];
    for (int k = 0; k < taps_; ++k) {
      taps[k] = k == 0 ? im2col::Tap{} : im2col::advance(conv_, taps[k - 1], Group);
      offsets[k] = im2col::offset_of(conv_, taps[k]) + (group_ * Group);
    }
    fill(scratch_.strip, count_, 0.0F);
    const auto image = reinterpret_cast<uintptr_t>(problem_.a.data);
    const bool is_direct = stores_sums();
    const int64_t pitch = is_direct ? problem_.epilogue.out.row_stride : kMaxDepthwiseOutputs;
    Inputs inputs;
    im2col::Anchor anchor = im2col::anchor_of(conv_, first);
    for (int64_t pixel = first; pixel < last; pixel += kRun) {
      im2col::Anchor anchors[kRun];
      Addresses starts{};
      for (int i = 0; i < kRun; ++i, anchor = next_anchor(conv_, anchor, pixel + i)) {
        anchors[i] = anchor;
        starts[i] = image + (anchor.offset * sizeof(float));
      }
      for (int k = 0; k < taps_; ++k) store(starts + (offsets[k] * sizeof(float)), static_cast<void*>(inputs[k]));
      for (int i = 0; i < kRun; ++i) {
        if (im2col::in_image(conv_, anchors[i], taps[0]) && im2col::in_image(conv_, anchors[i], taps[taps_ - 1]))
          continue;
        for (int k = 0; k < taps_; ++k) {
          if (!im2col::in_image(conv_, anchors[i], taps[k])) inputs[k][i] = scratch_.strip;
        }
      }
      const auto pixels = static_cast<int>(lesser<int64_t>(kRun, last - pixel));
      float* const sums = is_direct ? floats_of(pixel) : scratch_.acc;
      multiply_from<Group == 1 ? kRegisters / 8 : 1>(inputs, 0, pixels, sums, pitch);
      for (int i = 0; i < pixels && !is_direct; ++i) finish(pixel + i, sums + (i * pitch));
    }
  }

 private:
  static constexpr int kMostRun = 4;
  static constexpr int kRun = lesser(kMostRun, (kRegisters - 4) / Group);
  static constexpr int kPitch = kMaxDepthwiseOutputs + kMaxLanes;  ///< The rows fall in different cache sets.
  static_assert(kMaxDepthwiseTaps * kPitch <= kPackedWords);

  /// Where each tap finds the inputs of a few pixels: in the image, or in a line of zeros.
  using Inputs = const float* [kMaxDepthwiseTaps][kMostRun];

  /// One row of `Inputs`. Some may lie outside the image at first, so they are integers.
  using Addresses = uintptr_t __attribute__((vector_size(kMostRun * sizeof(uintptr_t))));

  /// A tap's rows have a channel each, and a lane for each output. They become the weights of its sums.
  static void arrange(float* rows) {
    Floats channels[Group];
    for (int c = 0; c < Group; ++c) channels[c] = load(rows + (c * kPitch));
    for (unsigned t = 0; t < Group; ++t) {
      Floats weights = channels[0];
      for (unsigned c = 1; c < Group; ++c) weights = (lane_numbers() ^ t) % Group == c ? channels[c] : weights;
      store(look_up(weights, lane_numbers() ^ t), rows + (t * kPitch));
    }
  }

  template <int Half = Group / 2>
  static TW_SIMD_INLINE Floats fold(Floats (&sums)[Group]) {
    if constexpr (Half > 0) {
      TW_UNROLL_ALL
      for (int t = 0; t < Half; ++t) sums[t] += shuffle<exchanged<Half>>(sums[t + Half], sums[t + Half]);
      return fold<Half / 2>(sums);
    }
    return sums[0];
  }

  template <int Vectors>
  TW_SIMD_INLINE void multiply_from(const Inputs& inputs, int output, int pixels, float* sums, int64_t pitch) const {
    for (; output + (Vectors * kLanes) <= count_; output += Vectors * kLanes) {
      multiply<Vectors>(inputs, output, pixels, sums, pitch);
    }
    if constexpr (Vectors > 1) multiply_from<Vectors / 2>(inputs, output, pixels, sums, pitch);
  }

  template <int Vectors>
  TW_SIMD_INLINE void multiply(const Inputs& inputs, int64_t output, int pixels, float* sums, int64_t pitch) const {
    const int64_t taps = taps_;
    // The last tap is the first to meet each input.
    const int64_t ahead = 2 * kMostRun * conv_.stride_w * conv_.pixel_stride;
    Floats acc[kRun][Vectors][Group];
    TW_UNROLL_ALL
    for (int index = 0; index < kRun * Vectors; ++index) {
      const int i = index / Vectors;
      const int64_t at = output + (index % Vectors * kLanes);
      TW_UNROLL_ALL
      for (int t = 0; t < Group; ++t) acc[i][index % Vectors][t] = t == 0 ? load(scratch_.biases + at) : splat(0.0F);
      if (index % Vectors * kLanes % 16 != 0) continue;
      prefetch(reinterpret_cast<uintptr_t>(inputs[taps - 1][i]) + ((at + ahead) * sizeof(float)));
      prefetch(reinterpret_cast<uintptr_t>(sums) + ((at + ((i + (2 * kMostRun)) * pitch)) * sizeof(float)));
    }
    const float* weights = scratch_.packed + output;
    for (int64_t k = 0; k < taps; ++k, weights += Group * kPitch) {
      TW_UNROLL_ALL
      for (int v = 0; v < Vectors; ++v) {
        Floats values[kRun];
        TW_UNROLL_ALL
        for (int i = 0; i < kRun; ++i) values[i] = load(inputs[k][i] + output + (v * kLanes));
        TW_UNROLL_ALL
        for (int t = 0; t < Group; ++t) {
          const Floats weight = load(weights + (t * kPitch) + (v * kLanes));
          TW_UNROLL_ALL
          for (int i = 0; i < kRun; ++i) {
            // With one sum, the instruction can load the input by itself.
            if constexpr (Group == 1) {
              acc[i][v][t] = mul_add(values[i], weight, acc[i][v][t]);
            } else {
              accumulate(values[i], weight, acc[i][v][t]);
            }
          }
        }
      }
    }
    Floats results[kRun][Vectors];
    TW_UNROLL_ALL
    for (int i = 0; i < kRun * Vectors; ++i) results[i / Vectors][i % Vectors] = fold(acc[i / Vectors][i % Vectors]);
    store_rows(results, pixels, sums + output, pitch);
  }

  int taps_;
};

/// The tile's columns count the outputs of all groups, and fill whole vectors.
template <int Group = lesser(kMaxDepthwiseFilters, kLanes)>
void depthwise_in_place(const GemmProblem& problem, const Tile& tile, Scratch& scratch) {
  if constexpr (Group > 1) {
    if (problem.n < Group) return depthwise_in_place<Group / 2>(problem, tile, scratch);
  }
  DepthwiseInPlace<Group>(problem, tile, scratch).run(tile.row, tile.row + tile.rows);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
