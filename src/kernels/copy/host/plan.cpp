#include "kernels/copy/host/plan.hpp"

#include <algorithm>
#include <cstdlib>
#include <span>

namespace tilewright::gpu {
namespace {

using strided_copy::Axis;
using strided_copy::Params;

/// With shorter rows, a tile is mostly empty and gathering through the cache is faster. Gathering suits short rows in
/// the target better than in the source, where each thread of a warp reads another cache line.
constexpr int kShortestTargetRow = 48, kShortestSourceRow = 16;

std::span<Axis> axes_of(Params& params) { return {params.axes, static_cast<size_t>(params.rank)}; }

bool continues(const Axis& inner, const Axis& outer) {
  return inner.extent == inner.source_extent && outer.source_stride == inner.extent * inner.source_stride &&
         outer.target_stride == inner.extent * inner.target_stride;
}

/// Orders the axes by the target's strides, and joins those that run on from each other.
void simplify(Params& params) {
  std::ranges::sort(axes_of(params), {}, [](const Axis& axis) { return std::abs(axis.target_stride); });
  int kept = 0;
  for (const Axis axis : axes_of(params)) {
    if (kept > 0 && continues(params.axes[kept - 1], axis)) {
      params.axes[kept - 1].extent *= axis.extent;
      params.axes[kept - 1].source_extent *= axis.source_extent;
    } else {
      params.axes[kept++] = axis;
    }
  }
  params.rank = kept;
}

void put_dense_axis_first(Params& params) {
  if (params.rank > 0 && params.axes[0].target_stride == 1) return;
  params.axes[params.rank++] = {1, 1, 1, 1};
  std::ranges::rotate(axes_of(params), axes_of(params).end() - 1);
}

/// Moves the source's dense axis to second place, if a tiled transpose pays.
bool arrange_transpose(Params& params, int bytes) {
  if (params.rank == 0 || params.axes[0].source_stride == 1 || params.axes[0].extent * bytes < kShortestTargetRow)
    return false;
  for (Axis& axis : axes_of(params).subspan(1)) {
    if (axis.source_stride != 1 || axis.extent * bytes < kShortestSourceRow) continue;
    std::swap(axis, params.axes[1]);
    return true;
  }
  return false;
}

int64_t entries_from(Params& params, int first_axis) {
  int64_t entries = 1;
  for (const Axis& axis : axes_of(params).subspan(first_axis)) entries *= axis.extent;
  return entries;
}

/// The most bytes by which a row of the target starts after a chunk boundary.
int64_t largest_lead(Params& params, int bytes) {
  uint64_t steps = kChunkBytes;
  for (const Axis& axis : axes_of(params).subspan(1)) steps |= static_cast<uint64_t>(axis.target_stride * bytes);
  const uint64_t grain = steps & -steps;
  return static_cast<int64_t>(kChunkBytes - grain + (address_of(params.target) % grain));
}

}  // namespace

CopyPlan plan_copy(const CopyProblem& problem) {
  CopyPlan plan{.element_bytes = std::min(problem.element_bytes, 4)};
  Params& params = plan.params;
  params.source = problem.source;
  params.target = problem.target;
  const int parts = problem.element_bytes / plan.element_bytes;
  if (parts > 1) params.axes[params.rank++] = {parts, parts, 1, 1};
  for (int i = 0; i < problem.rank; ++i) {
    const Axis axis{problem.shape[i], std::min(problem.shape[i], problem.source_shape[i]),
                    problem.source_strides[i] * parts, problem.target_strides[i] * parts};
    if (axis.extent == 0) return plan;
    if (axis.extent != 1 || axis.source_extent != 1) params.axes[params.rank++] = axis;
  }
  simplify(params);
  plan.transposes = arrange_transpose(params, plan.element_bytes);
  if (plan.transposes) {
    const int side = strided_copy::kTileChunks * kChunkBytes / plan.element_bytes;
    params.across = ceil_div(params.axes[0].extent, side);
    params.down = ceil_div(params.axes[1].extent, side);
    plan.blocks = params.across * params.down * entries_from(params, 2);
  } else {
    put_dense_axis_first(params);
    const int64_t row_bytes = params.axes[0].extent * plan.element_bytes;
    params.across = ceil_div(row_bytes + largest_lead(params, plan.element_bytes), kChunkBytes);
    params.down = entries_from(params, 1);
    plan.blocks = ceil_div(params.across * params.down, strided_copy::kThreads * strided_copy::kChunksPerThread);
  }
  return plan;
}

}  // namespace tilewright::gpu
