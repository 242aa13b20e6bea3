#include "core/views.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <map>
#include <span>
#include <vector>

#include "core/errors.hpp"

namespace tilewright {
namespace {

/// Up to `steps` steps of `stride` bytes.
struct Term {
  int64_t stride, steps;
};

/// Whether steps of the terms, which span `reach` bytes together and come largest first, can add up to `distance`.
bool reachable(std::span<const Term> terms, int64_t reach, int64_t distance, int64_t& budget) {
  if (terms.empty()) return distance == 0;
  const auto [stride, steps] = terms.front();
  const int64_t rest = reach - (stride * steps);
  for (int64_t taken = std::min(steps, distance / stride); taken >= 0 && distance - (taken * stride) <= rest; --taken) {
    --budget;
    if (budget < 0 || reachable(terms.subspan(1), rest, distance - (taken * stride), budget)) return true;
  }
  return false;
}

}  // namespace

TensorView TensorView::dense(const void* data, DType dtype, std::initializer_list<int64_t> shape, Device device) {
  require(shape.size() <= kMaxRank, "a view may have at most ", kMaxRank, " axes");
  TensorView view{.device = device, .rank = static_cast<int>(shape.size())};
  std::ranges::copy(shape, view.shape.begin());
  view = dense_like(view, dtype);
  view.data = const_cast<void*>(data);
  return view;
}

TensorView TensorView::permuted(std::initializer_list<int> order) const {
  TensorView view = *this;
  view.rank = 0;
  for (const int axis : order) {
    view.shape.at(view.rank) = shape.at(axis);
    view.strides.at(view.rank++) = strides.at(axis);
  }
  return view;
}

int64_t TensorView::elements() const { return extent_of(*this, 0, rank); }

TensorView dense_like(const TensorView& view, DType dtype) {
  TensorView dense{.dtype = dtype, .device = view.device, .rank = view.rank, .shape = view.shape};
  int64_t stride = 1;
  for (int axis = view.rank - 1; axis >= 0; --axis) {
    dense.strides[axis] = stride;
    const bool overflows = __builtin_mul_overflow(stride, std::max<int64_t>(view.shape[axis], 1), &stride);
    require(!overflows, "a tensor of shape ", view, " is past the limit of 2^40 elements");
  }
  return dense;
}

AxisOrder memory_order(const TensorView& view) {
  AxisOrder order{0, 1, 2, 3, 4, 5, 6, 7};
  const auto step = [&](int place) { return view.shape[order[place]] > 1 ? std::abs(view.strides[order[place]]) : 0; };
  for (int first = 0; first < view.rank; ++first) {
    for (int second = first + 1; second < view.rank; ++second) {
      if (step(first) > 0 && step(second) > step(first)) std::swap(order[first], order[second]);
    }
  }
  return order;
}

TensorView layout_like(const TensorView& view) {
  TensorView layout = dense_like(view, view.dtype);
  const AxisOrder order = memory_order(view);
  int64_t stride = 1;
  for (int place = view.rank - 1; place >= 0; --place) {
    layout.strides[order[place]] = stride;
    stride *= greater<int64_t>(view.shape[order[place]], 1);
  }
  return layout;
}

TensorView leading(const TensorView& view, int rank) {
  TensorView result = view;
  result.rank = rank;
  return result;
}

TensorView unsqueezed(const TensorView& view, int axis) {
  TensorView result = view;
  for (int moved = result.rank++; moved > axis; --moved) {
    result.shape.at(moved) = view.shape[moved - 1];
    result.strides.at(moved) = view.strides[moved - 1];
  }
  result.shape[axis] = 1;
  result.strides[axis] = 0;
  return result;
}

TensorView sliced(TensorView view, int axis, int64_t first, int64_t count, int64_t step) {
  if (count > 0) view.data = static_cast<std::byte*>(view.data) + (first * view.strides[axis] * size_of(view.dtype));
  view.shape[axis] = count;
  view.strides[axis] *= step;
  return view;
}

bool same_shape(const TensorView& a, const TensorView& b) {
  return a.rank == b.rank && std::equal(a.shape.begin(), a.shape.begin() + a.rank, b.shape.begin());
}

void require_size(std::string_view name, const TensorView& view) {
  require(view.rank >= 0 && view.rank <= kMaxRank, name, " has ", view.rank, " axes but may have ", kMaxRank);
  // Doubles cannot wrap round, and are exact up to the limits.
  double elements = 1;
  double span = 0;
  for (int axis = 0; axis < view.rank; ++axis) {
    require(view.shape[axis] >= 0, name, " has a negative extent: ", view);
    const auto extent = static_cast<double>(std::max<int64_t>(view.shape[axis], 1));
    elements *= extent;
    span += (extent - 1) * std::abs(static_cast<double>(view.strides[axis]));
  }
  require(elements <= kMaxElements, name, " has shape ", view, ", past the limit of 2^40 elements");
  require(span <= kMaxSpan, name, " has strides that reach past the limit of 2^48 elements");
}

ByteRange byte_range(const TensorView& view) {
  const int64_t size = size_of(view.dtype);
  const auto base = reinterpret_cast<intptr_t>(view.data);
  ByteRange range{.first = base, .last = base + size - 1};
  for (int axis = 0; axis < view.rank; ++axis) {
    const int64_t span = (view.shape[axis] - 1) * view.strides[axis] * size;
    (span < 0 ? range.first : range.last) += span;
  }
  return range;
}

bool overlap(const TensorView& a, const TensorView& b) {
  if (a.elements() == 0 || b.elements() == 0) return false;
  const ByteRange in_a = byte_range(a);
  const ByteRange in_b = byte_range(b);
  if (in_a.last < in_b.first || in_b.last < in_a.first) return false;

  // They meet if steps up from a's first byte and steps down from b's last one can cover the distance between.
  std::map<int64_t, int64_t, std::greater<>> steps;
  for (const TensorView* view : {&a, &b}) {
    steps[1] += size_of(view->dtype) - 1;
    for (int axis = 0; axis < view->rank; ++axis) {
      steps[std::abs(view->strides[axis]) * size_of(view->dtype)] += view->shape[axis] - 1;
    }
  }
  std::vector<Term> terms;
  for (const auto& [stride, count] : steps) {
    if (stride > 0 && count > 0) terms.push_back({.stride = stride, .steps = count});
  }
  int64_t budget = 1 << 20;
  return reachable(terms, (in_a.last - in_a.first) + (in_b.last - in_b.first), in_b.last - in_a.first, budget);
}

bool overlaps_itself(const TensorView& view) {
  if (view.elements() == 0) return false;
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    int64_t below = 0;
    for (int other = 0; other < view.rank; ++other) {
      const int64_t stride = std::abs(view.strides[other]);
      if (other != axis && stride <= std::abs(view.strides[axis])) below += stride * (view.shape[other] - 1);
    }
    if (std::abs(view.strides[axis]) <= below) return true;
  }
  return false;
}

MatrixRef matrix_of(const TensorView& view) {
  const auto stride = [&](int from_end) { return view.rank >= from_end ? view.strides[view.rank - from_end] : 0; };
  return {.data = view.data,
          .batch_stride = stride(3),
          .row_stride = stride(2),
          .col_stride = stride(1),
          .dtype = view.dtype};
}

CopyProblem copy_between(const TensorView& source, const TensorView& target) {
  return {.source = source.data,
          .target = target.data,
          .element_bytes = size_of(target.dtype),
          .rank = target.rank,
          .shape = target.shape,
          .source_shape = source.shape,
          .source_strides = source.strides,
          .target_strides = target.strides};
}

}  // namespace tilewright
