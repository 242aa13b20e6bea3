// AMD's wave-level instructions, with the register layouts of its 16 x 16 MFMAs.
#pragma once

#include <cmath>

#include "hip/mfma_shape.hpp"
#include "kernels/common/vec.hpp"
#include "model/pingpong.hpp"

namespace tilewright::model {

inline float from_fnuz(int code) {
  if (code == 0x80) return NAN;
  const int exponent = code / 8 % 16;
  const auto significand = static_cast<float>((code % 8) + (exponent > 0 ? 8 : 0));
  return std::ldexp(code < 0x80 ? significand : -significand, std::max(exponent, 1) - 11);
}

template <int Architecture>
struct Cdna {
  /// D = P Q + D. Lane l holds a quarter of the k of P's row l % 16 and Q's column l % 16, and gets D[4 (l / 16) + j, l
  /// % 16].
  template <DType Operand>
  struct Mfma : hip::MfmaShape<Architecture, Operand> {
    using Acc = typename AccumulatorOf<Operand>::Type;
    using Shape = hip::MfmaShape<Architecture, Operand>;
    static constexpr int kCount = Shape::kWords * 4 / size_of(Operand);

    static std::array<float, 32> widen(Words<Shape::kWords> words) {
      std::array<float, 32> values{};
      std::ranges::copy(decode<Operand, kCount>(words).items, values.begin());
      if constexpr (Architecture == 942 && Operand == DType::e4m3) {
        for (int i = 0; i < kCount; ++i) values[i] = from_fnuz(element_of<1>(words, i));
      }
      return values;
    }

    static void run(Array<Acc, 4>& d, Words<Shape::kWords> p, Words<Shape::kWords> q) {
      const auto& all = exchange({widen(p), widen(q)});
      const int me = lane();
      for (int j = 0; j < 4; ++j) {
        float sum = 0;
        for (int quarter = 0; quarter < 64; quarter += 16) {
          for (int e = 0; e < kCount; ++e)
            sum += all[quarter + (me / 16 * 4) + j].left[e] * all[quarter + (me % 16)].right[e];
        }
        d[j] += static_cast<Acc>(sum);
      }
    }
  };

  struct Gpu : PingpongGpu<gpu::amd::Traits<Architecture>> {
    /// Lane l's chunk lands l chunks after the first lane's address, whatever its own. The counter counts instructions.
    static void copy(int address, const void* source, int bytes) {
      const auto first = static_cast<int>(exchange({.left = {static_cast<float>(address)}})[0].left[0]);
      start_copy(shared_at(first + (lane() * kChunkBytes)), source, bytes > 0 ? kChunkBytes : 0, kChunkBytes);
      commit_copies();
    }

    static void close_half() {}

    template <int Halves, int Copies>
    static void wait_for_copies() {
      model::wait_for_copies(Copies + faults.extra_in_flight);
    }

    static void read_fragment(Chunk& fragment, int address) { start_read(&fragment, shared_at(address), kChunkBytes); }
  };
};

}  // namespace tilewright::model
