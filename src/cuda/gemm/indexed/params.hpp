// What the `indexed` kernel is given. A row of the product is a pixel of an image, and a k is a channel of a filter's
// tap. A matrix is an image with no axes: its rows are the images, and its columns the channels.
//
// An element's offset is that of its row plus that of its k, so a block works out each of those once, in a table.
#pragma once

#include "kernels/common/fast_divmod.hpp"
#include "kernels/epilogue/params.hpp"

namespace tilewright::cuda::indexed {

/// Each tap of each axis has a bit of a mask. One more bit is in every k that exists, and one in every k that does not.
inline constexpr int kMostTaps = 30;
inline constexpr uint32_t kAnyK = 1U << kMostTaps, kPastK = 2U << kMostTaps;

/// An element is read only if the masks of its row and of its k share no bit. A k has the bits of its taps, and a row
/// those of the taps that fall outside the image.
struct alignas(8) Entry {
  int32_t offset;
  uint32_t mask;
};

inline constexpr int32_t kNoOutput = INT32_MIN;

struct RowOffsets {
  Entry x;
  int32_t out, residual;
};

/// One axis of the image. If it is upsampled, even and odd outputs are two phases, each with blocks of its own. Within
/// a phase, the pixel that a tap reads is again a sum of two parts.
struct Axis {
  FastDivmod outputs;  ///< A phase has this many.
  FastDivmod taps;
  int32_t extent, out_extent;  ///< The first is of the upsampled image.
  int32_t stride, before, dilation;
  int32_t upsamples;  ///< It is 0 or 1.
  int32_t x_stride, w_stride, out_stride, residual_stride;
};

/// A tensor's strides but for those of the axes. Offsets within one entry of the batch are 32-bit.
struct Operand {
  void* data = nullptr;
  DType dtype = DType::f32;
  int64_t outer_stride = 0, batch_stride = 0;
  int32_t row_stride = 0, col_stride = 0;
  bool lanes_along_cols = true;  ///< Neighbouring threads take neighbouring columns, and otherwise rows.

  [[nodiscard]] TW_FN int64_t offset_of_batch(int outer, int batch) const {
    return (outer * outer_stride) + (batch * batch_stride);
  }
};

struct Params {
  Operand x, w, out, residual;
  VectorRef bias;
  Activation activation = Activation::none;
  int32_t parts = 1;  ///< An element is the sum of this many 16-bit ones: 3 for fp32, and 2 for TF32.
  int32_t rank = 0;   ///< This counts the axes, of which the width comes first.
  Axis axes[3] = {};
  FastDivmod inner_channels;  ///< It is 1 if taps are the faster part of k, and otherwise the number of channels.
  int32_t m = 0, n = 0, k = 0;
  int32_t phase_bits = 0;  ///< Bit i of a phase is that of axis i.
  FastDivmod batch;        ///< An outer batch may lie around this one.

  // These depend on the tile. Parts of a split k take the place of the outer batch.
  FastDivmod tiles_m, tiles_n;
  int32_t k_of_block = 0, k_between_splits = 0;

  // These have no early return for what lies past an edge. nvcc 13.0 never finishes a kernel in which two branches give
  // different entries.

  [[nodiscard]] TW_FN RowOffsets row_offsets(int row, int phase) const {
    bool exists = row < m;
    RowOffsets found{{0, exists ? kPastK : ~0U}, 0, 0};
    row = exists ? row : 0;
    uint32_t bit = 1;
    TW_NO_UNROLL
    for (int i = 0; i < rank; ++i, phase >>= 1) {
      const Axis& axis = axes[i];
      const int index = axis.outputs.divmod(row);
      const int output = (index << axis.upsamples) + (phase & 1);
      exists = exists && output < axis.out_extent;
      found.x.offset += index * axis.stride * axis.x_stride;
      found.out += output * axis.out_stride;
      found.residual += output * axis.residual_stride;
      int pixel = (output * axis.stride) - axis.before;
      TW_NO_UNROLL
      for (uint32_t tap = 0; tap < axis.taps.value; ++tap, pixel += axis.dilation, bit <<= 1) {
        if (static_cast<uint32_t>(pixel) >= static_cast<uint32_t>(axis.extent)) found.x.mask |= bit;
      }
    }
    return {{found.x.offset + (row * x.row_stride), found.x.mask},
            exists ? found.out + (row * out.row_stride) : kNoOutput,
            found.residual + (row * residual.row_stride)};
  }

  [[nodiscard]] TW_FN Entry weight_row(int col) const {
    return {col < n ? col * w.row_stride : 0, col < n ? kPastK : ~0U};
  }

  struct KEntries {
    Entry x, w;
  };

  [[nodiscard]] TW_FN KEntries k_entries(int index, int end, int phase) const {
    const uint32_t mask = index < end ? kAnyK : kPastK;
    KEntries found{{0, mask}, {0, mask}};
    index = index < end ? index : 0;
    const int channel = inner_channels.divmod(index);
    uint32_t first_bit = 1;
    TW_NO_UNROLL
    for (int i = 0; i < rank; ++i, phase >>= 1) {
      const Axis& axis = axes[i];
      const int tap = axis.taps.divmod(index);
      const int pixel = (((phase & 1) * axis.stride) + (tap * axis.dilation) - axis.before) >> axis.upsamples;
      found.x.offset += pixel * axis.x_stride;
      found.x.mask |= first_bit << tap;
      found.w.offset += tap * axis.w_stride;
      first_bit <<= axis.taps.value;
    }
    found.x.offset += (channel + index) * x.col_stride;
    found.w.offset += (channel + index) * w.col_stride;
    return found;
  }
};

}  // namespace tilewright::cuda::indexed
