#include "kernels/quantize/host/route.hpp"

#include <bit>

namespace tilewright::gpu {
namespace {

constexpr std::array kThreadElements = {quantize::kVec, 2 * quantize::kVec, quantize::kHeld* quantize::kVec};

/// Threads take fewer elements until there are this many, which is about what a large GPU holds at once.
constexpr int64_t kEnoughThreads = 1 << 16;

constexpr int64_t kMostIndices = 1 << 30;

int64_t groups_of(const QuantizeRowsProblem& problem) { return ColumnGroups{problem.cols, problem.group_size}.count(); }

}  // namespace

OnePassQuantizeRoute::OnePassQuantizeRoute(Launch kernel) : CountedRoute(kThreadElements), kernel_(kernel) {}

std::string_view OnePassQuantizeRoute::why_unsupported(const QuantizeRowsProblem& problem,
                                                       const DeviceFacts& /*device*/) const {
  if (problem.x.col_stride != 1 || problem.q.col_stride != 1) return "rows must be dense";
  return greater(problem.rows * groups_of(problem), problem.cols) > kMostIndices ? "its indices are 32-bit" : "";
}

int OnePassQuantizeRoute::usual_count(const QuantizeRowsProblem& problem) const {
  int elements = kThreadElements.back();
  while (elements > kThreadElements.front() && problem.rows * problem.cols / elements < kEnoughThreads) elements /= 2;
  return elements;
}

void OnePassQuantizeRoute::launch(const QuantizeRowsProblem& problem, const Plan& plan,
                                  const LaunchContext& context) const {
  const int64_t span_cols = problem.group_size > 0 ? lesser(problem.group_size, problem.cols) : problem.cols;
  const int64_t threads = std::clamp<int64_t>(ceil_div(span_cols, plan.settings<int>()), 1, quantize::kThreads);
  kernel_({.x = problem.x,
           .q = problem.q,
           .scale = problem.scale,
           .scale_stride = problem.scale_stride,
           .scale_group_stride = problem.scale_group_stride,
           .groups = FastDivmod::of(groups_of(problem)),
           .spans = static_cast<int32_t>(problem.rows * groups_of(problem)),
           .cols = static_cast<int32_t>(problem.cols),
           .span_cols = static_cast<int32_t>(span_cols),
           .thread_bits = static_cast<int32_t>(std::bit_width(static_cast<uint32_t>(threads - 1)))},
          context);
}

}  // namespace tilewright::gpu
