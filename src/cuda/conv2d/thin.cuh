// What the kernels for thin convolutions share. A GEMM tile would be mostly padding for these layers.
#pragma once

#include "core/alignment.hpp"
#include "cuda/launch.hpp"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/routes.hpp"
#include "kernels/epilogue/stock.hpp"

namespace tilewright::conv2d_thin {

struct Layer {
  ConvGeometry conv;
  MatrixRef x, w;
  EpilogueParams epilogue;
  int filters;  ///< One group has this many filters.

  bool vectors = false;  ///< Every vector of the output is whole, aligned, and of the input's type.

  static Layer of(const GemmProblem& problem) {
    return {problem.conv, problem.a, problem.w, problem.epilogue, static_cast<int>(problem.n)};
  }

  void look_for_vectors(int groups) {
    const int count = kChunkBytes / size_of(x.dtype);
    const MatrixRef& out = epilogue.out;
    vectors = filters % count == 0 && out.dtype == x.dtype &&
              has_vector_rows(out, groups, int64_t{conv.images} * conv.out_height * conv.out_width);
  }

  [[nodiscard]] TW_FN int taps() const { return conv.filter_height * conv.filter_width; }

  [[nodiscard]] TW_DEVICE bool holds(int y, int x_at) const {
    return static_cast<unsigned>(y) < static_cast<unsigned>(conv.height) &&
           static_cast<unsigned>(x_at) < static_cast<unsigned>(conv.width);
  }

  template <int Bytes>
  [[nodiscard]] TW_DEVICE const Bits<Bytes>* pixel(int image, int y, int x_at) const {
    return static_cast<const Bits<Bytes>*>(x.data) + (image * conv.image_stride) + (y * conv.row_stride) +
           (x_at * conv.pixel_stride);
  }

  [[nodiscard]] TW_DEVICE int output_row(int image, int y, int x_at) const {
    return (((image * conv.out_height) + y) * conv.out_width) + x_at;
  }
};

/// The epilogue after the bias, for runs of filters at several pixels. `row_of(i)` is pixel i's row, or negative.
/// Each flag is tested once for all the runs, which keeps the usual path short and in one piece.
template <DType Type, int Count, int Runs, class RowOf>
TW_DEVICE void finish_runs(const Layer& layer, int group, int filter, Array<float, Count> (&runs)[Runs], RowOf row_of) {
  const EpilogueParams& epilogue = layer.epilogue;
  const auto for_each_run = [&](const MatrixRef& matrix, auto visit) {
    const int64_t first = offset_of(matrix, group, 0, filter);
    TW_UNROLL
    for (int i = 0; i < Runs; ++i) {
      if (row_of(i) >= 0) visit(runs[i], first + (row_of(i) * matrix.row_stride));
    }
  };
  visit(epilogue.activation, [&](auto op) {
    TW_UNROLL
    for (auto& run : runs) ActivateAll<Count, /*Gates=*/false>{run.items}(op);
  });
  const int count = lesser(layer.filters - filter, Count);
  if (const MatrixRef& residual = epilogue.residual; residual.data != nullptr) {
    for_each_run(residual,
                 [&](Array<float, Count>& run, int64_t offset) { add_residual(residual, offset, count, run); });
  }
  if (layer.vectors) {
    for_each_run(epilogue.out, [&](Array<float, Count>& run, int64_t offset) {
      store_words(static_cast<Bits<size_of(Type)>*>(epilogue.out.data) + offset, encode<Type>(run));
    });
  } else {
    for_each_run(epilogue.out, [&](Array<float, Count>& run, int64_t offset) {
      TW_UNROLL
      for (int i = 0; i < Count; ++i) {
        if (i < count)
          store_float(epilogue.out.data, epilogue.out.dtype, offset + (i * epilogue.out.col_stride), run[i]);
      }
    });
  }
}

/// Cuts each image's output into tiles, and numbers them. Each frame of the output counts as an image.
struct Tiling {
  int height, width;
  int down, across;

  static Tiling of(const ConvGeometry& conv, int height, int width) {
    return {height, width, ceil_div(conv.out_height, height), ceil_div(conv.out_width, width)};
  }

  [[nodiscard]] TW_FN int64_t count(const ConvGeometry& conv) const {
    return int64_t{conv.images} * conv.out_depth * down * across;
  }

  struct Corner {
    int image, y, x;
  };
  [[nodiscard]] TW_DEVICE Corner corner(unsigned tile) const {
    return {static_cast<int>(tile / across / down), static_cast<int>(tile / across % down) * height,
            static_cast<int>(tile % across) * width};
  }

  /// Frames come fastest here, so that the tiles which read the same input frames find them in L2.
  [[nodiscard]] TW_DEVICE Corner corner_by_frames(unsigned tile, unsigned frames) const {
    Corner found = corner(tile / frames);
    found.image = static_cast<int>((found.image * frames) + (tile % frames));
    return found;
  }
};

/// Input pixels along one axis that `outputs` neighbouring outputs read.
constexpr int64_t reach(int64_t outputs, int64_t stride, int64_t taps, int64_t dilation) {
  return ((outputs - 1) * stride) + ((taps - 1) * dilation) + 1;
}

/// Leaves room in 32 bits for grid-stride loops and small products.
inline bool has_small_indices(const GemmProblem& problem) {
  return greater(problem.m, problem.n * problem.batch) < (1 << 30) && problem.k < (1 << 20);
}

}  // namespace tilewright::conv2d_thin
