// Arithmetic on shapes and strides.
#pragma once

#include <string_view>

#include <tilewright/tensor.hpp>

#include "core/problem.hpp"

namespace tilewright {

/// The same shape, row-major, with no gaps and no data.
TensorView dense_like(const TensorView& view, DType dtype);

using AxisOrder = std::array<int, kMaxRank>;

/// A view's axes from the slowest in memory to the fastest. Those that are never stepped along keep their places.
AxisOrder memory_order(const TensorView& view);

/// A result with no gaps, whose axes lie in the same order as the view's.
TensorView layout_like(const TensorView& view);

/// A view's first `rank` axes.
TensorView leading(const TensorView& view, int rank);

/// Inserts an axis of extent 1.
TensorView unsqueezed(const TensorView& view, int axis);

/// Keeps `count` indices of an axis, `step` apart.
TensorView sliced(TensorView view, int axis, int64_t first, int64_t count, int64_t step = 1);

bool same_shape(const TensorView& a, const TensorView& b);

/// The product of the extents of axes [first, last).
inline int64_t extent_of(const TensorView& view, int first, int last) {
  int64_t product = 1;
  for (int axis = first; axis < last; ++axis) product *= view.shape[axis];
  return product;
}

/// The one stride that steps through axes [first, last), if there is one. It is 0 where there is nothing to step over.
inline std::optional<int64_t> collapse(const TensorView& view, int first, int last) {
  if (extent_of(view, first, last) == 0) return 0;
  int64_t stride = 0;
  int64_t covered = 1;
  for (int axis = last - 1; axis >= first; --axis) {
    if (view.shape[axis] == 1) continue;
    if (covered == 1) stride = view.strides[axis];
    if (view.strides[axis] != stride * covered) return std::nullopt;
    covered *= view.shape[axis];
  }
  return stride;
}

/// Throws std::invalid_argument if a view's rank, extents or strides are past the limits of tensor.hpp. The other
/// functions here assume that they are not.
void require_size(std::string_view name, const TensorView& view);

struct ByteRange {
  int64_t first, last;

  bool operator==(const ByteRange&) const = default;
};

/// The addresses of the lowest and the highest byte of a view that is not empty.
ByteRange byte_range(const TensorView& view);

/// Whether two views share a byte. Layouts too tangled to decide quickly are said to.
bool overlap(const TensorView& a, const TensorView& b);

/// Whether some axis fails to step over all those with smaller strides.
bool overlaps_itself(const TensorView& view);

/// A view of rank 3 or less, its axes aligned to the right.
MatrixRef matrix_of(const TensorView& view);

/// Where the target is larger than the source, zeros are written.
CopyProblem copy_between(const TensorView& source, const TensorView& target);

}  // namespace tilewright
