#include "kernels/gemm/direct/host/routes.hpp"

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <stdexcept>

#include "kernels/gemm/direct/host/catalogue.hpp"

namespace tilewright::gpu {
namespace {

using direct::kTile;

struct DirectPlan {
  Tiling tiling;
  bool forced_wide;
};

constexpr std::string_view kWideVariant = "index64";
constexpr int kAppleBlocks = 64;  ///< This many blocks keep an Apple GPU busy.
constexpr int kInvariantSplits = 4;

int index_of(const DirectKind& kind) {
  const auto* const found = std::ranges::find(kDirectKinds, kind);
  return found == kDirectKinds.end() ? -1 : static_cast<int>(found - kDirectKinds.begin());
}

/// Offsets are taken within one block's rows and one k tile.
bool fits_32_bits(const MatrixRef& matrix, int64_t rows) {
  constexpr int kDeepestKTile = 64;
  const double reach = (static_cast<double>(std::abs(matrix.row_stride)) * static_cast<double>(rows)) +
                       (static_cast<double>(std::abs(matrix.col_stride)) * kDeepestKTile);
  return reach * size_of(matrix.dtype) <= std::numeric_limits<int32_t>::max();
}

DirectKind wide_kind(const GemmProblem& problem) {
  DirectKind kind{.input = problem.a.dtype};
  if (problem.is_conv) {
    const bool aligned = has_vector_pixels(problem, 8 * size_of(kind.input));
    kind.source = aligned ? GemmSource::aligned_conv : GemmSource::conv;
  } else if (problem.is_packed) {
    kind.widened = problem.weight_exceeds_input_type();
    const bool general = problem.packed.block_scales != nullptr || kind.widened;
    kind.source = general ? GemmSource::block_scaled : GemmSource::packed;
  } else if (problem.has_input_block_scales()) {
    kind.source = GemmSource::dense_blocks;
  } else {
    kind.tf32 = kind.input == DType::f32 && problem.precision == Precision::fast;
  }
  return kind;
}

/// The kernel with 32-bit offsets, or -1.
int narrow_instance(const GemmProblem& problem) {
  DirectKind kind = wide_kind(problem);
  kind.narrow = true;
  const int64_t w_rows = direct::kBlock + (problem.gated() ? problem.epilogue.up_offset : 0);
  const int64_t a_rows = direct::kBlock + (problem.groups.sources != nullptr ? problem.groups.source_rows : 0);
  return fits_32_bits(problem.a, a_rows) && fits_32_bits(problem.w, w_rows) ? index_of(kind) : -1;
}

/// A multiple of every op's k tile, and for block scales of their depth.
int64_t k_unit(const GemmProblem& problem) {
  if (problem.packed.block_scales != nullptr || problem.has_input_block_scales()) return kScaleBlock;
  return size_of(problem.a.dtype) == 1 ? 64 : 32;
}

/// The depth in which the rule for split-K counts: less where 16-bit k do not lie side by side.
int64_t rule_k_tiles(const GemmProblem& problem) {
  const bool shallow = problem.a.dtype == DType::f32 || (!problem.is_packed && problem.w.col_stride != 1);
  return ceil_div(problem.k, shallow ? 16 : k_unit(problem));
}

int64_t blocks_to_fill(const DeviceFacts& device) {
  return device.kind == DeviceKind::metal ? kAppleBlocks : greater(kAppleBlocks, 4 * device.processors);
}

bool is_few_tiles_and_deep(const GemmProblem& problem, const DeviceFacts& device) {
  const int64_t tiles = tile_count(problem, kTile, kTile);
  const int64_t k_tiles = rule_k_tiles(problem);
  const int64_t blocks = blocks_to_fill(device);
  return 4 * tiles <= blocks && k_tiles >= 32 && k_tiles * blocks >= 8 * tiles * kAppleBlocks;
}

int choose_splits(const GemmProblem& problem, const DeviceFacts& device) {
  const int64_t unit = k_unit(problem);
  if (problem.batch_invariant) return split_count(problem.k, unit, kInvariantSplits);
  const int64_t wanted = lesser(rule_k_tiles(problem) / 4, blocks_to_fill(device) / tile_count(problem, kTile, kTile));
  return split_count(problem.k, unit, greater<int64_t>(2, wanted));
}

std::string_view why_no_clamp_chain(const GemmProblem& problem) {
  if (problem.epilogue.out.dtype != DType::f32) return "it keeps partial sums in the output, which must be fp32";
  return problem.m < kTile || problem.n < kTile ? "it needs M and N of at least 64" : "";
}

/// Two passes over one grid, each with half of k. The second starts from the first's accumulators.
void launch_clamp_chain(const GemmKernels& kernels, const GemmProblem& problem, const Tiling& tiling,
                        const LaunchContext& context) {
  GemmParams params = gemm_params(problem, tiling);
  params.raw = params.clamped = true;
  params.k_end = problem.k / tiling.k_unit / 2 * tiling.k_unit;
  launch_tiles(kernels, tiling.instance, params, problem.batch, context);
  params.resumes = true;
  params.k_begin = params.k_end;
  params.k_end = problem.k;
  launch_tiles(kernels, tiling.instance, params, problem.batch, context);
}

}  // namespace

std::string_view DirectRoute::name() const {
  switch (passes_) {
    case Passes::split_k: return "direct_split_k";
    case Passes::clamp_chain: return "direct_clamp_chain";
    default: return "direct";
  }
}

Features DirectRoute::features() const {
  if (passes_ == Passes::clamp_chain) return kDenseProducts | Features{Feature::f32_inputs, Feature::half_inputs};
  const Features groups =
      passes_ == Passes::single ? Features{Feature::grouped_rows, Feature::gathered_rows} : Features{};
  return kEveryInputType | kDenseProducts | kDenseConvolutions | kPackedProducts | kStockEpilogue | groups |
         Features{Feature::weight_beyond_f16, Feature::zero_points, Feature::input_block_scales,
                  Feature::convolution_3d};
}

std::string_view DirectRoute::why_unsupported(const GemmProblem& problem, const DeviceFacts& /*device*/) const {
  if (index_of(wide_kind(problem)) < 0) return "it has no kernel for this input type";
  return passes_ == Passes::clamp_chain ? why_no_clamp_chain(problem) : "";
}

bool DirectRoute::is_preferred(const GemmProblem& problem, const DeviceFacts& device) const {
  if (!eager_ || passes_ == Passes::single) return eager_;
  if (problem.batch_invariant) return false;
  if (passes_ == Passes::split_k) return is_few_tiles_and_deep(problem, device);
  const bool ragged = problem.m % kTile != 0 || problem.n % kTile != 0;
  return ragged && problem.a.dtype == DType::bf16 && problem.w.row_stride == 1 && problem.k % 16 == 0;
}

Plan DirectRoute::plan(const GemmProblem& problem, const DeviceFacts& device, std::string_view variant) const {
  if (!variant.empty() && variant != kWideVariant) {
    throw std::invalid_argument("algo: " + std::string(name()) + " has no variant '" + std::string(variant) +
                                "'; its only one is 'index64'");
  }
  const int narrow = variant.empty() ? narrow_instance(problem) : -1;
  const int instance = narrow >= 0 ? narrow : index_of(wide_kind(problem));
  const int splits = passes_ == Passes::split_k ? choose_splits(problem, device) : 0;
  return {partial_bytes(problem, splits),
          DirectPlan{{instance, kTile, kTile, k_unit(problem), splits}, !variant.empty()}};
}

std::vector<std::string> DirectRoute::variants(const GemmProblem& problem, const DeviceFacts& /*device*/) const {
  if (passes_ != Passes::single || narrow_instance(problem) < 0) return {};
  return {std::string(kWideVariant)};
}

std::string DirectRoute::variant_of(const Plan& plan) const {
  return std::string(plan.settings<DirectPlan>().forced_wide ? kWideVariant : "");
}

void DirectRoute::launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const {
  const Tiling& tiling = plan.settings<DirectPlan>().tiling;
  if (passes_ == Passes::clamp_chain) return launch_clamp_chain(kernels_, problem, tiling, context);
  launch_gemm(kernels_, problem, tiling, context);
}

}  // namespace tilewright::gpu
