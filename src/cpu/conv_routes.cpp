// The SIMD routes that take only convolutions.
#include <algorithm>
#include <bit>

#include "cpu/filter_blocks.hpp"
#include "cpu/routes.hpp"
#include "cpu/simd_route.hpp"
#include "cpu/tasks.hpp"
#include "cpu/tiling.hpp"

namespace tilewright::cpu {
namespace {

class DepthwiseRoute final : public SimdRoute<GemmProblem> {
  [[nodiscard]] std::string_view name() const override { return "depthwise"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs} | kDenseConvolutions | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    const auto filters = static_cast<uint64_t>(problem.n);
    const bool fits = std::has_single_bit(filters) && filters <= kMaxDepthwiseFilters && problem.conv.channels > 0 &&
                      problem.conv.channels <= problem.n && problem.k <= kMaxDepthwiseTaps;
    return fits ? ""
                : "it takes convolutions whose groups have 1, 2, 4 or 8 small filters, and no more channels than that";
  }

  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const override {
    const int fewest_lanes =
        std::ranges::min(targets(), {}, [](const Target& target) { return target.kernels.lanes; }).kernels.lanes;
    // A group that fills a vector needs no copy of its inputs for each lane.
    return problem.batch > 1 && (problem.n < fewest_lanes || problem.conv.channels < 4);
  }

  void run(const GemmProblem& problem, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    const int64_t outputs = problem.batch * problem.n;
    const double cycles =
        static_cast<double>(lesser<int64_t>(outputs, kDepthwiseOutputs) * (problem.k + 16)) / kernels.lanes;
    run_blocks_of_rows(ceil_div(outputs, kDepthwiseOutputs), problem.m, cycles,
                       [&](int64_t block, int64_t first, int64_t last) {
                         kernels.depthwise(problem, block * kDepthwiseOutputs, first, last, scratch());
                       });
  }
};

class PatchRoute final : public SimdRoute<GemmProblem> {
  [[nodiscard]] std::string_view name() const override { return "patch"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs, Feature::convolution_3d} | kDenseConvolutions |
           kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    return problem.is_conv && problem.k <= kMaxIndirectDepth
               ? ""
               : "it takes convolutions whose filters have at most 2048 weights";
  }

  /// `blocked` gathers each row of the im2col matrix, which only many or deep filters repay. But it packs the filters
  /// less often, which matters if the pixels are few.
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const override {
    const Kernels& kernels = blocked_target_for(problem).kernels;
    if (prefers_stream(problem, kernels)) return false;
    if (kernels.mma.is_amx) return problem.n <= kAmxSide / 2;
    const int64_t pixels =
        problem.batch_invariant ? int64_t{problem.conv.out_height} * problem.conv.out_width : problem.m;
    return problem.n <= 16 || problem.k <= 128 || (problem.k <= 640 && pixels >= 256);
  }

  /// Groups share a patch, and store their own results, only if they fill whole vectors.
  [[nodiscard]] bool suits(const Target& target, const GemmProblem& problem) const override {
    return problem.batch == 1 || problem.n >= target.kernels.lanes;
  }

  void run(const GemmProblem& problem, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    run_filter_blocks(problem, kernels, kernels.patch);
  }
};

class PlanarRoute final : public SimdRoute<Convolution> {
  [[nodiscard]] std::string_view name() const override { return "planar"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs} | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const Convolution& conv,
                                                 const DeviceFacts& /*device*/) const override {
    return PlanarConv::why_unsupported(conv);
  }

  /// The other routes transpose the image and the output. That costs less than this kernel loses on short rows, or
  /// where each element is in many products.
  [[nodiscard]] bool is_preferred(const Convolution& conv, const DeviceFacts& /*device*/) const override {
    constexpr int64_t kMostProductsPerElement = 200;
    const int last = conv.out.rank - 1;
    const int64_t depth = conv.weight.elements() / conv.weight.shape[0];
    const int64_t row = conv.out.shape[last] * (depth == conv.weight.shape[1] ? conv.out.shape[last - 1] : 1);
    return conv.image.strides[last] == 1 && conv.out.strides[last] == 1 && row > targets().front().kernels.lanes &&
           depth * conv.problem.n <= kMostProductsPerElement * (conv.weight.shape[1] + conv.problem.n);
  }

  void run(const Convolution& conv, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    const PlanarConv plan(conv);
    const auto products =
        static_cast<double>(conv.problem.n * (std::ssize(plan.offsets) + 8) * plan.y.tile * plan.pitch());
    run_ranges(plan.tiles(), products / kernels.lanes,
               [&](int64_t first, int64_t last) { kernels.planar(plan, first, last, scratch()); });
  }
};

}  // namespace

void add_conv_routes(RouteTable& table) {
  static const DepthwiseRoute depthwise;
  static const PatchRoute patch;
  static const PlanarRoute planar;
  table.add(depthwise, patch, planar);
}

}  // namespace tilewright::cpu
