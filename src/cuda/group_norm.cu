// The route "slabs", for tensors so small that launches count. A block takes a slab: some pixels of whole groups. If
// that is all of their pixels, one launch does both passes. Otherwise the first leaves each slab's moments in the
// workspace, and each block of the second merges them for itself. A variant is the most slabs of a group.
#include <numeric>

#include "core/counted_route.hpp"
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/routes.hpp"
#include "kernels/common/visit_type.hpp"
#include "kernels/epilogue/stock.hpp"
#include "kernels/group_norm/host/statistics.hpp"

namespace tilewright::moments {
namespace {

constexpr int kThreads = 512;
constexpr int kTeam = 16;  ///< This many lanes merge one group's parts.
constexpr std::array kSlabs = {1, 4, 16, 64, 256};

/// With a known type, no load waits for a branch.
template <DType Type>
struct ElementOf : Element {
  static TW_FN Raw load(MatrixRef x, int64_t offset) { return load_float(x.data, Type, offset); }
  static TW_FN void store(MatrixRef out, int64_t offset, Array<float, 1> values) {
    store_float(out.data, Type, offset, values[0]);
  }
};

struct Slabs {
  GroupNormProblem problem;
  Moments* slab_moments;  ///< These are (image, group, slab).
  int slabs;
  int block_groups, group_blocks;
  int group_channels, part_channels;
  int columns, lanes;  ///< A block has a thread for each vector of its channels, in each lane of pixels.
  int vectors;         ///< A channel lies in this many.
  int vector_pixels, vector_channels;
  bool channels_last;
  bool sums, normalizes;

  // Shared memory holds each group's moments, and then the threads' parts by (part of the channels, lane).
  [[nodiscard]] TW_FN int group_parts() const { return group_channels / part_channels * lanes; }
  [[nodiscard]] int shared_bytes() const {
    return static_cast<int>(sizeof(Moments)) * block_groups * (1 + group_parts());
  }
};

/// Every thread must call this. Each group's `count` parts lie together.
TW_DEVICE void merge_groups(const Moments* parts, int count, int groups, Moments* merged) {
  const auto lane = static_cast<int>(threadIdx.x % kTeam);
  for (int first = 0; first < groups; first += static_cast<int>(blockDim.x) / kTeam) {
    const int group = first + static_cast<int>(threadIdx.x / kTeam);
    Moments own{};
    if (group < groups && lane < count)
      own = merge(parts + (group * count) + lane, kTeam, ceil_div(count - lane, kTeam));
    ShiftedSums sums{__shfl_sync(0xFFFFFFFFU, own.mean, 0, kTeam), 0, 0, 0};
    if (lane < count) sums.add(own);
    TW_UNROLL
    for (int distance = kTeam / 2; distance > 0; distance /= 2) {
      sums.count += __shfl_xor_sync(0xFFFFFFFFU, sums.count, distance);
      sums.sum += __shfl_xor_sync(0xFFFFFFFFU, sums.sum, distance);
      sums.squares += __shfl_xor_sync(0xFFFFFFFFU, sums.squares, distance);
    }
    if (group < groups && lane == 0) merged[group] = sums.moments();
  }
  __syncthreads();
}

/// The other layers' tensors have pushed these out of L2, and the second pass cannot start without them.
TW_DEVICE void prefetch(const VectorRef& vector, const Run& run) {
  if (vector.data == nullptr) return;
  ptx::prefetch_line_to_l2(static_cast<const char*>(vector.data) +
                           (run.channel * vector.stride * size_of(vector.dtype)));
}

/// The entry of each of a vector's places. Loaded one by one, each would wait for the last.
template <int Count>
TW_DEVICE Array<float, Count> of_channels(const VectorRef& vector, const Run& run, bool channels_last, float absent) {
  if constexpr (Count > 1) {
    if (channels_last) return load_vec_or<Count>(vector, 0, run.channel, Count, absent);
  }
  const float entry = element_or(vector, 0, run.channel, absent);
  Array<float, Count> entries;
  TW_UNROLL
  for (float& each : entries.items) each = entry;
  return entries;
}

template <class Vector>
__global__ void __launch_bounds__(kThreads, Vector::kCount == 1 ? 2 : 1)
    group_norm_slabs(const __grid_constant__ Slabs params) {
  constexpr int kCount = Vector::kCount;
  constexpr int kInFlight = kCount == 1 ? 12 : 8;
  extern __shared__ Moments groups[];
  const GroupNormProblem& problem = params.problem;
  const auto thread = static_cast<int>(threadIdx.x);
  const bool has_run = thread < params.columns * params.lanes;
  const int column = params.channels_last ? thread % params.columns : thread / params.lanes % params.columns;
  const int lane = params.channels_last ? thread / params.columns : thread % params.lanes;
  const auto slab = static_cast<int>(blockIdx.x % params.slabs);
  const auto group_block = static_cast<int>(blockIdx.x / params.slabs);
  const int first_vector = (slab * params.vectors / params.slabs) + lane;
  const int own_channel = column * params.vector_channels;
  const int pixel_step = params.lanes * params.vector_pixels;
  Run run{.image = group_block / params.group_blocks,
          .pixel = first_vector * params.vector_pixels,
          .channel = (group_block % params.group_blocks * params.block_groups * params.group_channels) + own_channel,
          .length = ceil_div(((slab + 1) * params.vectors / params.slabs) - first_vector, params.lanes)};
  Moments* const slab_moments = params.slab_moments + (int64_t{group_block} * params.block_groups * params.slabs);
  if (params.sums && slab == 0 && lane == 0) {
    prefetch(problem.weight, run);
    prefetch(problem.bias, run);
  }
  cuda::Gpu::pdl_wait();

  if (params.sums) {
    Moments* const parts = groups + params.block_groups;
    if (has_run) {
      store_parts(sum_run<Vector, kInFlight>(problem.x, run, pixel_step),
                  params.channels_last ? params.part_channels : kCount,
                  parts + (own_channel / params.part_channels * params.lanes) + lane, params.lanes);
    }
    __syncthreads();
    merge_groups(parts, params.group_parts(), params.block_groups, groups);
    if (!params.normalizes) {
      if (thread < params.block_groups) slab_moments[(thread * params.slabs) + slab] = groups[thread];
      return;
    }
  }

  RunTerms<kCount> terms;
  terms.scales = of_channels<kCount>(problem.weight, run, params.channels_last, 1.0F);
  terms.biases = of_channels<kCount>(problem.bias, run, params.channels_last, 0.0F);
  if (!params.sums) merge_groups(slab_moments, params.slabs, params.block_groups, groups);
  if (!has_run) return;
  TW_UNROLL
  for (int j = 0; j < kCount; ++j) {
    const Moments group = groups[(own_channel + (params.channels_last ? j : 0)) / params.group_channels];
    terms.means[j] = group.mean;
    terms.scales[j] *= rows::inverse_rms(group.squares, group.count, problem.eps);
    terms.biases[j] -= group.mean_low * terms.scales[j];
  }
  // The run is walked backwards, because the first pass has left its end in the cache.
  run.pixel += (run.length - 1) * pixel_step;
  normalize_run<Vector, kInFlight>(problem, run, -pixel_step, terms);
}

int64_t groups_of(const GroupNormProblem& problem) { return problem.channels / problem.group_channels; }

/// Channels that come last must share a block, or its accesses would be narrow.
int64_t block_columns(const GroupNormProblem& problem) {
  return problem.is_channels_last() ? problem.channels / vector_elements(problem) : problem.group_channels;
}

/// No run is empty.
Slabs describe(const GroupNormProblem& problem, int most_slabs, const DeviceFacts& device) {
  constexpr int kLeastRun = 8;
  const bool channels_last = problem.is_channels_last();
  Slabs params{.problem = problem,
               .block_groups = static_cast<int>(channels_last ? groups_of(problem) : 1),
               .group_blocks = static_cast<int>(channels_last ? 1 : groups_of(problem)),
               .group_channels = static_cast<int>(problem.group_channels),
               .columns = static_cast<int>(block_columns(problem)),
               .vector_pixels = channels_last ? 1 : vector_elements(problem),
               .vector_channels = channels_last ? vector_elements(problem) : 1,
               .channels_last = channels_last};
  params.part_channels = std::gcd(params.group_channels, params.vector_channels);
  params.vectors = static_cast<int>(problem.pixels / params.vector_pixels);
  params.lanes = std::clamp(params.vectors / kLeastRun, 1, kThreads / params.columns);
  const int64_t filling =
      greater<int64_t>(lesser(device.processors, kSlabs.back()) / (problem.batch * params.group_blocks), 1);
  params.slabs = static_cast<int>(
      std::min<int64_t>({most_slabs, filling, ceil_div(params.vectors / params.lanes, kLeastRun / 2)}));
  return params;
}

class SlabsRoute final : public CountedRoute<GroupNormProblem> {
 public:
  SlabsRoute() : CountedRoute(kSlabs) {}

  [[nodiscard]] std::string_view name() const override { return "slabs"; }
  [[nodiscard]] Features features() const override { return {}; }

  [[nodiscard]] std::string_view why_unsupported(const GroupNormProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    if (block_columns(problem) > kThreads ||
        (problem.is_channels_last() && groups_of(problem) > block_columns(problem)))
      return "a block needs a thread for each of its vectors of channels, and for each of its groups";
    return problem.pixels > INT32_MAX / kSlabs.back() || problem.batch * problem.channels > INT32_MAX
               ? "its indices are 32-bit"
               : "";
  }

  /// On long runs the sums lose bits, and more blocks of shorter ones keep memory busier. With channels first, few
  /// lanes would read memory in small pieces.
  [[nodiscard]] bool is_preferred(const GroupNormProblem& problem, const DeviceFacts& device) const override {
    const int longest_run = vector_elements(problem) > 1 ? 128 : 1024;
    const Slabs params = describe(problem, kSlabs.back(), device);
    return params.vectors / params.slabs / params.lanes <= longest_run &&
           (params.channels_last || params.lanes >= lesser(params.vectors / 8, 8));
  }

  void launch(const GroupNormProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    Slabs params = describe(problem, plan.settings<int>(), context.device);
    params.slab_moments = reinterpret_cast<Moments*>(context.workspace);
    const auto kernel = visit_float_type(problem.x.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      return vector_elements(problem) > 1 ? group_norm_slabs<ChunkOf<kType>> : group_norm_slabs<ElementOf<kType>>;
    });
    const cuda::LaunchShape shape{.grid = static_cast<unsigned>(problem.batch * params.group_blocks * params.slabs),
                                  .block = static_cast<unsigned>(round_up(params.columns * params.lanes, 32)),
                                  .shared_bytes = params.shared_bytes(),
                                  .use_pdl = true};
    params.sums = true;
    if (params.slabs > 1) {
      cuda::launch(kernel, shape, params, context);
      params.sums = false;
    }
    params.normalizes = true;
    cuda::launch(kernel, shape, params, context);
  }

 private:
  /// A second launch pays only where one block would have more than this to read.
  [[nodiscard]] int usual_count(const GroupNormProblem& problem) const override {
    constexpr int64_t kMostVectors = 16 * kThreads;
    const int64_t pixels = problem.pixels / (problem.is_channels_last() ? 1 : vector_elements(problem));
    return pixels * block_columns(problem) <= kMostVectors ? 1 : kSlabs.back();
  }

  [[nodiscard]] size_t workspace_bytes(const GroupNormProblem& problem, int slabs) const override {
    const int64_t blocks = problem.batch * (problem.is_channels_last() ? 1 : groups_of(problem));
    const int64_t used = blocks < kSlabs.back() && slabs > 1 ? slabs : 0;
    return sizeof(Moments) * problem.batch * groups_of(problem) * used;
  }
};

}  // namespace
}  // namespace tilewright::moments

const tilewright::Route<tilewright::GroupNormProblem>& tilewright::cuda::slabs_group_norm_route() {
  static const moments::SlabsRoute route;
  return route;
}
