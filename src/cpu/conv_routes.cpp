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
    const Kernels& kernels = targets().front().kernels;
    return problem.batch > 1 && (problem.n < fewest_lanes || problem.conv.channels < 4 ||
                                 (problem.n < kernels.lanes && reads_in_place(problem, kernels)));
  }

  /// Floats that few taps share are not worth a patch, and nor are groups whose every input has several sums.
  static bool reads_in_place(const GemmProblem& problem, const Kernels& kernels) {
    const ConvGeometry& conv = problem.conv;
    return problem.a.dtype == DType::f32 && conv.channels == problem.n && problem.n <= kernels.lanes &&
           problem.batch * problem.n % kernels.lanes == 0 &&
           (problem.n > 1 || problem.k <= 9 * int64_t{lesser(conv.stride_h, 8)} * conv.stride_w);
  }

  void run(const GemmProblem& problem, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    constexpr int64_t kWeightsInL1 = 5 * 1024;
    constexpr int64_t kLeastBand = 192, kMostRows = 1 << 30;
    const int64_t outputs = problem.batch * problem.n;
    const bool in_place = reads_in_place(problem, kernels);
    const int64_t most = in_place ? std::clamp<int64_t>(kWeightsInL1 / problem.k / kMaxLanes * kMaxLanes,
                                                        kMaxDepthwiseOutputs / 4, kMaxDepthwiseOutputs)
                                  : kDepthwiseOutputs;
    const int64_t cols = round_up(ceil_div(outputs, ceil_div(outputs, most)), kMaxLanes);
    const double cycles = static_cast<double>(lesser(outputs, cols) * (problem.k + 16)) / kernels.lanes;
    // Each thread has a band of pixels if there are enough, since a block of channels alone would crowd L2's sets.
    const int64_t blocks = ceil_div(outputs, cols);
    const int threads = threads_for(cycles * static_cast<double>(blocks * problem.m));
    const int64_t bands = greater(lesser<int64_t>(threads, problem.m / kLeastBand), ceil_div(problem.m, kMostRows));
    const int64_t band = ceil_div(problem.m, bands);
    run_blocks_of_rows(bands * blocks, band, cycles, [&](int64_t index, int64_t first, int64_t last) {
      const int64_t row = (index / blocks * band) + first;
      const int64_t col = index % blocks * cols;
      const Tile tile{.row = row,
                      .col = col,
                      .rows = static_cast<int>(lesser(last - first, problem.m - row)),
                      .cols = static_cast<int>(lesser(cols, outputs - col))};
      (in_place ? kernels.depthwise_in_place : kernels.depthwise)(problem, tile, scratch());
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
    const bool fits = std::ranges::any_of(targets(), [&](const Target& target) { return takes(target, problem); });
    return fits ? "" : "it takes convolutions whose filters have at most 2048 weights, or in bf16 on AMX 8192";
  }

  [[nodiscard]] bool takes(const Target& target, const GemmProblem& problem) const override {
    if (!problem.is_conv) return false;
    if (!target.dot_type) return problem.k <= kMaxIndirectDepth;
    return target.kernels.amx_patch != nullptr && problem.a.dtype == DType::bf16 && problem.k > 0 &&
           amx_patch_steps(problem.conv) <= kMaxAmxPatchSteps;
  }

  /// `blocked` gathers each row of the im2col matrix, which only many or deep filters repay. But it packs the filters
  /// less often, which matters if the pixels are few.
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const override {
    const Kernels& kernels = blocked_target_for(problem).kernels;
    if (prefers_stream(problem, kernels)) return false;
    const auto suits_amx = [&](const Target& target) {
      return target.dot_type && takes(target, problem) && suits(target, problem);
    };
    if (std::ranges::any_of(targets(), suits_amx)) return true;
    if (problem.k > kMaxIndirectDepth) return false;
    if (kernels.mma.is_amx) return problem.n <= kAmxSide / 2;
    return problem.n <= 16 || problem.k <= 128 || (problem.k <= 640 && pixels_of(problem) >= 256);
  }

  static int64_t pixels_of(const GemmProblem& problem) {
    return problem.batch_invariant ? int64_t{problem.conv.out_height} * problem.conv.out_width : problem.m;
  }

  /// AMX needs taps that share their inputs, and enough channels, filters and pixels for its tiles. On vectors, groups
  /// share a patch, and store their own results, only if they fill whole ones.
  [[nodiscard]] bool suits(const Target& target, const GemmProblem& problem) const override {
    if (!target.dot_type) return problem.batch == 1 || problem.n >= target.kernels.lanes;
    const ConvGeometry& conv = problem.conv;
    // `blocked` pads only the whole filter, and not each tap's channels, but it needs pairs of them.
    const bool pads_much = 4 * int64_t{conv.channels} <= 3 * round_up(int64_t{conv.channels}, kAmxChannels);
    if (pads_much && blocked_target_for(problem).kernels.mma.is_amx) return false;
    return problem.k > conv.channels && conv.channels >= kAmxChannels / 2 && problem.n > kAmxSide / 2 &&
           conv.out_height * int64_t{conv.out_width} >= 2 * kAmxSide &&
           pixels_of(problem) >= lesser<int64_t>(problem.n, 256);
  }

  void run(const GemmProblem& problem, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    if (kernels.amx_patch == nullptr) return run_filter_blocks(problem, kernels, kernels.patch);
    const int threads = threads_for_product(problem, kernels);
    const Tiling tiling = amx_patch_tiling(problem, threads);
    run_tasks(tiling.count(problem), threads,
              [&](int64_t index) { kernels.amx_patch(problem, tiling.tile(problem, index), scratch()); });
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
    if (conv.image.strides[last] != 1 || conv.out.strides[last] != 1) return false;
    if (SmallPlanes::takes(conv)) return true;
    // AMX repays the transpositions as soon as the channels and the filters fill its tiles.
    const bool has_amx =
        std::ranges::any_of(targets(), [](const Target& target) { return target.kernels.amx_patch != nullptr; });
    if (has_amx && conv.image.dtype == DType::bf16 && lesser(conv.weight.shape[1], conv.problem.n) >= kAmxChannels)
      return false;
    return row > targets().front().kernels.lanes &&
           depth * conv.problem.n <= kMostProductsPerElement * (conv.weight.shape[1] + conv.problem.n);
  }

  void run(const Convolution& conv, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    if (SmallPlanes::takes(conv)) {
      const SmallPlanes plan(conv);
      return run_ranges(plan.problem.batch * ceil_div(plan.problem.m, kernels.lanes),
                        static_cast<double>(std::ssize(plan.outputs) * (plan.problem.k + 16)),
                        [&](int64_t first, int64_t last) { kernels.small_planes(plan, first, last, scratch()); });
    }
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
