#include "kernels/gemm/pingpong/host/route.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

namespace tilewright::gpu {
namespace {

struct PingpongPlan {
  Tiling tiling;
  bool widened;  ///< E4M3 operands are multiplied as fp16.

  [[nodiscard]] std::string name() const {
    return std::to_string(tiling.rows) + "x" + std::to_string(tiling.lines) + (widened ? "_widened" : "") +
           (tiling.splits != 0 ? "_split" + std::to_string(tiling.splits) : "");
  }
};

/// A multiple of every stage's depth, and of a block scale's.
constexpr int kSplitUnit = kScaleBlock;

/// The body counts weight rows, pitches and bytes of k in 32 bits.
constexpr int64_t kLongestAxis = int64_t{1} << 29;

constexpr std::array kSplitLimits = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32};

bool serves(const PingpongKind& kind, const GemmProblem& problem, const DeviceFacts& device) {
  GemmSource source = problem.is_conv ? GemmSource::aligned_conv : GemmSource::dense;
  // The loader of `fragments` always reads a block, and with no k there is none. A dense kernel then reads no weight.
  if (problem.is_packed && problem.k > 0) source = GemmSource::block_scaled;
  return kind.input == problem.a.dtype && kind.source == source && device.architecture >= kind.least_architecture &&
         kind.shape.shared_bytes() <= device.shared_bytes;
}

/// Every kernel that serves the problem, with each number of splits.
std::vector<PingpongPlan> candidates(const GemmProblem& problem, const DeviceFacts& device) {
  const std::span kinds = pingpong_kinds(device);
  std::vector<PingpongPlan> plans;
  for (int instance = 0; instance < std::ssize(kinds); ++instance) {
    const PingpongKind& kind = kinds[instance];
    if (!serves(kind, problem, device)) continue;
    int previous = 0;
    for (const int limit : kSplitLimits) {
      const int count = split_count(problem.k, kSplitUnit, problem.batch_invariant || problem.is_grouped() ? 1 : limit);
      if (std::exchange(previous, count) == count) continue;
      const int splits = count > 1 ? count : 0;
      plans.push_back({{instance, kind.shape.rows, kind.shape.cols, kSplitUnit, splits}, kind.widened});
    }
  }
  return plans;
}

/// A rough count of one processor's cycles. Multiplying goes with a tile's area, and moving data with its edges.
double cycles(const Tiling& tiling, const GemmProblem& problem, const DeviceFacts& device) {
  constexpr double kProductBytesPerCycle = 2560;
  constexpr double kOperandBytesPerCycle = 64;
  constexpr double kOutputsPerCycle = 8;
  constexpr double kPartialBytesPerCycle = 8;
  constexpr double kLatency = 3000;
  const int rows = tiling.rows;
  const int cols = tiling.lines;
  const int splits = greater(tiling.splits, 1);
  const auto depth = static_cast<double>(round_up(ceil_div(problem.k, splits), kSplitUnit) * size_of(problem.a.dtype));
  const double block = kLatency + (rows * cols / kOutputsPerCycle) +
                       (depth * ((rows * cols / kProductBytesPerCycle) + ((rows + cols) / kOperandBytesPerCycle)));
  const auto waves = static_cast<double>(ceil_div(tile_count(problem, rows, cols) * splits, device.processors));
  const double partials =
      static_cast<double>(partial_bytes(problem, tiling.splits)) / device.processors / kPartialBytesPerCycle;
  return (waves * block) + (splits > 1 ? kLatency + partials : 0);
}

}  // namespace

std::span<const PingpongKind> pingpong_kinds(const DeviceFacts& device) {
  if (device.kind == DeviceKind::cuda) return nvidia::kKinds;
  if (device.architecture == amd::kCdna3) return amd::kKinds<amd::kCdna3>;
  if (device.architecture == amd::kCdna4) return amd::kKinds<amd::kCdna4>;
  return {};
}

std::string_view PingpongRoute::why_unsupported(const GemmProblem& problem, const DeviceFacts& device) const {
  if (std::ranges::none_of(pingpong_kinds(device), [&](const auto& kind) { return serves(kind, problem, device); })) {
    return "it needs a GPU with matrix units and 64 KiB of shared memory";
  }
  if (std::max({problem.n, problem.k, std::abs(problem.a.row_stride), std::abs(problem.w.row_stride)}) > kLongestAxis) {
    return "it needs N, K and row strides of at most 2^29";
  }
  const bool a_fits =
      problem.is_conv ? has_vector_pixels(problem) : has_vector_rows(problem.a, problem.batch, problem.m);
  if (!a_fits || !(problem.is_packed || has_vector_rows(problem.w, problem.weight_batch(), problem.n))) {
    return "it needs rows, and each pixel's channels in a group, that start on 16-byte boundaries";
  }
  return {};
}

/// `direct` reads any strides in place, which is better than a copy unless each copied byte is used many times.
bool PingpongRoute::is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const {
  constexpr double kProductsPerCopiedByte = 24;
  const double products = static_cast<double>(problem.batch * problem.m * problem.n) * static_cast<double>(problem.k);
  return static_cast<double>(problem.staged_bytes) * kProductsPerCopiedByte <= products;
}

Plan PingpongRoute::plan(const GemmProblem& problem, const DeviceFacts& device, std::string_view variant) const {
  std::vector<PingpongPlan> plans = candidates(problem, device);
  if (!variant.empty()) std::erase_if(plans, [&](const PingpongPlan& plan) { return plan.name() != variant; });
  if (plans.empty()) throw std::invalid_argument("it has no such tile or number of splits for this call");
  // sm_90 and sm_100 only emulate the FP8 form of mma.sync, by widening each operand every time that it is used.
  const bool widens = device.kind == DeviceKind::cuda && device.architecture >= 90 && device.architecture < 120;
  const PingpongPlan best = std::ranges::min(plans, {}, [&](const PingpongPlan& plan) {
    return std::pair(plan.widened != widens, cycles(plan.tiling, problem, device));
  });
  return {partial_bytes(problem, best.tiling.splits), best};
}

std::vector<std::string> PingpongRoute::variants(const GemmProblem& problem, const DeviceFacts& device) const {
  std::vector<std::string> names;
  for (const PingpongPlan& plan : candidates(problem, device)) {
    if (plan.tiling.splits <= 2) names.push_back(plan.name());
  }
  return names;
}

std::string PingpongRoute::variant_of(const Plan& plan) const { return plan.settings<PingpongPlan>().name(); }

void PingpongRoute::launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const {
  launch_gemm(kernels_, problem, plan.settings<PingpongPlan>().tiling, context);
}

}  // namespace tilewright::gpu
