// The SIMD routes of matrix products. Some take convolutions too, as products.
#include <algorithm>
#include <cmath>

#include "cpu/filter_blocks.hpp"
#include "cpu/groups.hpp"
#include "cpu/routes.hpp"
#include "cpu/simd_route.hpp"
#include "cpu/tasks.hpp"
#include "cpu/tiling.hpp"

namespace tilewright::cpu {
namespace {

/// Few rows take as long as reading the weights does.
double cycles_of(const GemmProblem& problem, const Kernels& kernels) {
  const double rows_per_cycle = kernels.mma.vectors_per_cycle * kernels.mma.per_word;
  return static_cast<double>(problem.batch * problem.n) * static_cast<double>(problem.k + 16) *
         ((static_cast<double>(problem.m) / rows_per_cycle) + 2) / kernels.lanes;
}

bool can_stream(const GemmProblem& problem) {
  const bool across = problem.w.row_stride == 1 && size_of(problem.w.dtype) > 1 && !problem.gated();
  return problem.is_packed || problem.w.col_stride == 1 || across;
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
    run_filter_blocks(problem, kernels, kernels.shallow);
  }
};

}  // namespace

const Target& blocked_target_for(const GemmProblem& problem) {
  return *std::ranges::find_if(targets(), [&](const Target& target) { return multiplies(target, problem); });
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

int threads_for_product(const GemmProblem& problem, const Kernels& kernels) {
  return threads_for(cycles_of(problem, kernels));
}

void add_product_routes(RouteTable& table) {
  static const ShallowRoute shallow;
  static const StreamRoute stream;
  static const BlockedRoute blocked;
  static const GroupedRoute grouped;
  table.add(shallow, stream, blocked, grouped);
}

}  // namespace tilewright::cpu
