// The `direct` body's loaders, which go from memory straight to registers.
//
// `next` returns the lane's part of the next k tile, in the op's operand type. With Bounded, absent rows and k from
// `depth` on are zero and their addresses are not touched. Without it everything is known to be present.
#pragma once

#include "kernels/conv/im2col.hpp"
#include "kernels/formats/weight_vec.hpp"
#include "kernels/gemm/direct/block.hpp"

namespace tilewright::direct {

/// A strided matrix. The block's base is found once, so offsets from it usually fit an `Index` of 32 bits.
template <class Op, class FragmentLayout, DType Stored, class Index, bool IsWeight, bool BlockScales = false>
class MatrixLoader {
 public:
  TW_STATIC bool kHasBlockScales = BlockScales;

  TW_FN MatrixLoader(const TW_THREAD GemmParams& params, Block block, LaneCoord coord)
      : first_k_(FragmentLayout::first_k(coord)) {
    const MatrixRef matrix = IsWeight ? params.w : params.a;
    const bool gathers = !IsWeight && params.groups.sources != nullptr;
    const int64_t first = IsWeight ? block.col : block.row;
    base_ = static_cast<const TW_GLOBAL Bits<kBytes>*>(matrix.data) +
            offset_of(matrix, block.batch, gathers ? 0 : first, block.k + first_k_);
    TW_UNROLL
    for (int i = 0; i < FragmentLayout::kRows; ++i) {
      const OperandRow row = IsWeight ? weight_at(params, block, FragmentLayout::row(coord, i))
                                      : row_at(params, block, FragmentLayout::row(coord, i));
      const int64_t index = gathers && row.present ? params.groups.sources[first + row.index] : row.index;
      offsets_[i] = static_cast<Index>(index * matrix.row_stride);
      present_ |= static_cast<uint32_t>(row.present) << i;
    }
    if constexpr (kMayTranspose) {
      bool in_fours = matrix.col_stride % 4 == 0;
      TW_UNROLL
      for (int i = 0; i < FragmentLayout::kRows; ++i)
        in_fours =
            in_fours && (i % 4 == 0 ? is_aligned(base_ + offsets_[i], 4 * kBytes) : offsets_[i] == offsets_[i - 1] + 1);
      present_ |= static_cast<uint32_t>(in_fours) << kInFours;
    }
  }

  template <bool Bounded>
  TW_FN Fragment<Op::kOperand, FragmentLayout> next(const TW_THREAD GemmParams& params, int depth) {
    const auto stride = static_cast<Index>(IsWeight ? params.w.col_stride : params.a.col_stride);
    const int count = Bounded ? depth - first_k_ : FragmentLayout::kVec;
    Fragment<Stored, FragmentLayout> stored{};
    if ((IsWeight ? params.w_vectors : params.a_vectors) && count >= FragmentLayout::kVec) {
      TW_UNROLL
      for (int i = 0; i < FragmentLayout::kRows; ++i) {
        if (!Bounded || has(i)) stored[i] = load_words<kWords>(base_ + offsets_[i]);
      }
    } else if (kMayTranspose && !Bounded && has(kInFours)) {
      stored = load_transposed(stride);
    } else {
      TW_UNROLL
      for (int i = 0; i < FragmentLayout::kRows; ++i) {
        stored[i] = gather_words<kBytes, kWords>(base_ + offsets_[i], stride, 0, !Bounded || has(i) ? count : 0);
      }
    }
    base_ += stride * Op::kDepth;
    Fragment<Op::kOperand, FragmentLayout> values;
    TW_UNROLL
    for (int i = 0; i < FragmentLayout::kRows; ++i)
      values[i] = convert<Stored, Op::kOperand, FragmentLayout::kVec>(stored[i]);
    return values;
  }

 private:
  TW_STATIC int kBytes = size_of(Stored);
  TW_STATIC int kWords = FragmentLayout::kVec * kBytes / 4;

  TW_STATIC bool kMayTranspose = IsWeight && FragmentLayout::kRows % 4 == 0;

  /// This bit of `present_` says that each four of the lane's rows are one aligned vector, as in a (K, N) weight.
  TW_STATIC int kInFours = 31;

  [[nodiscard]] TW_FN bool has(int row) const { return ((present_ >> row) & 1U) != 0; }

  [[nodiscard]] TW_FN Fragment<Stored, FragmentLayout> load_transposed(Index stride) const {
    Fragment<Stored, FragmentLayout> stored{};
    TW_UNROLL
    for (int i = 0; i < FragmentLayout::kRows / 4 * FragmentLayout::kVec; ++i) {
      const int first = i / FragmentLayout::kVec * 4;
      const int k = i % FragmentLayout::kVec;
      const Words<kBytes> four = load_words<kBytes>(base_ + offsets_[first] + (k * stride));
      TW_UNROLL
      for (int row = 0; row < 4; ++row) set_element<kBytes>(stored[first + row], k, element_of<kBytes>(four, row));
    }
    return stored;
  }

  const TW_GLOBAL Bits<kBytes>* base_;
  Array<Index, FragmentLayout::kRows> offsets_;
  uint32_t present_ = 0;
  int first_k_;
};

/// The im2col matrix. The image's border must always be tested, and that test covers the matrix's edges too.
template <class Op, DType Stored, bool Aligned>
class Im2colLoader {
  using FragmentLayout = typename Op::AFragmentLayout;

 public:
  TW_FN Im2colLoader(const TW_THREAD GemmParams& params, Block block, LaneCoord coord)
      : image_(static_cast<const TW_GLOBAL Bits<kBytes>*>(params.a.data) + (block.batch * params.a.batch_stride)),
        tap_(im2col::tap_of(params.conv, block.k + FragmentLayout::first_k(coord))) {
    TW_UNROLL
    for (int i = 0; i < FragmentLayout::kRows; ++i)
      anchors_[i] = im2col::anchor_of(params.conv, block.row + FragmentLayout::row(coord, i));
  }

  template <bool Bounded>
  TW_FN Fragment<Op::kOperand, FragmentLayout> next(const TW_THREAD GemmParams& params, int /*depth*/) {
    const Fragment<Stored, FragmentLayout> stored = Aligned || tap_.c + FragmentLayout::kVec <= params.conv.channels
                                                        ? within_tap(params.conv)
                                                        : across_taps(params.conv);
    tap_ = im2col::advance(params.conv, tap_, Op::kDepth);
    Fragment<Op::kOperand, FragmentLayout> values;
    TW_UNROLL
    for (int i = 0; i < FragmentLayout::kRows; ++i)
      values[i] = convert<Stored, Op::kOperand, FragmentLayout::kVec>(stored[i]);
    return values;
  }

 private:
  TW_STATIC int kBytes = size_of(Stored);
  TW_STATIC int kWords = FragmentLayout::kVec * kBytes / 4;

  [[nodiscard]] TW_FN Fragment<Stored, FragmentLayout> within_tap(const TW_THREAD ConvGeometry& conv) const {
    const TW_GLOBAL Bits<kBytes>* source = image_ + im2col::offset_of(conv, tap_);
    Fragment<Stored, FragmentLayout> stored{};
    TW_UNROLL
    for (int i = 0; i < FragmentLayout::kRows; ++i) {
      if (!im2col::in_image(conv, anchors_[i], tap_)) continue;
      stored[i] = Aligned ? load_words<kWords>(source + anchors_[i].offset)
                          : gather_words<kBytes, kWords>(source + anchors_[i].offset, 1, 0, FragmentLayout::kVec);
    }
    return stored;
  }

  [[nodiscard]] TW_FN Fragment<Stored, FragmentLayout> across_taps(const TW_THREAD ConvGeometry& conv) const {
    Fragment<Stored, FragmentLayout> stored{};
    im2col::Tap tap = tap_;
    TW_UNROLL
    for (int element = 0; element < FragmentLayout::kVec; ++element) {
      const TW_GLOBAL Bits<kBytes>* source = image_ + im2col::offset_of(conv, tap);
      TW_UNROLL
      for (int i = 0; i < FragmentLayout::kRows; ++i) {
        if (im2col::in_image(conv, anchors_[i], tap))
          set_element<kBytes>(stored[i], element, source[anchors_[i].offset]);
      }
      tap = im2col::advance(conv, tap, 1);
    }
    return stored;
  }

  const TW_GLOBAL Bits<kBytes>* image_;
  im2col::Tap tap_;
  Array<im2col::Anchor, FragmentLayout::kRows> anchors_;
};

/// Packed weights, decoded in registers.
template <class Op, WeightLayout Layout, bool BlockScales>
class PackedLoader {
  using FragmentLayout = typename Op::WFragmentLayout;

 public:
  TW_STATIC bool kHasBlockScales = BlockScales;

  /// An absent row repeats the block's first, whose accumulators in that place are never stored.
  TW_FN PackedLoader(const TW_THREAD GemmParams& params, Block block, LaneCoord coord)
      : k_(block.k + FragmentLayout::first_k(coord)), expert_(static_cast<int32_t>(block.batch)) {
    TW_UNROLL
    for (int i = 0; i < FragmentLayout::kRows; ++i) {
      const OperandRow row = weight_at(params, block, FragmentLayout::row(coord, i));
      rows_[i] = block.col + (row.present ? row.index : 0);
    }
  }

  template <bool Bounded>
  TW_FN Fragment<Op::kOperand, FragmentLayout> next(const TW_THREAD GemmParams& params, int /*depth*/) {
    Array<WeightVec<FragmentLayout::kVec>, FragmentLayout::kRows> vecs{};
    if (!Bounded || k_ < params.packed.k) {
      TW_UNROLL
      for (int i = 0; i < FragmentLayout::kRows; ++i)
        vecs[i] = fetch_weight_vec<Layout, FragmentLayout::kVec>(expert_of(params.packed, expert_), rows_[i], k_);
    }
    Fragment<Op::kOperand, FragmentLayout> values;
    TW_UNROLL
    for (int i = 0; i < FragmentLayout::kRows; ++i) {
      values[i] = encode<Op::kOperand>(decode_weight_vec<Layout>(params.packed, rows_[i], k_, vecs[i]));
    }
    k_ += Op::kDepth;
    return values;
  }

 private:
  Array<int64_t, FragmentLayout::kRows> rows_;
  int64_t k_;
  int32_t expert_;
};

}  // namespace tilewright::direct
