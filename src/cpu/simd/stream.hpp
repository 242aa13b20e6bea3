// The product for a few rows: weights go from memory to registers once, are decoded there, and meet A in dot products.
#pragma once

#include "cpu/simd/decoders.hpp"
#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/multiply.hpp"
#include "cpu/simd/transpose.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

inline constexpr int kStreamWords = 4096;  ///< This many words of each row of A are taken at a time.

template <class Decoder>
class StreamTile {
 public:
  StreamTile(const GemmProblem& problem, const Tile& tile, Scratch& scratch)
      : problem_(problem), tile_(tile), weights_(problem, tile, true), scratch_(scratch) {}

  void run() {
    for (int i = 0; i < tile_.rows; ++i) fill(acc_of(i), weights_.count() + kLines + kLanes, 0.0F);
    for (int64_t k = 0; k < problem_.k; k += kDepth) {
      const auto depth = static_cast<int>(lesser<int64_t>(kDepth, problem_.k - k));
      const int whole = extent_in_steps(depth);
      load_rows(k, depth, whole);
      // The rows read together lie far apart, so that each is followed in memory by the next that is read.
      const int spacing = ceil_div(weights_.count(), kLines);
      for (int line = 0; line < spacing && whole > 0; ++line) {
        WeightRow rows[kLines];
        for (int j = 0; j < kLines; ++j) {
          rows[j] = open(lesser(line + (j * spacing), weights_.count() - 1), k, lesser(depth, whole),
                         scratch_.strip + (j * 2 * kChunk));
        }
        int i = 0;
        if constexpr (kRegisters >= 32) {
          for (; i + 4 <= tile_.rows; i += 4) multiply<4>(rows, whole, i, line, spacing);
        }
        for (; i + 2 <= tile_.rows; i += 2) multiply<2>(rows, whole, i, line, spacing);
        if (i < tile_.rows) multiply<1>(rows, whole, i, line, spacing);
      }
      if (whole < depth) add_tails(k, depth, whole);
    }
    const TileEpilogue epilogue(problem_, tile_, scratch_);
    epilogue.finish(0, tile_.rows, acc_of(0), acc_of(1) - acc_of(0));
  }

 private:
  using Op = typename Decoder::Op;
  static constexpr int kLines = Decoder::kLines;
  static constexpr int kStepWords = Decoder::kVectors * kLanes;
  static constexpr int kStep = kStepWords * Op::kPerWord;
  static constexpr int kDepth = kStreamWords * Op::kPerWord;
  static constexpr int kPitch = kStreamWords + (3 * kSlack);  ///< The slack puts rows in different cache sets.
  static_assert(kMaxStreamRows * kPitch <= kPackedWords && kMaxStreamRows <= kMaxLanes);

  [[nodiscard]] float* row_of_a(int i) const { return scratch_.packed + (i * kPitch); }
  [[nodiscard]] float* acc_of(int i) const { return scratch_.acc + (i * 2 * kMaxLines); }

  static TW_SIMD_INLINE void add_to(float& sum, Floats lanes) { sum = Op::add(splat(sum), Op::total(lanes))[0]; }

  /// A 4-bit step is long, so a row's last one overlaps the one before, where it meets zeros of A. Other types cannot
  /// do that, since they may hold infinities.
  [[nodiscard]] int extent_in_steps(int depth) const {
    if constexpr (Decoder::kBits == 4) {
      if (depth >= kStep) return static_cast<int>(row_pitch(depth, info_of(problem_.packed.format)));
    }
    return depth / kStep * kStep;
  }

  void load_rows(int64_t k, int depth, int whole) {
    const int words = round_up(ceil_div(greater(depth, whole), Op::kPerWord), kLanes);
    Lines(problem_, tile_, false).load(0, tile_.rows, k, depth, words, row_of_a(0), kPitch);
    if constexpr (Decoder::kBits == 4) {
      for (int i = 0; i < tile_.rows; ++i) {
        for (int start = 0; start < whole; start += kStep) {
          float* const step = row_of_a(i) + start;
          const int overlap = greater(0, start + kStep - whole);
          std::memcpy(scratch_.strip + overlap, step, (kStep - overlap) * sizeof(float));
          fill(scratch_.strip, overlap, 0.0F);
          for (int l = 0; l < kLanes; l += 4) transpose_four(scratch_.strip + (8 * l), 8, 8, step + l, kLanes);
        }
      }
    }
  }

  TW_SIMD_INLINE WeightRow open(int line, int64_t k, int depth, float* room) const {
    const int64_t row = weights_.row_of(line);
    const PackedRef& packed = problem_.packed;
    if constexpr (Decoder::kBits == 4) {
      return Decoder::open(packed, row, k, depth, room);
    } else {
      for (int i = 0; Decoder::kScaleGroup > 0 && i < depth; i += kScaleBlock) {
        room[i / kScaleBlock] = problem_.is_packed ? block_scale_at(packed, row, k + i)
                                                   : block_scale_in(problem_.w_block_scales, row / kScaleBlock, k + i);
      }
      const MatrixRef& w = problem_.w;
      return {problem_.is_packed ? packed.codes + ((row * packed.k) + k)
                                 : address(w.data, w.dtype, offset_of(w, tile_.batch, row, k)),
              room};
    }
  }

  /// Adds the step at k of `Count` weight rows. A scaled step is summed apart first, in `Chains` sums for each output.
  template <int Count, int Chains, int Rows>
  static TW_SIMD_INLINE void add_step(const WeightRow* rows, size_t k, const float* a, Floats (*acc)[Rows]) {
    constexpr int kAheadBytes = 512;
    constexpr bool kScaled = Decoder::kScaleGroup > 0;
    const size_t group = kScaled ? k / greater(Decoder::kScaleGroup, 1) : 0;
    Decoder steps[Count];
    TW_UNROLL_ALL
    for (int j = 0; j < Count; ++j) {
      const uint8_t* const codes = rows[j].codes + (k * Decoder::kBits / 8);
      prefetch(reinterpret_cast<uintptr_t>(codes) + kAheadBytes);
      steps[j].read({codes, rows[j].scales + group});
    }
    Floats sums[Count][Rows][Chains];
    TW_UNROLL_ALL
    for (int turn = 0; turn < Decoder::kVectors; ++turn) {
      // The two halves of a step take turns, since vectors that lie half a step apart share constants.
      const int v = (turn / 2) + (turn % 2 * Decoder::kVectors / 2);
      TW_UNROLL_ALL
      for (int j = 0; j < Count; ++j) {
        const Floats values = steps[j].values(v);
        TW_UNROLL_ALL
        for (int i = 0; i < Rows; ++i) {
          const Floats inputs = load(a + (i * kPitch) + (v * kLanes));
          Floats& sum = kScaled ? sums[j][i][turn % Chains] : acc[j][i];
          pin(sum = kScaled && turn < Chains ? values * inputs : Op::mul_add(values, inputs, sum));
        }
      }
    }
    if constexpr (kScaled) {
      TW_UNROLL_ALL
      for (int j = 0; j < Count; ++j) {
        const Floats scales = Decoder::scales(rows[j].scales + group);
        TW_UNROLL_ALL
        for (int i = 0; i < Rows; ++i) {
          accumulate(Chains == 2 ? sums[j][i][0] + sums[j][i][Chains - 1] : sums[j][i][0], scales, acc[j][i]);
        }
      }
    }
  }

  template <int Rows>
  TW_NOINLINE void multiply(const WeightRow (&rows)[kLines], int depth, int first_row, int line, int spacing) const {
    // A 4-bit step is a long chain of sums, so four chains run side by side where the registers allow.
    constexpr bool kLong = Decoder::kBits == 4;
    constexpr int kTogether = kLong && (Rows == 1 || (Rows == 2 && sizeof(Decoder) < 4 * sizeof(Floats))) ? 2 : 1;
    constexpr int kChains = kLong && Rows == 1 ? 2 : 1;
    Floats acc[kLines][Rows];
    TW_UNROLL_ALL
    for (int i = 0; i < kLines * Rows; ++i) acc[i / Rows][i % Rows] = splat(0.0F);
    const float* a = row_of_a(first_row);
    for (int next = 0; next < depth; next += kStep, a += kStepWords) {
      const size_t k = kLong ? lesser(next, depth - kStep) : next;
      TW_UNROLL_ALL
      for (int j = 0; j < kLines; j += kTogether) add_step<kTogether, kChains>(rows + j, k, a, acc + j);
    }
    TW_UNROLL_ALL
    for (int i = 0; i < kLines * Rows; ++i) {
      Floats sum = acc[i / Rows][i % Rows];
      if constexpr (Decoder::kShortfall != 1.0F) sum = sum * splat(Decoder::kShortfall);
      add_to(acc_of(first_row + (i % Rows))[line + (i / Rows * spacing)], sum);
    }
  }

  /// What is left of each row after its last whole step.
  void add_tails(int64_t k, int depth, int whole) {
    const int words = round_up(ceil_div(depth - whole, Op::kPerWord), kLanes);
    for (int line = 0; line < weights_.count(); ++line) {
      weights_.load(line, 1, k + whole, depth - whole, words, scratch_.strip);
      for (int i = 0; i < tile_.rows; ++i) {
        const float* a = row_of_a(i) + (whole / Op::kPerWord);
        Floats sum = splat(0.0F);
        for (int l = 0; l < words; l += kLanes) sum = Op::mul_add(load(scratch_.strip + l), load(a + l), sum);
        add_to(acc_of(i)[line], sum);
      }
    }
  }

  const GemmProblem& problem_;
  const Tile& tile_;
  Lines weights_;
  Scratch& scratch_;
};

template <class Decoder>
void stream_as(const GemmProblem& problem, const Tile& tile, Scratch& scratch) {
  StreamTile<Decoder>(problem, tile, scratch).run();
}

/// For float weights stored as (K, N). Each of their lines is added to the rows of sums, a few lines at a time.
template <DType Type>
void stream_across(const GemmProblem& problem, const Tile& tile, Scratch& scratch) {
  constexpr int kLines = 8;
  constexpr int kPitch = kMaxLines + kSlack;
  const MatrixRef& w = problem.w;
  const Lines rows(problem, tile, false);
  const int whole = tile.cols / kLanes * kLanes;
  fill(scratch.acc, tile.rows * kPitch, 0.0F);
  for (int64_t k = 0; k < problem.k; k += kLines) {
    const auto depth = static_cast<int>(lesser<int64_t>(kLines, problem.k - k));
    rows.load(0, tile.rows, k, depth, kLines, scratch.strip);
    const uint8_t* const first = address(w.data, Type, offset_of(w, tile.batch, tile.col, k));
    const int64_t line_bytes = w.col_stride * size_of(Type);
    for (int i = 0; i < tile.rows; ++i) {
      const float* const a = scratch.strip + (i * kChunk);
      float* const acc = scratch.acc + (i * kPitch);
      int col = 0;
      for (; depth == kLines && col < whole; col += kLanes) {
        Floats sum = splat(0.0F);
        TW_UNROLL_ALL
        for (int l = 0; l < kLines; ++l) {
          sum = mul_add(splat(a[l]), load_as<Type>(first + (l * line_bytes) + (col * size_of(Type))), sum);
        }
        store(sum + load(acc + col), acc + col);
      }
      for (; col < tile.cols; col += kLanes) {
        Floats sum = splat(0.0F);
        for (int l = 0; l < depth; ++l) {
          widen(first, Type, (l * w.col_stride) + col, 1, lesser(kLanes, tile.cols - col), scratch.packed);
          sum = mul_add(splat(a[l]), load(scratch.packed), sum);
        }
        store(sum + load(acc + col), acc + col);
      }
    }
  }
  const TileEpilogue epilogue(problem, tile, scratch);
  epilogue.finish(0, tile.rows, scratch.acc, kPitch);
}

/// Each family of formats has an overload.
template <class Scales>
decltype(Kernels::stream) stream_for(formats::Fp4<Scales> /*format*/, const PackedRef& /*weight*/) {
  return stream_as<Fp4Decoder<formats::Fp4<Scales>>>;
}

template <class Format>
  requires(Format::info().scaling == Scaling::affine_groups)
decltype(Kernels::stream) stream_for(Format /*format*/, const PackedRef& weight) {
  switch (weight.group_span) {
    case 32: return stream_as<AffineDecoder<Format, 32>>;
    case 64: return stream_as<AffineDecoder<Format, 64>>;
    default: return stream_as<AffineDecoder<Format, group_word::kLongestSpan>>;
  }
}

template <class Format>
  requires(Format::info().bits == 8)
decltype(Kernels::stream) stream_for(Format /*format*/, const PackedRef& weight) {
  constexpr DType kType = Format::info().code_type;
  return weight.block_scales != nullptr ? stream_as<ByteDecoder<kType, kScaleBlock>> : stream_as<ByteDecoder<kType, 0>>;
}

inline decltype(Kernels::stream) stream_for(const GemmProblem& problem) {
  if (problem.is_packed) {
    return visit(problem.packed.format, [&](auto format) { return stream_for(format, problem.packed); });
  }
  if (problem.has_input_block_scales()) return stream_as<PlainDecoder<DType::e4m3, kScaleBlock>>;
  const bool across = problem.w.col_stride != 1;
  switch (problem.a.dtype) {
    case DType::f32: return across ? stream_across<DType::f32> : stream_as<PlainDecoder<DType::f32>>;
    case DType::bf16: return across ? stream_across<DType::bf16> : stream_as<PlainDecoder<DType::bf16>>;
    case DType::f16: return across ? stream_across<DType::f16> : stream_as<PlainDecoder<DType::f16>>;
    case DType::e4m3: return stream_as<PlainDecoder<DType::e4m3>>;
    default: return stream_as<PlainDecoder<DType::i8>>;
  }
}

inline void stream(const GemmProblem& problem, const Tile& tile, Scratch& scratch) {
  stream_for(problem)(problem, tile, scratch);
}

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
