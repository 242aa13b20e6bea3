// The MMA ops: a strip of broadcast lines times a panel of packed ones, summed in registers.
#pragma once

#include "cpu/simd/loaders.hpp"
#include "cpu/simd/transpose.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

inline constexpr int kPanelVectors = kRegisters / 8;
inline constexpr int kPanel = kPanelVectors * kLanes;

/// Turns a vector's worth of lines into the lanes of a panel that is `width` wide. The last four words overlap those
/// before them.
TW_SIMD_INLINE void pack_lines(Strip strip, int words, float* panel, int width) {
  for (int next = 0; next < words && words >= 4; next += 4) {
    const int word = lesser(next, words - 4);
    transpose_blocks<Floats>(strip.words + word, strip.pitch * 4, panel + (word * width), width * 4);
  }
  for (int word = 0; word < words && words < 4; ++word) {
    for (int i = 0; i < kLanes; ++i) panel[(word * width) + i] = strip.words[(i * strip.pitch) + word];
  }
}

/// The same for elements [k, k + depth) of an operand's lines from `first` on, as floats. That is at most a chunk.
TW_SIMD_INLINE void pack_floats(const Lines& operand, int first, int k, int depth, float* panel, int width,
                                Scratch& scratch) {
  Strip strip = operand.rows_in_place(first, kLanes, k);
  if (strip.words == nullptr) {
    operand.load(first, kLanes, k, depth, depth, scratch.strip);
    strip = {scratch.strip, kChunk};
  }
  pack_lines(strip, depth, panel, width);
}

/// Deals one word of each line to panels of `Panel` lines, which have room for `line_words` words of each. The last
/// vector starts at line `last_vector`, so it may overlap the one before.
template <int Panel>
TW_SIMD_INLINE void pack_word(const float* from, int last_vector, int word, float* panels, int line_words) {
  int line = 0;
  for (; line + Panel - kLanes <= last_vector; line += Panel, panels += Panel * line_words) {
    TW_UNROLL_ALL
    for (int i = 0; i < Panel; i += kLanes) store(load(from + line + i), panels + (word * Panel) + i);
  }
  const int width = round_up(last_vector + kLanes, kLanes) - line;
  for (int i = 0; i < width; i += kLanes)
    store(load(from + lesser(line + i, last_vector)), panels + (word * width) + i);
}

/// An op whose one instruction adds the product of a broadcast word and a packed one to a sum.
template <void (*Accumulate)(Floats, Floats, Floats&)>
struct OuterProduct {
  static constexpr int kStrip = 6;
  static constexpr int kWordsPerStep = 1;

  template <int Rows, int Vectors>
  static TW_SIMD_INLINE void step(const float* const (&lines)[Rows], int64_t word, const float* panel,
                                  Floats (&acc)[Rows][Vectors]) {
    Floats packed[Vectors];
    TW_UNROLL_ALL
    for (int v = 0; v < Vectors; ++v) packed[v] = load(panel + (v * kLanes));
    TW_UNROLL_ALL
    for (int i = 0; i < Rows; ++i) {
      const Floats value = splat(lines[i][word]);
      TW_UNROLL_ALL
      for (int v = 0; v < Vectors; ++v) Accumulate(value, packed[v], acc[i][v]);
    }
  }
};

struct FloatOp : OuterProduct<accumulate> {
  static constexpr int kPerWord = 1;
  static constexpr bool kAsStored = false;  ///< If this is true, words hold the operand's own elements, not wider ones.
  static constexpr bool kCorrected = false;

  static TW_SIMD_INLINE Floats add(Floats a, Floats b) { return a + b; }
  static TW_SIMD_INLINE Floats mul_add(Floats a, Floats b, Floats sum) { return TILEWRIGHT_TARGET::mul_add(a, b, sum); }
  static TW_SIMD_INLINE Floats total(Floats acc) { return sum_in_every_lane(acc); }
};

/// Exact int8, with the bits of its int32 sums held as floats. Winograd's inner product halves the multiplications:
/// a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, and each of the last two terms belongs to one line alone.
/// Sums wrap on the way, and end right.
struct IntegerOp {
  static constexpr int kStrip = 4;
  static constexpr int kPerWord = 2;
  static constexpr int kWordsPerStep = 2;
  static constexpr bool kAsStored = false;
  static constexpr bool kCorrected = true;

  static TW_SIMD_INLINE Floats add(Floats a, Floats b) { return from_bits(bits_of(a) + bits_of(b)); }
  static TW_SIMD_INLINE Floats negated(Floats a) { return from_bits(-bits_of(a)); }
  static TW_SIMD_INLINE Floats total(Floats acc) { return from_bits(sum_in_every_lane(bits_of(acc))); }

  static TW_SIMD_INLINE Floats mul_add(Floats a, Floats b, Floats sum) {
    return add(sum, from_bits(dot_int16(as<Shorts>(a), as<Shorts>(b))));
  }

  static TW_SIMD_INLINE Floats add_pairs(Floats a, Floats b) { return as<Floats>(as<Shorts>(a) + as<Shorts>(b)); }

  template <int Vectors>
  static TW_SIMD_INLINE void step(const float* const (&lines)[kStrip], int word, const float* panel,
                                  Floats (&acc)[kStrip][Vectors]) {
    TW_UNROLL_ALL
    for (int i = 0; i < kStrip; ++i) {
      const Floats a0 = splat(lines[i][word]);
      const Floats a1 = splat(lines[i][word + 1]);
      TW_UNROLL_ALL
      for (int v = 0; v < Vectors; ++v) {
        const Floats b0 = load(panel + (v * kLanes));
        const Floats b1 = load(panel + ((Vectors + v) * kLanes));
        acc[i][v] = mul_add(add_pairs(a0, b1), add_pairs(a1, b0), acc[i][v]);
        pin(acc[i][v]);
      }
    }
  }

  /// Returns a broadcast line's correction, which is minus its sum of a0 a1.
  static TW_SIMD_INLINE float prepare_line(float* line, int words) {
    fill(line + words, round_up(words, kLanes) - words, 0.0F);
    Floats sum = splat(0.0F);
    for (int i = 0; i < words; i += kLanes) {
      const Floats pairs = load(line + i);
      sum = mul_add(pairs, shuffle<exchanged<1>>(pairs, pairs), sum);
    }
    return negated(total(shuffle<alternating>(sum, splat(0.0F))))[0];
  }

  /// Minus the sum of b0 b1 along each of a vector of packed lines.
  static TW_SIMD_INLINE Floats lane_corrections(const float* panel, int width, int words) {
    Floats sum = splat(0.0F);
    for (int i = 0; i < words; i += 2) sum = mul_add(load(panel + (i * width)), load(panel + ((i + 1) * width)), sum);
    return negated(sum);
  }
};

/// Exact int8 on the dot-product instruction. x86's takes one unsigned operand, so there the broadcast values are
/// raised by 128, and 128 times the sum of each packed line is taken off.
struct Int8DotOp : OuterProduct<accumulate_int8> {
  static constexpr int kPerWord = 4;
  static constexpr bool kAsStored = true;
  static constexpr bool kCorrected = kDotInt8IsUnsigned;
  static constexpr uint32_t kRaise = 0x80808080U;

  static TW_SIMD_INLINE Floats add(Floats a, Floats b) { return IntegerOp::add(a, b); }

  static TW_SIMD_INLINE float prepare_line(float* line, int words) {
    for (int i = 0; i < words; i += kLanes) store(load<Words>(line + i) ^ kRaise, line + i);
    return 0.0F;
  }

  static TW_SIMD_INLINE Floats lane_corrections(const float* panel, int width, int words) {
    Floats sums[4] = {};
    for (int i = 0; i < words; i += 4) {
      TW_UNROLL_ALL
      for (int j = 0; j < 4; ++j)
        accumulate_int8(from_bits(Words{} + kRaise), load(panel + ((i + j) * width)), sums[j]);
    }
    return IntegerOp::negated(add(add(sums[0], sums[1]), add(sums[2], sums[3])));
  }
};

#ifdef TW_HAS_INT8_MATRIX
/// Exact int8 on Arm's matrix instruction, which takes two words of two lines from each side. While they are summed,
/// acc[i + half][v] is the 2 x 2 block of broadcast lines i and i + 1 with that half of vector v's packed lines.
struct Int8MatrixOp {
  static constexpr int kStrip = 6;
  static constexpr int kPerWord = 4;
  static constexpr int kWordsPerStep = 2;
  static constexpr bool kAsStored = true;
  static constexpr bool kCorrected = false;

  static TW_SIMD_INLINE Floats add(Floats a, Floats b) { return IntegerOp::add(a, b); }

  /// Puts each packed line's two words of a step side by side.
  static TW_SIMD_INLINE void arrange_panel(float* panel, int width, int words) {
    for (float* even = panel; even < panel + (int64_t{words} * width); even += int64_t{2} * width) {
      for (int i = 0; i < width; i += kLanes) interleave<Floats>(even + i, even + width + i);
    }
  }

  template <int Vectors>
  static TW_SIMD_INLINE void step(const float* const (&lines)[kStrip], int word, const float* panel,
                                  Floats (&acc)[kStrip][Vectors]) {
    Floats pairs[kStrip / 2];
    TW_UNROLL_ALL
    for (int i = 0; i < kStrip; i += 2) {
      pairs[i / 2] = as<Floats>(PairBlock{load<uint64_t>(lines[i] + word), load<uint64_t>(lines[i + 1] + word)});
    }
    TW_UNROLL_ALL
    for (int index = 0; index < 2 * Vectors; ++index) {
      const Floats packed = load(panel + (index * kLanes));
      TW_UNROLL_ALL
      for (int i = 0; i < kStrip; i += 2) {
        accumulate_int8_matrix(pairs[i / 2], packed, acc[i + (index / Vectors)][index % Vectors]);
      }
    }
  }

  template <int Vectors>
  static TW_SIMD_INLINE void restore_rows(Floats (&acc)[kStrip][Vectors]) {
    TW_UNROLL_ALL
    for (int i = 0; i < kStrip; i += 2) {
      TW_UNROLL_ALL
      for (int v = 0; v < Vectors; ++v) interleave<PairBlock>(&acc[i][v], &acc[i + 1][v]);
    }
  }

 private:
  template <class Vector>
  static TW_SIMD_INLINE void interleave(void* first, void* second) {
    const auto a = load<Vector>(first);
    const auto b = load<Vector>(second);
    store(shuffle<interleaved<0>>(a, b), first);
    store(shuffle<interleaved<1>>(a, b), second);
  }
};
#endif

#ifdef TW_HAS_BF16_DOT
struct Bf16DotOp : OuterProduct<accumulate_bf16> {
  static constexpr int kPerWord = 2;
  static constexpr bool kAsStored = true;
  static constexpr bool kCorrected = false;

  static TW_SIMD_INLINE Floats add(Floats a, Floats b) { return a + b; }
};
#endif

struct Product {
  Strip strip;
  const float* panel;
  int words;  ///< This is a multiple of four.
  float* acc;
  int pitch;
  bool first;  ///< If true, the accumulators hold nothing yet.
  const float* line_corrections;
  const float* lane_corrections;
  Ahead ahead;
  /// If this is set, the first `rows` rows of sums go there with their biases, and not to the accumulators.
  float* out = nullptr;
  int64_t out_pitch = 0;
  const float* biases = nullptr;
  int rows = 0;
};

template <class Op, int Vectors>
TW_SIMD_INLINE void add_rows(const float* from, int64_t pitch, Floats (&acc)[Op::kStrip][Vectors]) {
  TW_UNROLL_ALL
  for (int i = 0; i < Op::kStrip; ++i) {
    TW_UNROLL_ALL
    for (int v = 0; v < Vectors; ++v) acc[i][v] = Op::add(acc[i][v], load(from + (i * pitch) + (v * kLanes)));
  }
}

template <class Op, int Vectors>
TW_NOINLINE void multiply(const Product& product) {
  Floats acc[Op::kStrip][Vectors];
  TW_UNROLL_ALL
  for (int i = 0; i < Op::kStrip; ++i) {
    TW_UNROLL_ALL
    for (int v = 0; v < Vectors; ++v) {
      acc[i][v] = splat(0.0F);
      if constexpr (Op::kCorrected) {
        acc[i][v] = Op::add(splat(product.line_corrections[i]), load(product.lane_corrections + (v * kLanes)));
      }
      if (!product.first && v * kLanes % 16 == 0) __builtin_prefetch(product.acc + (i * product.pitch) + (v * kLanes));
    }
  }
  const float* lines[Op::kStrip];
  TW_UNROLL_ALL
  for (int i = 0; i < Op::kStrip; ++i) lines[i] = product.strip.words + (i * product.strip.pitch);
  const float* panel = product.panel;
  uintptr_t ahead = product.ahead.start;
  for (const float* const end = lines[0] + product.words; lines[0] < end; ahead += product.ahead.bytes_in_16_words) {
    if (ahead != 0) {
      TW_UNROLL_ALL
      for (int i = 0; i < Op::kStrip; ++i) prefetch(ahead + (i * product.ahead.line_bytes));
    }
    const float* const pause = end - lines[0] > 16 ? lines[0] + 16 : end;
    do {
      TW_UNROLL_ALL
      for (int word = 0; word < 4; word += Op::kWordsPerStep) {
        Op::step(lines, word, panel + (word * Vectors * kLanes), acc);
      }
      TW_UNROLL_ALL
      for (const float*& line : lines) {
        line += 4;
        asm("" : "+r"(line));  // Otherwise GCC keeps an offset for each word of each row on the stack.
      }
      panel += 4 * Vectors * kLanes;
    } while (lines[0] < pause);
  }
  if constexpr (requires { Op::restore_rows(acc); }) Op::restore_rows(acc);
  if (!product.first) add_rows<Op>(product.acc, product.pitch, acc);
  if (std::is_same_v<Op, FloatOp> && product.out != nullptr) {
    add_rows<Op>(product.biases, 0, acc);
    return store_rows(acc, product.rows, product.out, product.out_pitch);
  }
  store_rows(acc, Op::kStrip, product.acc, product.pitch);
}

template <class Op, int Vectors = kPanelVectors>
TW_SIMD_INLINE void multiply_panel(const Product& product, int width) {
  if constexpr (Vectors > 1) {
    if (width < Vectors * kLanes) return multiply_panel<Op, Vectors - 1>(product, width);
  }
  multiply<Op, Vectors>(product);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
