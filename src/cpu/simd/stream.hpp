// The product for a few rows: weights go from memory to registers once, are decoded there, and meet A in dot products.
#pragma once

#include "cpu/simd/epilogue.hpp"
#include "cpu/simd/multiply.hpp"

HWY_BEFORE_NAMESPACE();
namespace tilewright::cpu::HWY_NAMESPACE {

inline constexpr int kStreamWords = 4096;  ///< of each row of A at a time

/// A decoder reads one weight row in steps of kVectors vectors. A step of a scaled format has one scale for each lane.
struct WeightRow {
  const uint8_t* codes;
  const float* scales;
};

template <DType Type>
struct PlainDecoder {
  using Op = std::conditional_t<Type == DType::i8, IntegerOp, FloatOp>;
  static constexpr int kBits = 8 * size_of(Type);
  static constexpr int kVectors = 2;
  static constexpr int kLines = 4;  ///< weight rows read together
  static constexpr int kScaleGroup = 0;
  static constexpr float kShortfall = 1.0F;

  static HWY_INLINE void decode(const uint8_t* codes, Floats (&values)[kVectors]) {
    TW_UNROLL_ALL
    for (int v = 0; v < kVectors; ++v) {
      values[v] = Type == DType::i8 ? load_int8_pairs(codes + (v * kLanes * 2))
                                    : load_as<Type>(codes + (v * kLanes * size_of(Type)));
    }
  }
};

/// Packed 8-bit weights, which are never NaN.
template <DType Type, int ScaleGroup>
struct ByteDecoder {
  using Op = FloatOp;
  static constexpr int kBits = 8;
  static constexpr int kVectors = 4;
  static constexpr int kLines = 4;
  static constexpr int kScaleGroup = ScaleGroup;
  static constexpr float kShortfall = Type == DType::e4m3 ? kE4m3Shortfall : 1.0F;

  static HWY_INLINE void decode(const uint8_t* codes, Floats (&values)[kVectors]) {
    TW_UNROLL_ALL
    for (int v = 0; v < kVectors; ++v) {
      values[v] =
          Type == DType::e4m3 ? load_small_e4m3<false>(codes + (v * kLanes)) : load_as<DType::i8>(codes + (v * kLanes));
    }
  }

  static HWY_INLINE Floats scales(const float* scales) { return splat(*scales); }
};

/// Looks up both bytes of each code's bf16. Lane l of vector v gets element 8 l + v, so a lane stays in one group.
template <class Fp4Format>
struct Fp4Decoder {
  using Format = Fp4Format;
  using Op = FloatOp;
  static constexpr int kBits = 4;
  static constexpr int kVectors = 8;
  static constexpr int kLines = 2;
  static constexpr int kScaleGroup = Format::info().group_size;
  static constexpr float kShortfall = 1.0F;

  static HWY_INLINE void decode(const uint8_t* codes, Floats (&values)[kVectors]) {
    alignas(16) static constexpr uint8_t kOrder[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    alignas(16) static constexpr uint8_t kLow[16] = {0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0,
                                                     0, 0, 0x80, 0xC0, 0, 0x40, 0x80, 0xC0};
    alignas(16) static constexpr uint8_t kHigh[16] = {0,    0x3F, 0x3F, 0x3F, 0x40, 0x40, 0x40, 0x40,
                                                      0x80, 0xBF, 0xBF, 0xBF, 0xC0, 0xC0, 0xC0, 0xC0};
    const Bytes bytes = hn::TableLookupBytes(hn::LoadU(kU8, codes), hn::LoadDup128(kU8, kOrder));
    TW_UNROLL_ALL
    for (int odd = 0; odd < 2; ++odd) {
      const Bytes nibbles = odd == 0 ? hn::And(bytes, hn::Set(kU8, 15)) : hn::ShiftRight<4>(bytes);
      const Bytes low = hn::TableLookupBytes(hn::LoadDup128(kU8, kLow), nibbles);
      const Bytes high = hn::TableLookupBytes(hn::LoadDup128(kU8, kHigh), nibbles);
      TW_UNROLL_ALL
      for (int half = 0; half < 2; ++half) {
        const Ints pairs =
            hn::BitCast(kI32, half == 0 ? hn::InterleaveLower(kU8, low, high) : hn::InterleaveUpper(kU8, low, high));
        values[(4 * half) + odd] = from_bits(hn::ShiftLeft<16>(pairs));
        values[(4 * half) + 2 + odd] = from_bits(hn::And(pairs, hn::Set(kI32, ~0xFFFF)));
      }
    }
  }

  static HWY_INLINE Floats scales(const float* scales) {
    const Ints groups = hn::ShiftRight<kScaleGroup / 16>(hn::Iota(kI32, 0));
    return hn::TableLookupLanes(load(scales), hn::IndicesFromVec(kF32, groups));
  }
};

template <class Decoder>
class StreamTile {
 public:
  StreamTile(const GemmProblem& problem, const Tile& tile, Scratch& scratch)
      : problem_(problem), tile_(tile), weights_(problem, tile, true), scratch_(scratch) {}

  void run() {
    for (int i = 0; i < tile_.rows; ++i) fill(acc_of(i), weights_.count() + kLines + kLanes, 0.0F);
    for (int64_t k = 0; k < problem_.k; k += kDepth) {
      const auto depth = static_cast<int>(lesser<int64_t>(kDepth, problem_.k - k));
      const int whole = depth / kStep * kStep;
      load_rows(k, depth, whole);
      // The rows read together lie far apart, so that each is followed in memory by the next that is read.
      const int spacing = ceil_div(weights_.count(), kLines);
      for (int line = 0; line < spacing && whole > 0; ++line) {
        WeightRow rows[kLines];
        for (int j = 0; j < kLines; ++j) {
          rows[j] =
              open(lesser(line + (j * spacing), weights_.count() - 1), k, whole, scratch_.strip + (j * 2 * kChunk));
        }
        int i = 0;
        for (; i + 2 <= tile_.rows; i += 2) multiply<2>(rows, whole, i, line, spacing);
        if (i < tile_.rows) multiply<1>(rows, whole, i, line, spacing);
      }
      if (whole < depth) add_tails(k, depth, whole);
    }
    const TileEpilogue epilogue(problem_, tile_, scratch_);
    for (int i = 0; i < tile_.rows; ++i) epilogue.finish(i, acc_of(i));
  }

 private:
  using Op = typename Decoder::Op;
  static constexpr int kLines = Decoder::kLines;
  static constexpr int kStepWords = Decoder::kVectors * kLanes;
  static constexpr int kStep = kStepWords * Op::kPerWord;
  static constexpr int kDepth = kStreamWords * Op::kPerWord;
  static constexpr int kPitch = kStreamWords + (3 * kSlack);  ///< so that rows fall in different cache sets

  [[nodiscard]] float* row_of_a(int i) const { return scratch_.packed + (i * kPitch); }
  [[nodiscard]] float* acc_of(int i) const { return scratch_.acc + (i * 2 * kMaxLines); }

  static HWY_INLINE void add_to(float& sum, Floats lanes) { sum = hn::GetLane(Op::add(splat(sum), Op::total(lanes))); }

  void load_rows(int64_t k, int depth, int whole) {
    const int words = round_up(ceil_div(depth, Op::kPerWord), kLanes);
    Lines(problem_, tile_, false).load(0, tile_.rows, k, depth, words, row_of_a(0), kPitch);
    if constexpr (Decoder::kBits == 4) {
      for (int i = 0; i < tile_.rows; ++i) {
        for (float* step = row_of_a(i); step < row_of_a(i) + whole; step += kStep) {
          std::memcpy(scratch_.strip, step, kStep * sizeof(float));
          for (int l = 0; l < kLanes; l += 4) transpose_four(scratch_.strip + (8 * l), 8, 8, step + l, kLanes);
        }
      }
    }
  }

  HWY_INLINE WeightRow open(int line, int64_t k, int depth, float* room) const {
    const int64_t row = weights_.row_of(line);
    const MatrixRef& w = problem_.w;
    if (!problem_.is_packed) return {address(w.data, w.dtype, offset_of(w, tile_.batch, row, k)), nullptr};
    const PackedRef& packed = problem_.packed;
    const uint8_t* codes = packed.codes + (((row * packed.k) + k) * Decoder::kBits / 8);
    if constexpr (Decoder::kBits == 4) load_group_scales(typename Decoder::Format{}, packed, row, k, depth, room);
    if constexpr (Decoder::kScaleGroup == kScaleBlock) {
      for (int i = 0; i < depth; i += kScaleBlock) room[i / kScaleBlock] = block_scale_at(packed, row, k + i);
    }
    return {codes, room};
  }

  template <int Rows>
  HWY_NOINLINE void multiply(const WeightRow (&rows)[kLines], int depth, int first_row, int line, int spacing) const {
    constexpr int kStepBytes = kStep * Decoder::kBits / 8;
    constexpr int kAheadBytes = 512;
    Floats acc[kLines][Rows];
    TW_UNROLL_ALL
    for (int i = 0; i < kLines * Rows; ++i) acc[i / Rows][i % Rows] = splat(0.0F);
    const float* a = row_of_a(first_row);
    for (size_t step = 0; step < static_cast<size_t>(depth / kStep); ++step, a += kStepWords) {
      TW_UNROLL_ALL
      for (int j = 0; j < kLines; ++j) {
        const uint8_t* codes = rows[j].codes + (step * kStepBytes);
        prefetch(reinterpret_cast<uintptr_t>(codes) + kAheadBytes);
        Floats values[Decoder::kVectors];
        Decoder::decode(codes, values);
        TW_UNROLL_ALL
        for (int i = 0; i < Rows; ++i) {
          Floats sum = Decoder::kScaleGroup > 0 ? splat(0.0F) : acc[j][i];
          TW_UNROLL_ALL
          for (int v = 0; v < Decoder::kVectors; ++v) {
            sum = Op::mul_add(values[v], load(a + (i * kPitch) + (v * kLanes)), sum);
          }
          if constexpr (Decoder::kScaleGroup > 0) {
            sum = hn::MulAdd(sum, Decoder::scales(rows[j].scales + (step * kStep / Decoder::kScaleGroup)), acc[j][i]);
          }
          pin(acc[j][i] = sum);
        }
      }
    }
    TW_UNROLL_ALL
    for (int i = 0; i < kLines * Rows; ++i) {
      Floats sum = acc[i / Rows][i % Rows];
      if constexpr (Decoder::kShortfall != 1.0F) sum = hn::Mul(sum, splat(Decoder::kShortfall));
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
          sum = hn::MulAdd(splat(a[l]), load_as<Type>(first + (l * line_bytes) + (col * size_of(Type))), sum);
        }
        store(hn::Add(sum, load(acc + col)), acc + col);
      }
      for (; col < tile.cols; col += kLanes) {
        Floats sum = splat(0.0F);
        for (int l = 0; l < depth; ++l) {
          widen(first, Type, (l * w.col_stride) + col, 1, lesser(kLanes, tile.cols - col), scratch.packed);
          sum = hn::MulAdd(splat(a[l]), load(scratch.packed), sum);
        }
        store(hn::Add(sum, load(acc + col)), acc + col);
      }
    }
  }
  const TileEpilogue epilogue(problem, tile, scratch);
  for (int i = 0; i < tile.rows; ++i) epilogue.finish(i, scratch.acc + (i * kPitch));
}

/// Each family of formats has an overload.
template <class Scales>
decltype(Kernels::stream) stream_for(formats::Fp4<Scales> /*format*/, const PackedRef& /*weight*/) {
  return stream_as<Fp4Decoder<formats::Fp4<Scales>>>;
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

}  // namespace tilewright::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
