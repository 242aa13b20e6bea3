// Loaders: each turns part of an operand's lines into 32-bit words, which hold a float, two int8 values as int16,
// or as many of the operand's own elements as fit.
#pragma once

#include "cpu/simd/packed_rows.hpp"
#include "cpu/simd/transpose.hpp"
#include "kernels/conv/im2col.hpp"

TW_BEGIN_TARGET;
namespace tilewright::cpu::TILEWRIGHT_TARGET {

TW_SIMD_INLINE Floats load_int8_pairs(const uint8_t* from) { return as<Floats>(load_int8_as_shorts(from)); }

inline void widen_int8_pairs(const uint8_t* from, int64_t stride, int count, float* to) {
  int i = 0;
  for (; stride == 1 && i + (2 * kLanes) <= count; i += 2 * kLanes) store(load_int8_pairs(from + i), to + (i / 2));
  for (; i < count; i += 2) {
    const int16_t pair[2] = {static_cast<int8_t>(from[i * stride]),
                             static_cast<int8_t>(i + 1 < count ? from[(i + 1) * stride] : 0)};
    std::memcpy(to + (i / 2), pair, sizeof(pair));
  }
}

/// The last vector overlaps the one before.
template <class Vector>
TW_SIMD_INLINE void copy_vectors(const uint8_t* from, int bytes, uint8_t* to) {
  constexpr int kSize = sizeof(Vector);
  for (int i = 0; i < bytes - kSize; i += kSize) store(load<Vector>(from + i), to + i);
  store(load<Vector>(from + bytes - kSize), to + bytes - kSize);
}

/// Zeros fill the last word.
template <class Element>
inline void copy_elements(const uint8_t* from, int64_t stride, int count, float* to) {
  const int bytes = count * static_cast<int>(sizeof(Element));
  auto* const target = reinterpret_cast<uint8_t*>(to);
  to[(bytes - 1) / 4] = 0.0F;
  if (stride == 1 && bytes >= kVectorBytes) return copy_vectors<Bytes>(from, bytes, target);
  if (stride == 1 && bytes >= kBlockBytes) return copy_vectors<ByteBlock>(from, bytes, target);
  for (int i = 0; i < bytes; i += sizeof(Element)) store(load<Element>(from + (i * stride)), target + i);
}

/// Makes a word for each of `count` lines that lie side by side, from the first `depth` of its elements, which are
/// `stride` apart. Zeros fill the rest of the word.
template <class Element>
void interleave_elements(const uint8_t* from, int64_t stride, int depth, int count, float* to) {
  constexpr int kSize = sizeof(Element);
  int i = 0;
  for (; depth * kSize == 4 && i + kLanes <= count; i += kLanes) {
    Words words{};
    TW_UNROLL_ALL
    for (int l = 0; l < 4 / kSize; ++l) {
      const uint8_t* const line = from + (((l * stride) + i) * kSize);
      words |= (kSize == 1 ? load_int8_as_words(line) & 0xFFU : load_uint16_as_words(line)) << (8 * kSize * l);
    }
    store(words, to + i);
  }
  for (; i < count; ++i) copy_elements<Element>(from + (i * kSize), stride, depth, to + i);
}

TW_SIMD_INLINE bool taps_touch(const ConvGeometry& conv) {
  return conv.dilation_w == 1 && conv.pixel_stride == conv.channels;
}
TW_SIMD_INLINE int32_t last_anchor_x(const ConvGeometry& conv) {
  return ((conv.out_width - 1) * conv.stride_w) - conv.pad_left;
}

/// The anchor of `row`, from that of the row before it. Within a line this takes no division.
TW_SIMD_INLINE im2col::Anchor next_anchor(const ConvGeometry& conv, im2col::Anchor before, int64_t row) {
  if (before.x >= last_anchor_x(conv)) return im2col::anchor_of(conv, row);
  return {before.offset + (conv.stride_w * conv.pixel_stride), before.z, before.y, before.x + conv.stride_w};
}

/// Evenly spaced lines of at least one vector each.
template <DType Type>
TW_SIMD_INLINE void widen_lines(const uint8_t* from, int64_t spacing, int lines, int64_t count, float* to,
                                int64_t pitch) {
  constexpr int kSize = size_of(Type);
  for (int line = 0; line < lines; ++line) {
    const uint8_t* const source = from + (line * spacing * kSize);
    float* const target = to + (line * pitch);
    int64_t i = 0;
    for (; i + (2 * kLanes) <= count; i += 2 * kLanes) {
      store(load_as<Type>(source + (i * kSize)), target + i);
      store(load_as<Type>(source + ((i + kLanes) * kSize)), target + i + kLanes);
    }
    if (i + kLanes < count) store(load_as<Type>(source + (i * kSize)), target + i);
    if (i < count) store(load_as<Type>(source + ((count - kLanes) * kSize)), target + count - kLanes);
  }
}

/// Part of the im2col rows of some neighbouring pixels of one line, straight from the image. Taps that touch in memory
/// are copied as one run.
template <DType Type>
TW_SIMD_INLINE void gather_line(const ConvGeometry& conv, const uint8_t* image, im2col::Anchor anchor, int rows,
                                im2col::Tap tap, int count, float* to, int pitch) {
  const bool touching = taps_touch(conv);
  const int64_t spacing = conv.stride_w * conv.pixel_stride;
  for (int done = 0; done < count;) {
    const int64_t taps = touching ? conv.filter_width - tap.s : 1;
    const auto run = static_cast<int>(lesser<int64_t>(count - done, (taps * conv.channels) - tap.c));
    const int64_t offset = anchor.offset + im2col::offset_of(conv, tap);
    const int64_t left = anchor.x + (tap.s * conv.dilation_w);
    const bool on_a_line = im2col::on_a_line(conv, anchor, tap);
    // Rows [first, last) meet no padding. A short run is read as a whole vector if the image's line goes on that far.
    // Later runs overwrite the excess.
    int first = 0;
    int last = on_a_line && (run >= kLanes || done + kLanes <= pitch) ? rows : 0;
    while (first < last && left + (first * int64_t{conv.stride_w}) < 0) ++first;
    for (; first < last; --last) {
      const int64_t pixels_left = conv.width - left - ((last - 1) * int64_t{conv.stride_w});
      if (pixels_left >= taps && ((pixels_left - 1) * conv.pixel_stride) + conv.channels - tap.c >= kLanes) break;
    }
    if (first < last) {
      widen_lines<Type>(address(image, Type, offset + (first * spacing)), spacing, last - first, greater(run, kLanes),
                        to + (first * pitch) + done, pitch);
    }
    for (int i = first == 0 ? last : 0; i < rows; i = i + 1 == first ? last : i + 1) {
      const int64_t x = left + (i * int64_t{conv.stride_w});
      const int64_t begin = greater<int64_t>(0, (-x * conv.channels) - tap.c);
      const int64_t end = lesser<int64_t>(on_a_line ? run : 0, ((conv.width - x) * conv.channels) - tap.c);
      float* const target = to + (i * pitch) + done;
      if (end - begin < run) fill(target, run, 0.0F);
      if (begin < end)
        widen_as<Type>(address(image, Type, offset + (i * spacing) + begin), 1, static_cast<int>(end - begin),
                       target + begin);
    }
    done += run;
    tap.c = 0;
    if (touching || ++tap.s == conv.filter_width) tap = im2col::next_filter_row(conv, tap);
  }
}

/// Part of a few rows of the im2col matrix. The geometry is a copy, which the stores cannot alias.
template <DType Type>
void gather_patches(const ConvGeometry conv, const uint8_t* image, int64_t row, int rows, int64_t k, int count,
                    float* to, int pitch) {
  const im2col::Tap tap = im2col::tap_of(conv, k);
  for (int i = 0, pixels = 0; i < rows; i += pixels) {
    const im2col::Anchor anchor = im2col::anchor_of(conv, row + i);
    pixels = lesser(rows - i, ((last_anchor_x(conv) - anchor.x) / conv.stride_w) + 1);
    gather_line<Type>(conv, image, anchor, pixels, tap, count, to + (i * pitch), pitch);
  }
}

/// The geometry of a bf16 image whose pairs of channels are taken as single words. All that it halves must be even.
inline ConvGeometry in_pairs(ConvGeometry conv) {
  conv.channels /= 2;
  for (int64_t* stride : {&conv.image_stride, &conv.frame_stride, &conv.row_stride, &conv.pixel_stride}) *stride /= 2;
  return conv;
}

/// Evenly spaced lines of words.
struct Strip {
  const float* words = nullptr;
  int64_t pitch = 0;
};

/// Where a strip's next lines lie, for the microkernel to prefetch. A start of 0 asks for nothing.
struct Ahead {
  uintptr_t start = 0;
  int64_t line_bytes = 0;
  int64_t bytes_in_16_words = 0;
};

/// A tile's share of one operand: rows of A, or weight rows, among which any `up` rows follow the gates.
class Lines {
 public:
  Lines(const GemmProblem& problem, const Tile& tile, bool weights, bool as_stored = false)
      : problem_(problem),
        matrix_(weights ? problem.w : problem.a),
        block_scales_(weights ? problem.w_block_scales : problem.a_block_scales),
        rows_per_scale_(weights ? kScaleBlock : 1),
        batch_(tile.batch),
        first_(weights ? tile.col : tile.row),
        half_(weights ? tile.cols : tile.rows),
        count_(weights && problem.gated() ? 2 * half_ : half_),
        packed_(weights && problem.is_packed),
        patches_(!weights && problem.is_conv),
        as_stored_(as_stored) {}

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] int64_t row_of(int line) const {
    return first_ + (line < half_ ? line : line - half_ + problem_.epilogue.up_offset);
  }

  /// Elements [k, k + depth) of `lines` lines, each padded with zeros to `words`. Lines past the last are zeros.
  void load(int line, int lines, int64_t k, int depth, int words, float* to, int pitch = kChunk) const {
    const int present = greater(0, lesser(lines, count_ - line));
    const bool integers = !packed_ && matrix_.dtype == DType::i8;
    if (patches_ && present > 0) load_patches(line, present, k, depth, to, pitch);
    const int done = patches_ || depth == 0 ? present : load_floats(line, present, k, depth, to, pitch);
    for (int i = done; i < present; ++i) {
      const int64_t offset = offset_of(matrix_, batch_, row_of(line + i), k);
      if (packed_) {
        visit(problem_.packed.format, [&](auto format) {
          if (as_stored_) return decode_to_bf16(format, problem_.packed, row_of(line + i), k, depth, to + (i * pitch));
          decode_weights(format, problem_.packed, row_of(line + i), k, depth, to + (i * pitch));
        });
      } else if (as_stored_) {
        (integers ? copy_elements<uint8_t> : copy_elements<uint16_t>)(address(matrix_.data, matrix_.dtype, offset),
                                                                      matrix_.col_stride, depth, to + (i * pitch));
      } else if (integers) {
        widen_int8_pairs(address(matrix_.data, DType::i8, offset), matrix_.col_stride, depth, to + (i * pitch));
      } else {
        widen(matrix_.data, matrix_.dtype, offset, matrix_.col_stride, depth, to + (i * pitch));
        if (block_scales_.data != nullptr) apply_block_scales(row_of(line + i), k, depth, to + (i * pitch));
      }
    }
    const int filled = ceil_div(depth, per_word());
    for (int i = 0; i < lines; ++i) {
      const int used = i >= present ? 0 : filled;
      if (used < words) fill(to + (i * pitch) + used, words - used, 0.0F);
    }
  }

  /// The operand's own memory, if it has rows of floats that are all there, and otherwise null.
  [[nodiscard]] Strip rows_in_place(int line, int lines, int64_t k) const {
    if (packed_ || patches_ || matrix_.dtype != DType::f32 || matrix_.col_stride != 1 || line + lines > half_)
      return {};
    return {static_cast<const float*>(matrix_.data) + offset_of(matrix_, batch_, first_ + line, k), matrix_.row_stride};
  }

  /// The operand's own memory, if that already is what `load` would make, and otherwise null.
  [[nodiscard]] Strip in_place(int line, int lines, int64_t k, int depth) const {
    if (depth == 0 || depth % 4 != 0) return {};
    const Strip strip = patches_ ? patches_in_place(line, lines, k, depth) : rows_in_place(line, lines, k);
    constexpr int kCacheWayWords = 1024;  // Rows this far apart would evict each other from L1.
    return strip.pitch % kCacheWayWords != 0 ? strip : Strip{};
  }

  /// The same for whole tile registers of stored elements, if each of their rows is one cache line.
  [[nodiscard]] Strip tiles_in_place(int line, int lines, int64_t k, int depth) const {
    constexpr int kRowBytes = 4 * kAmxSide;
    if (packed_ || patches_ || matrix_.col_stride != 1 || depth == 0 || line + lines > half_) return {};
    const int size = size_of(matrix_.dtype);
    const uint8_t* const start = address(matrix_.data, matrix_.dtype, offset_of(matrix_, batch_, first_ + line, k));
    const int64_t pitch = matrix_.row_stride * size;
    if (reinterpret_cast<uintptr_t>(start) % kRowBytes != 0 || pitch % kRowBytes != 0 || depth * size % kRowBytes != 0)
      return {};
    return {reinterpret_cast<const float*>(start), pitch / 4};
  }

  /// Whether memory holds one element of each line side by side, as a packed panel holds words.
  [[nodiscard]] bool side_by_side() const {
    return !packed_ && !patches_ && count_ == half_ && matrix_.row_stride == 1 && matrix_.col_stride != 1 &&
           (as_stored_ || matrix_.dtype != DType::i8) && block_scales_.data == nullptr;
  }

  /// The word that starts at k, from each of the first `lines` lines: where they lie if that will do, or else in `to`.
  [[nodiscard]] TW_SIMD_INLINE const float* across(int lines, int64_t k, float* to) const {
    const int present = k < problem_.k ? count_ : 0;
    if (present > 0) {
      const int64_t offset = offset_of(matrix_, batch_, first_, k);
      constexpr int kAhead = 4;  // The runs may lie too far apart for the hardware to follow.
      const int size = size_of(matrix_.dtype);
      const uintptr_t ahead =
          reinterpret_cast<uintptr_t>(matrix_.data) + ((offset + (kAhead * per_word() * matrix_.col_stride)) * size);
      for (int byte = 0; byte < present * size; byte += 64) prefetch(ahead + byte);
      if (matrix_.dtype == DType::f32 && present == lines) return static_cast<const float*>(matrix_.data) + offset;
      if (as_stored_) {
        const auto depth = static_cast<int>(lesser<int64_t>(per_word(), problem_.k - k));
        (matrix_.dtype == DType::i8 ? interleave_elements<uint8_t>
                                    : interleave_elements<uint16_t>)(address(matrix_.data, matrix_.dtype, offset),
                                                                     matrix_.col_stride, depth, present, to);
      } else {
        widen(matrix_.data, matrix_.dtype, offset, 1, present, to);
      }
    }
    if (present < lines) fill(to + present, lines - present, 0.0F);
    return to;
  }

  /// The addresses may lie outside the operand, so they are integers.
  [[nodiscard]] Ahead ahead(int line, int64_t k) const {
    if (packed_) {
      const FormatInfo format = info_of(problem_.packed.format);
      const int64_t pitch = row_pitch(problem_.k, format);
      return {reinterpret_cast<uintptr_t>(problem_.packed.codes) + (((row_of(line) * pitch) + k) * format.bits / 8),
              pitch * format.bits / 8, int64_t{2} * format.bits * per_word()};
    }
    if (patches_) return patches_ahead(line, k);
    if (matrix_.col_stride != 1) return {};
    const int size = size_of(matrix_.dtype);
    return {reinterpret_cast<uintptr_t>(matrix_.data) + (offset_of(matrix_, batch_, row_of(line), k) * size),
            matrix_.row_stride * size, int64_t{16} * size * per_word()};
  }

 private:
  [[nodiscard]] int per_word() const {
    if (as_stored_) return !packed_ && matrix_.dtype == DType::i8 ? 4 : 2;
    return !packed_ && matrix_.dtype == DType::i8 ? 2 : 1;
  }

  [[nodiscard]] Strip patches_in_place(int line, int lines, int64_t k, int depth) const {
    if (matrix_.dtype != DType::f32 || line + lines > half_) return {};
    const ConvGeometry& conv = problem_.conv;
    const im2col::Anchor anchor = im2col::anchor_of(conv, first_ + line);
    const im2col::Tap tap = im2col::tap_of(conv, k);
    const int64_t reach = (lines - 1) * int64_t{conv.stride_w};
    const int taps = ceil_div(tap.c + depth, conv.channels);
    if (taps > (taps_touch(conv) ? conv.filter_width - tap.s : 1) || anchor.x + reach > last_anchor_x(conv) ||
        !im2col::in_image(conv, anchor, tap) || anchor.x + (tap.s * conv.dilation_w) + reach + taps > conv.width) {
      return {};
    }
    const int64_t offset = (batch_ * matrix_.batch_stride) + anchor.offset + im2col::offset_of(conv, tap);
    return {static_cast<const float*>(matrix_.data) + offset, conv.stride_w * conv.pixel_stride};
  }

  /// Takes floats that need no work for each line, and returns how many of the lines those were.
  int load_floats(int line, int lines, int64_t k, int depth, float* to, int pitch) const {
    if (packed_ || matrix_.dtype != DType::f32 || line + lines > half_) return 0;
    const float* const from = static_cast<const float*>(matrix_.data) + offset_of(matrix_, batch_, first_ + line, k);
    if (matrix_.col_stride == 1 && depth >= kLanes) {
      widen_lines<DType::f32>(reinterpret_cast<const uint8_t*>(from), matrix_.row_stride, lines, depth, to, pitch);
      return lines;
    }
    if (matrix_.row_stride != 1 || lines < 4 || depth < 4) return 0;
    // The last squares overlap those before them.
    for (int next = 0; next < depth; next += 4) {
      const int l = lesser(next, depth - 4);
      for (int i = 0; i < lines; i += 4) {
        const int row = lesser(i, lines - 4);
        transpose_four(from + (l * matrix_.col_stride) + row, matrix_.col_stride, 4, to + (row * pitch) + l, pitch);
      }
    }
    return lines;
  }

  void load_patches(int line, int lines, int64_t k, int depth, float* to, int pitch) const {
    const uint8_t* const image = address(matrix_.data, matrix_.dtype, batch_ * matrix_.batch_stride);
    if (as_stored_) {
      return gather_patches<DType::f32>(in_pairs(problem_.conv), image, first_ + line, lines, k / 2, depth / 2, to,
                                        pitch);
    }
    const auto gather = matrix_.dtype == DType::f32    ? gather_patches<DType::f32>
                        : matrix_.dtype == DType::bf16 ? gather_patches<DType::bf16>
                                                       : gather_patches<DType::f16>;
    gather(problem_.conv, image, first_ + line, lines, k, depth, to, pitch);
  }

  /// k is a multiple of the lanes, so no vector crosses a block. The last one may reach into the line's padding.
  void apply_block_scales(int64_t row, int64_t k, int depth, float* values) const {
    const int64_t scale_row = row / rows_per_scale_;
    for (int i = 0; i < depth; i += kLanes) {
      store(TILEWRIGHT_TARGET::load(values + i) * splat(block_scale_in(block_scales_, scale_row, k + i)), values + i);
    }
  }

  /// Right for the first tap only, within one line of the image.
  [[nodiscard]] Ahead patches_ahead(int line, int64_t k) const {
    const ConvGeometry& conv = problem_.conv;
    const int size = size_of(matrix_.dtype);
    const int64_t offset = (batch_ * matrix_.batch_stride) + im2col::anchor_of(conv, first_ + line).offset +
                           im2col::offset_of(conv, im2col::tap_of(conv, k));
    return {reinterpret_cast<uintptr_t>(matrix_.data) + (offset * size), conv.stride_w * conv.pixel_stride * size,
            int64_t{16} * size * per_word()};
  }

  const GemmProblem& problem_;
  const MatrixRef& matrix_;
  const MatrixRef& block_scales_;
  int rows_per_scale_;
  int64_t batch_, first_;
  int half_, count_;
  bool packed_, patches_, as_stored_;
};

}  // namespace tilewright::cpu::TILEWRIGHT_TARGET
TW_END_TARGET;
