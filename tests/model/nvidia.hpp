// NVIDIA's warp-level instructions, with the register layouts that the PTX manual gives.
#pragma once

#include "kernels/common/vec.hpp"
#include "model/pingpong.hpp"

namespace tilewright::model {

/// Lane 4g + t holds, of A, words for (g, low k), (g + 8, low k), (g, high k) and (g + 8, high k), and of B for
/// column g, low and high k. Each word is part t of its 16 bytes of k. It gets rows g and g + 8 of columns 2t and 2t
/// + 1.
template <DType Operand>
struct MmaSync {
  static constexpr DType kOperand = Operand;
  using Acc = typename AccumulatorOf<Operand>::Type;
  static constexpr int kPerWord = 4 / size_of(Operand);

  static void run(Acc& d0, Acc& d1, Acc& d2, Acc& d3, Words<4> a, Words<2> b) {
    Operands mine{};
    std::ranges::copy(decode<Operand, 4 * kPerWord>(a).items, mine.left.begin());
    std::ranges::copy(decode<Operand, 2 * kPerWord>(b).items, mine.right.begin());
    const auto& all = exchange(mine);
    const int g = lane() / 4;
    const int t = lane() % 4;
    const auto product = [&](int lower, int column) {
      float sum = 0;
      for (int part = 0; part < 4; ++part) {
        for (int e = 0; e < 2 * kPerWord; ++e) {
          sum += all[(4 * g) + part].left[(((e / kPerWord * 2) + lower) * kPerWord) + (e % kPerWord)] *
                 all[(4 * column) + part].right[e];
        }
      }
      return static_cast<Acc>(sum);
    };
    d0 += product(0, 2 * t);
    d1 += product(0, (2 * t) + 1);
    d2 += product(1, 2 * t);
    d3 += product(1, (2 * t) + 1);
  }
};

struct NvidiaGpu : PingpongGpu<gpu::nvidia::Traits> {
  static void copy(int address, const void* source, int bytes) {
    start_copy(shared_at(address), source, bytes, kChunkBytes);
  }
  static void close_half() { commit_copies(); }

  template <int Halves, int Copies>
  static void wait_for_copies() {
    model::wait_for_copies(Halves + faults.extra_in_flight);
  }

  /// ldmatrix: word i of lane 4g + t is part t of the row that lane 8i + g points to.
  static void read_fragment(Chunk& fragment, int address) {
    const auto& all = exchange({.left = {static_cast<float>(address)}});
    for (int i = 0; i < 4; ++i) {
      start_read(&fragment.word[i], shared_at(static_cast<int>(all[(8 * i) + (lane() / 4)].left[0]) + (lane() % 4 * 4)),
                 4);
    }
  }
};

}  // namespace tilewright::model
