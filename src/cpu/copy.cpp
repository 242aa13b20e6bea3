#include <algorithm>
#include <cstring>
#include <numeric>
#include <span>

#include "cpu/routes.hpp"
#include "cpu/targets.hpp"
#include "cpu/tasks.hpp"

namespace tilewright::cpu {
namespace {

/// The last axis is copied in pieces, so that a transposed source's cache lines serve many rows.
constexpr int64_t kPiece = 64;

template <size_t Bytes>
void copy_line(const std::byte* source, int64_t source_stride, std::byte* target, int64_t target_stride,
               int64_t present, int64_t count) {
  constexpr auto kBytes = static_cast<int64_t>(Bytes);
  if (present > 0 && source_stride == 1 && target_stride == 1) {
    std::memcpy(target, source, present * Bytes);
  } else {
    for (int64_t i = 0; i < present; ++i) {
      std::memcpy(target + (i * target_stride * kBytes), source + (i * source_stride * kBytes), Bytes);
    }
  }
  for (int64_t i = present; i < count; ++i) std::memset(target + (i * target_stride * kBytes), 0, Bytes);
}

/// The fewest columns that the SIMD kernel transposes, or more than any piece has if it cannot be used.
int64_t least_transposed(const CopyProblem& problem) {
  const int inner = problem.rank - 1;
  const bool suits = inner > 0 && problem.target_strides[inner] == 1 && problem.source_strides[inner - 1] == 1 &&
                     (problem.element_bytes == 2 || problem.element_bytes == 4) && !targets().empty();
  return suits ? 4 * targets().front().kernels.lanes / problem.element_bytes : INT64_MAX;
}

/// Columns [begin, end) of lines [first, last), which count over all axes but the last.
void copy_lines(const CopyProblem& problem, int64_t first, int64_t last, int64_t begin, int64_t end) {
  const int inner = problem.rank - 1;
  const int64_t bytes = problem.element_bytes;
  const auto copy = bytes == 1 ? copy_line<1> : bytes == 2 ? copy_line<2> : bytes == 4 ? copy_line<4> : copy_line<8>;
  const int64_t least = end <= problem.source_shape[inner] ? least_transposed(problem) : INT64_MAX;
  CopyProblem::Extents index{};
  index[inner] = begin;
  for (int64_t axis = inner - 1, rest = first; axis >= 0; rest /= problem.shape[axis--]) {
    index[axis] = rest % problem.shape[axis];
  }
  for (int64_t line = first; line < last; ++line) {
    int64_t from = 0;
    int64_t to = 0;
    bool inside = problem.source != nullptr;
    for (int axis = 0; axis <= inner; ++axis) {
      from += index[axis] * problem.source_strides[axis];
      to += index[axis] * problem.target_strides[axis];
      inside = inside && index[axis] < problem.source_shape[axis];
    }
    const std::byte* const source = inside ? static_cast<const std::byte*>(problem.source) + (from * bytes) : nullptr;
    std::byte* const target = static_cast<std::byte*>(problem.target) + (to * bytes);
    const int64_t rows = inside && end - begin >= least
                             ? std::min({last - line, problem.source_shape[inner - 1] - index[inner - 1],
                                         problem.shape[inner - 1] - index[inner - 1]})
                             : 0;
    if (rows * bytes >= 16) {
      targets().front().kernels.transpose({source, problem.source_strides[inner], target,
                                           problem.target_strides[inner - 1], rows, end - begin,
                                           problem.element_bytes});
      line += rows - 1;
      index[inner - 1] += rows - 1;
    } else {
      copy(source, problem.source_strides[inner], target, problem.target_strides[inner],
           inside ? std::clamp(problem.source_shape[inner], begin, end) - begin : 0, end - begin);
    }
    for (int axis = inner - 1; axis >= 0 && ++index[axis] == problem.shape[axis]; --axis) index[axis] = 0;
  }
}

/// Joins each pair of axes that both sides step through as one, such as an image's height and width.
void join_axes(CopyProblem& problem) {
  const auto is_whole = [&](int axis) {
    return problem.shape[axis] > 1 && problem.source_shape[axis] == problem.shape[axis];
  };
  for (int inner = 0; inner < problem.rank; ++inner) {
    for (int outer = 0; outer < problem.rank; ++outer) {
      if (outer == inner || !is_whole(inner) || !is_whole(outer) ||
          problem.source_strides[outer] != problem.shape[inner] * problem.source_strides[inner] ||
          problem.target_strides[outer] != problem.shape[inner] * problem.target_strides[inner]) {
        continue;
      }
      problem.source_shape[inner] = problem.shape[inner] *= problem.shape[outer];
      problem.source_shape[outer] = problem.shape[outer] = 1;
    }
  }
}

/// Puts the target's densest axis last, and the source's just before it.
void reorder(CopyProblem& problem) {
  const CopyProblem given = problem;
  CopyProblem::Extents places{};
  const std::span order = std::span(places).first(given.rank);
  std::iota(order.begin(), order.end(), 0);
  const auto sparsest_first = [&](std::span<int64_t> axes, const CopyProblem::Extents& strides) {
    // Unlike `sort`, this draws no false warning from GCC on so short an array.
    std::ranges::partial_sort(axes, axes.end(), std::greater(), [&](int64_t axis) {
      return given.shape[axis] == 1 ? INT64_MAX : std::abs(strides[axis]);
    });
  };
  sparsest_first(order, given.target_strides);
  sparsest_first(order.first(given.rank - 1), given.source_strides);
  for (int axis = 0; axis < given.rank; ++axis) {
    for (const auto member : {&CopyProblem::shape, &CopyProblem::source_shape, &CopyProblem::source_strides,
                              &CopyProblem::target_strides}) {
      (problem.*member)[axis] = (given.*member)[order[axis]];
    }
  }
}

}  // namespace

void copy(CopyProblem problem) {
  if (problem.rank == 0) problem.shape[0] = problem.source_shape[0] = problem.rank = 1;
  join_axes(problem);
  reorder(problem);
  const int inner = problem.rank - 1;
  const int64_t length = problem.shape[inner];
  int64_t lines = 1;
  for (int axis = 0; axis < inner; ++axis) lines *= problem.shape[axis];
  // A long line is cut too, so that a copy of few lines is still shared among threads.
  const bool is_contiguous = problem.source_strides[inner] == 1 && problem.target_strides[inner] == 1;
  const int64_t piece = lesser(length, is_contiguous ? kPiece * kPiece : kPiece);
  const int64_t band = lesser(lines, is_contiguous && length > kPiece ? 1 : kPiece);
  if (piece == 0 || band == 0) return;
  const int64_t across = ceil_div(length, piece);
  run_ranges(ceil_div(lines, band) * across, static_cast<double>(band * (piece + 16)),
             [&](int64_t first, int64_t last) {
               for (int64_t index = first; index < last; ++index) {
                 const int64_t line = index / across * band;
                 const int64_t begin = index % across * piece;
                 copy_lines(problem, line, lesser(lines, line + band), begin, lesser(length, begin + piece));
               }
             });
}

}  // namespace tilewright::cpu
