// The routes that run SIMD kernels. Their variants are the targets that this processor has.
#include <algorithm>
#include <bit>
#include <cmath>
#include <memory>

#include "cpu/filter_blocks.hpp"
#include "cpu/group_norm.hpp"
#include "cpu/groups.hpp"
#include "cpu/pages.hpp"
#include "cpu/routes.hpp"
#include "cpu/targets.hpp"
#include "cpu/tasks.hpp"
#include "cpu/tiling.hpp"

namespace tilewright::cpu {
namespace {

Scratch& scratch() {
  // On one huge page, the packed block spreads evenly over L2's sets.
  struct alignas(kHugePageBytes) Page {
    Page() { prefer_huge_pages(this, sizeof(Page)); }
    Scratch scratch;
  };
  thread_local const auto page = std::make_unique<Page>();
  return page->scratch;
}

template <class Problem>
class SimdRoute : public Route<Problem> {
 public:
  [[nodiscard]] Plan plan(const Problem& problem, const DeviceFacts& /*device*/, std::string_view variant) const final {
    for (const bool must_suit : {true, false}) {
      for (const Target& target : targets()) {
        const bool is_meant = variant.empty() ? !must_suit || suits(target, problem) : variant == target.name;
        if (is_meant && takes(target, problem)) return {workspace_bytes(problem), &target};
      }
    }
    throw std::invalid_argument("this processor has no such SIMD target for these operands");
  }

  [[nodiscard]] std::vector<std::string> variants(const Problem& problem, const DeviceFacts& /*device*/) const final {
    std::vector<std::string> names;
    for (const Target& target : targets()) {
      if (takes(target, problem)) names.emplace_back(target.name);
    }
    return names;
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const final {
    return std::string(plan.settings<const Target*>()->name);
  }

  void launch(const Problem& problem, const Plan& plan, const LaunchContext& context) const final {
    run(problem, plan.settings<const Target*>()->kernels, context);
  }

 private:
  virtual void run(const Problem& problem, const Kernels& kernels, const LaunchContext& context) const = 0;

  [[nodiscard]] virtual size_t workspace_bytes(const Problem& /*problem*/) const { return 0; }

  [[nodiscard]] virtual bool takes(const Target& target, const Problem& /*problem*/) const { return !target.dot_type; }

  /// A target that does not suit the problem gives way to a later one that does.
  [[nodiscard]] virtual bool suits(const Target& /*target*/, const Problem& /*problem*/) const { return true; }
};

/// Few rows take as long as reading the weights does.
double cycles_of(const GemmProblem& problem, const Kernels& kernels) {
  const double rows_per_cycle = kernels.mma.vectors_per_cycle * kernels.mma.per_word;
  return static_cast<double>(problem.batch * problem.n) * static_cast<double>(problem.k + 16) *
         ((static_cast<double>(problem.m) / rows_per_cycle) + 2) / kernels.lanes;
}

int threads_for_product(const GemmProblem& problem, const Kernels& kernels) {
  return threads_for(cycles_of(problem, kernels));
}

bool can_stream(const GemmProblem& problem) {
  const bool across = problem.w.row_stride == 1 && size_of(problem.w.dtype) > 1 && !problem.gated();
  return problem.is_packed || problem.w.col_stride == 1 || across;
}

/// `blocked` wastes the lanes that rows do not fill. `stream` sums in another order, so choosing it by M would break
/// batch invariance.
bool prefers_stream(const GemmProblem& problem, const Kernels& kernels) {
  constexpr int kAlways = 4;
  const bool has_float_rows = problem.is_packed || (problem.w.col_stride == 1 && problem.a.dtype != DType::i8);
  // AMX takes dense weights as they are, and int4 by one look-up.
  const bool fills_tiles =
      kernels.mma.is_amx && (!problem.is_packed || info_of(problem.packed.format).scaling == Scaling::affine_groups);
  const int most = has_float_rows && !fills_tiles ? std::clamp(kernels.lanes - 1, kAlways, kMaxStreamRows) : kAlways;
  return problem.m <= most && !problem.batch_invariant;
}

/// AMX is so much faster than fp32 that it repays any loader. But block scales may not be rounded into bf16 weights,
/// and patches are gathered as whole pairs of channels.
bool suits_amx(const GemmProblem& problem) {
  if (problem.is_packed) return problem.packed.block_scales == nullptr;
  const ConvGeometry& conv = problem.conv;
  return !problem.is_conv ||
         (conv.channels | conv.pixel_stride | conv.row_stride | conv.frame_stride | conv.image_stride) % 2 == 0;
}

/// Whether the target's blocked kernel takes the problem. Some have a dot product of one type.
bool multiplies(const Target& target, const GemmProblem& problem) {
  if (!target.dot_type) return true;
  if (problem.a.dtype != target.dot_type) return false;
  if (target.kernels.mma.is_amx) return suits_amx(problem);
  // Floats from a (K, N) weight already lie as a panel needs them, and pairs of them do not.
  const bool rows_suit = problem.a.dtype == DType::i8 || problem.w.col_stride == 1;
  return !problem.is_packed && !problem.is_conv && rows_suit;
}

const Target& blocked_target_for(const GemmProblem& problem) {
  return *std::ranges::find_if(targets(), [&](const Target& target) { return multiplies(target, problem); });
}

class DotProductRoute : public SimdRoute<GemmProblem> {
  [[nodiscard]] bool takes(const Target& target, const GemmProblem& problem) const final {
    return multiplies(target, problem);
  }
};

class BlockedRoute final : public DotProductRoute {
  [[nodiscard]] std::string_view name() const override { return "blocked"; }
  [[nodiscard]] Features features() const override {
    return kEveryInputType | kDenseProducts | kDenseConvolutions | kPackedProducts | kStockEpilogue |
           Features{Feature::weight_beyond_f16, Feature::zero_points, Feature::input_block_scales,
                    Feature::convolution_3d};
  }

  void run(const GemmProblem& problem, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    const int threads = threads_for_product(problem, kernels);
    const Tiling tiling = blocked_tiling(problem, kernels, threads);
    run_tasks(tiling.count(problem), threads, [&](int64_t index) {
      kernels.blocked(problem, tiling.tile(problem, index), tiling.packs_weights, scratch());
    });
  }
};

class StreamRoute final : public SimdRoute<GemmProblem> {
  [[nodiscard]] std::string_view name() const override { return "stream"; }
  [[nodiscard]] Features features() const override {
    return kEveryInputType | kDenseProducts | kDenseConvolutions | kPackedProducts | kStockEpilogue |
           Features{Feature::weight_beyond_f16, Feature::zero_points, Feature::input_block_scales,
                    Feature::convolution_3d};
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    return can_stream(problem) ? "" : "weight rows must be contiguous";
  }

  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const override {
    return prefers_stream(problem, blocked_target_for(problem).kernels) && problem.staged_bytes == 0;
  }

  void run(const GemmProblem& problem, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    const int threads = threads_for_product(problem, kernels);
    const Tiling tiling = stream_tiling(problem, threads);
    run_tasks(tiling.count(problem), threads,
              [&](int64_t index) { kernels.stream(problem, tiling.tile(problem, index), scratch()); });
  }
};

/// Each group takes the kernel that a product of its size would, and the tiles of all groups share one round of tasks.
class GroupedRoute final : public DotProductRoute {
  struct Group {
    GemmProblem problem;
    Tiling tiling;
    bool streams = false;
    int64_t end_task = 0;
  };

  [[nodiscard]] std::string_view name() const override { return "grouped"; }
  [[nodiscard]] Features features() const override {
    return kDenseProducts | kPackedProducts | kStockEpilogue |
           Features{Feature::f32_inputs, Feature::half_inputs, Feature::weight_beyond_f16, Feature::zero_points,
                    Feature::grouped_rows};
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    return problem.is_grouped() ? "" : "it takes only rows in groups";
  }

  void run(const GemmProblem& problem, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    std::vector<Group> groups;
    double cycles = 0;
    for (int expert = 0; expert < problem.groups.count; ++expert) {
      if (problem.groups.offsets[expert] == problem.groups.offsets[expert + 1]) continue;
      cycles += cycles_of(groups.emplace_back(Group{problem_of_group(problem, expert)}).problem, kernels);
    }
    // The longest tasks come first, so that the threads end together.
    std::ranges::sort(groups, std::greater(), [](const Group& group) { return group.problem.m; });
    const int threads = threads_for(cycles);
    int64_t tasks = 0;
    for (Group& group : groups) {
      // A group is cut for twice its share of the threads, because the shares do not come out whole.
      const double share = 2 * threads * cycles_of(group.problem, kernels) / cycles;
      const int own = lesser(threads, static_cast<int>(std::ceil(share)));
      group.streams = prefers_stream(group.problem, kernels) && can_stream(problem);
      group.tiling = group.streams ? stream_tiling(group.problem, own) : blocked_tiling(group.problem, kernels, own);
      group.end_task = tasks += group.tiling.count(group.problem);
    }
    if (tasks == 0) return;
    run_tasks(tasks, threads, [&](int64_t index) {
      const Group& group = *std::ranges::upper_bound(groups, index, {}, &Group::end_task);
      const Tile tile = group.tiling.tile(group.problem, index - group.end_task + group.tiling.count(group.problem));
      if (group.streams) return kernels.stream(group.problem, tile, scratch());
      kernels.blocked(group.problem, tile, group.tiling.packs_weights, scratch());
    });
  }
};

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
    run_filter_blocks(problem, kernels, kernels.patch, scratch);
  }
};

class ShallowRoute final : public SimdRoute<GemmProblem> {
  [[nodiscard]] std::string_view name() const override { return "shallow"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs} | kDenseProducts | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    return problem.k > 0 && problem.k <= kChunk ? "" : "K must be from 1 to 256";
  }

  /// `stream` adds up a vector's lanes for each output, which only rows of several vectors repay.
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const override {
    const Target& target = blocked_target_for(problem);
    const bool streams = can_stream(problem) && prefers_stream(problem, target.kernels) && problem.k >= 32 * problem.m;
    return !target.dot_type && !streams;
  }

  void run(const GemmProblem& problem, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    run_filter_blocks(problem, kernels, kernels.shallow, scratch);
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

class Conv1dLinesRoute final : public SimdRoute<Conv1dParams> {
  [[nodiscard]] std::string_view name() const override { return "lines"; }
  [[nodiscard]] Features features() const override {
    return {Feature::packed_sequences, Feature::circular_states, Feature::packed_updates};
  }

  void run(const Conv1dParams& params, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    const int64_t tokens = params.tokens * (params.offsets.data != nullptr ? 1 : params.sequences);
    const bool along_channels = params.tokens < kernels.lanes || (params.x.row_stride == 1 && params.channels > 1);
    // Few channels at a time along tokens, so that x is still in cache when the states are taken from it.
    const int64_t step = along_channels ? kMaxConv1dChannels : kChannelUnit / 4;
    const auto channels_at = [&](int64_t channel, int64_t end) {
      return static_cast<int>(lesser(step, end - channel));
    };
    const bool split_tokens = along_channels && tokens >= kTokensToSplit;
    if (split_tokens) {
      run_ranges(tokens, static_cast<double>(params.channels) * 2, [&](int64_t first, int64_t last) {
        for (int64_t channel = 0; channel < params.channels; channel += step) {
          kernels.conv1d(params, {first, last, channel, channels_at(channel, params.channels), true}, scratch());
        }
      });
    }
    // A channel's new states come after all its outputs, which read the old ones.
    const int64_t work = split_tokens ? params.sequences : tokens + params.sequences + params.width;
    run_ranges(ceil_div(params.channels, kChannelUnit), static_cast<double>(work) * 2 * kChannelUnit,
               [&](int64_t first, int64_t last) {
                 const int64_t end = lesser(last * kChannelUnit, params.channels);
                 for (int64_t channel = first * kChannelUnit; channel < end; channel += step) {
                   const int channels = channels_at(channel, end);
                   if (!split_tokens) kernels.conv1d(params, {0, tokens, channel, channels, along_channels}, scratch());
                   kernels.conv1d_states(params, channel, channels, scratch());
                 }
               });
  }

  static constexpr int64_t kChannelUnit = 64;
  static constexpr int64_t kTokensToSplit = 1024;  ///< With fewer, tasks would spend their time loading taps.
};

class QuantizeLinesRoute final : public SimdRoute<QuantizeRowsProblem> {
  [[nodiscard]] std::string_view name() const override { return "lines"; }
  [[nodiscard]] Features features() const override { return {Feature::row_groups}; }

  void run(const QuantizeRowsProblem& problem, const Kernels& kernels,
           const LaunchContext& /*context*/) const override {
    run_ranges(problem.rows, static_cast<double>(problem.cols + 64), [&](int64_t first, int64_t last) {
      for (int64_t row = first; row < last; ++row) kernels.quantize_row(problem, row, scratch());
    });
  }
};

class NormLinesRoute final : public SimdRoute<RmsNormProblem> {
  [[nodiscard]] std::string_view name() const override { return "lines"; }
  [[nodiscard]] Features features() const override { return {}; }

  void run(const RmsNormProblem& problem, const Kernels& kernels, const LaunchContext& /*context*/) const override {
    run_ranges(problem.rows, static_cast<double>(problem.cols + 64),
               [&](int64_t first, int64_t last) { kernels.rms_norm_rows(problem, first, last, scratch()); });
  }
};

class GroupNormLinesRoute final : public SimdRoute<GroupNormProblem> {
  [[nodiscard]] std::string_view name() const override { return "lines"; }
  [[nodiscard]] Features features() const override { return {}; }

  [[nodiscard]] size_t workspace_bytes(const GroupNormProblem& problem) const override {
    return NormBlocks(problem).workspace_bytes();
  }

  void run(const GroupNormProblem& problem, const Kernels& kernels, const LaunchContext& context) const override {
    NormBlocks(problem).run(kernels, context.workspace, scratch);
  }
};

}  // namespace

void add_simd_routes(RouteTable& table) {
  if (targets().empty()) return;
  static const DepthwiseRoute depthwise;
  static const PatchRoute patch;
  static const ShallowRoute shallow;
  static const PlanarRoute planar;
  static const StreamRoute stream;
  static const BlockedRoute blocked;
  static const GroupedRoute grouped;
  static const Conv1dLinesRoute conv1d;
  static const QuantizeLinesRoute quantize_rows;
  static const NormLinesRoute rms_norm;
  static const GroupNormLinesRoute group_norm;
  table.add(depthwise, patch, planar, shallow, stream, blocked, grouped, conv1d, quantize_rows, rms_norm, group_norm);
}

}  // namespace tilewright::cpu
