// The route "slabs". A block takes a slab, which is some pixels of whole groups, and does both passes over it. Where a
// group has several slabs, their moments meet in the workspace, and each block merges them for itself.
//
// A variant is the most slabs of a group. With the largest, the blocks wait for each other in one cooperative launch.
// With the others, or where the blocks are not all resident, each pass is a launch.
#include <cooperative_groups.h>

#include <algorithm>
#include <bit>

#include "core/counted_route.hpp"
#include "cuda/gpu.cuh"
#include "cuda/group_norm/passes.cuh"
#include "cuda/launch.hpp"
#include "cuda/routes.hpp"
#include "kernels/common/fast_divmod.hpp"
#include "kernels/common/visit_type.hpp"
#include "kernels/epilogue/stock.hpp"
#include "kernels/group_norm/host/statistics.hpp"

namespace tilewright::moments {
namespace {

constexpr int kThreads = 512;
constexpr int kTeam = 16;          ///< This many lanes merge one group's parts.
constexpr int kSlabsInFlight = 9;  ///< A team then has those of a whole H100 at once.
constexpr std::array kSlabs = {1, 4, 16, 64, 256};

/// Every thread runs the code between the passes, which then costs as much as they do. So it divides by no integer.
struct Slabs {
  GroupNormProblem problem;
  Moments* slab_moments;  ///< These are (image, group, slab).
  FastDivmod slabs, group_blocks, group_channels;
  FastDivmod columns, lanes;  ///< A block has a thread for each vector of its channels, in each lane of pixels.
  int block_groups;
  int part_bits;                   ///< A part has 2 to this power of a vector's channels.
  int slab_vectors, longer_slabs;  ///< A slab has this many of a channel's vectors, and the first slabs one more.
  int vector_pixels, vector_channels;
  bool channels_last;
  bool sums, normalizes;

  // Shared memory holds each group's moments, the threads' parts by (part of the channels, lane), and their rings.
  [[nodiscard]] TW_FN int group_parts() const {
    return static_cast<int>((group_channels.value >> part_bits) * lanes.value);
  }
  [[nodiscard]] TW_FN int all_moments() const { return block_groups * (1 + group_parts()); }
  [[nodiscard]] int threads() const { return static_cast<int>(round_up(columns.value * lanes.value, 32)); }
  [[nodiscard]] int longest_run() const { return ceil_div(slab_vectors + lesser(longer_slabs, 1), lanes.value); }
  [[nodiscard]] TW_FN bool longest_fits_ring() const {
    return slab_vectors < kRingSlots * static_cast<int>(lanes.value);
  }
  [[nodiscard]] int shared_bytes() const {
    const int slots = vector_pixels * vector_channels > 1 ? lesser(longest_run(), kRingSlots) : 0;
    return kChunkBytes * (all_moments() + (slots * threads()));
  }
};

/// Every thread must call this. Each group's `count` parts lie together, and a lane has `InFlight` of them at once.
template <int InFlight>
TW_DEVICE void merge_groups(const Moments* parts, int count, int groups, Moments* merged) {
  const auto lane = static_cast<int>(threadIdx.x % kTeam);
  TW_NO_UNROLL
  for (int first = 0; first < groups; first += static_cast<int>(blockDim.x / kTeam)) {
    const int group = first + static_cast<int>(threadIdx.x / kTeam);
    const Moments* const own = parts + (lesser(group, groups - 1) * count);
    ShiftedSums sums{own->mean, 0, 0, 0};
    TW_NO_UNROLL
    for (int part = lane; part < count; part += InFlight * kTeam) {
      Moments loaded[InFlight];
      TW_UNROLL
      for (int i = 0; i < InFlight; ++i) loaded[i] = part + (i * kTeam) < count ? own[part + (i * kTeam)] : Moments{};
      TW_UNROLL
      for (const Moments& each : loaded) sums.add(each);
    }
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

template <class Passes>
__global__ void __launch_bounds__(kThreads, Passes::kBlocksPerSm)
    group_norm_slabs(const __grid_constant__ Slabs params) {
  constexpr int kCount = Passes::kCount;
  extern __shared__ Moments groups[];
  const GroupNormProblem& problem = params.problem;
  const auto thread = static_cast<int>(threadIdx.x);
  const auto lanes = static_cast<int>(params.lanes.value);
  const auto slabs = static_cast<int>(params.slabs.value);
  const bool has_run = threadIdx.x < params.columns.value * lanes;
  int slow = has_run ? thread : 0;
  const int fast = (params.channels_last ? params.columns : params.lanes).divmod(slow);
  const int own_channel = (params.channels_last ? fast : slow) * params.vector_channels;
  const int lane = params.channels_last ? slow : fast;

  auto image = static_cast<int>(blockIdx.x);
  const int slab = params.slabs.divmod(image);
  Moments* const slab_moments = params.slab_moments + (int64_t{image} * params.block_groups * slabs);
  const int first_group = params.group_blocks.divmod(image) * params.block_groups;
  int length = params.slab_vectors + (slab < params.longer_slabs ? 1 : 0) - lane + lanes - 1;
  params.lanes.divmod(length);
  const Run run{
      .image = image,
      .pixel = ((slab * params.slab_vectors) + lesser(slab, params.longer_slabs) + lane) * params.vector_pixels,
      .channel = (first_group * params.group_channels.value) + own_channel,
      .length = length};
  const Passes passes(problem, run, lanes * params.vector_pixels,
                      static_cast<uint32_t>(__cvta_generic_to_shared(groups + params.all_moments())));
  cuda::Gpu::pdl_wait();
  if (has_run)
    params.sums ? passes.start_first_pass(params.normalizes && params.longest_fits_ring()) : passes.start_second_pass();
  RunTerms<kCount> terms;
  terms.scales = of_channels<kCount>(problem.weight, run, params.channels_last, 1.0F);
  terms.biases = of_channels<kCount>(problem.bias, run, params.channels_last, 0.0F);

  if (params.sums) {
    Moments* const parts = groups + params.block_groups;
    const int per_part = params.channels_last ? 1 << params.part_bits : kCount;
    if (has_run) passes.sum(per_part, parts + ((own_channel >> params.part_bits) * lanes) + lane, lanes);
    __syncthreads();
    merge_groups<1>(parts, params.group_parts(), params.block_groups, groups);
  }
  if (slabs > 1) {
    for (int group = thread; params.sums && group < params.block_groups; group += static_cast<int>(blockDim.x))
      slab_moments[(group * slabs) + slab] = groups[group];
    if (!params.normalizes) return;
    if (params.sums) cooperative_groups::this_grid().sync();
    merge_groups<kSlabsInFlight>(slab_moments, slabs, params.block_groups, groups);
  }

  if (!has_run) return;
  const float share = 1 / groups[0].count;
  TW_UNROLL
  for (int j = 0; j < kCount; ++j) {
    int index = own_channel + (params.channels_last ? j : 0);
    params.group_channels.divmod(index);
    const Moments group = groups[index];
    terms.means[j] = group.mean;
    terms.scales[j] *= rsqrtf((group.squares * share) + problem.eps);
    terms.biases[j] -= group.mean_low * terms.scales[j];
  }
  passes.normalize(terms);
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
  const int vector_pixels = channels_last ? 1 : vector_elements(problem);
  const int vector_channels = channels_last ? vector_elements(problem) : 1;
  const auto block_groups = static_cast<int>(channels_last ? groups_of(problem) : 1);
  const int64_t group_blocks = groups_of(problem) / block_groups;
  const int part_bits = std::countr_zero(static_cast<uint64_t>(problem.group_channels | vector_channels));
  const int64_t vectors = problem.pixels / vector_pixels;

  const int thread_chunks = kRingSlots + (vector_channels >> part_bits);
  const int room = ((device.shared_bytes / kChunkBytes) - block_groups) / thread_chunks / 32 * 32;
  const int64_t lanes =
      greater<int64_t>(lesser(vectors / kLeastRun, lesser(room, kThreads) / block_columns(problem)), 1);
  const int64_t filling =
      greater<int64_t>(lesser(device.processors, kSlabs.back()) / (problem.batch * group_blocks), 1);
  const auto slabs = std::min<int64_t>({most_slabs, filling, ceil_div(vectors / lanes, kLeastRun / 2)});
  return {.problem = problem,
          .slabs = FastDivmod::of(slabs),
          .group_blocks = FastDivmod::of(group_blocks),
          .group_channels = FastDivmod::of(problem.group_channels),
          .columns = FastDivmod::of(block_columns(problem)),
          .lanes = FastDivmod::of(lanes),
          .block_groups = block_groups,
          .part_bits = part_bits,
          .slab_vectors = static_cast<int>(vectors / slabs),
          .longer_slabs = static_cast<int>(vectors % slabs),
          .vector_pixels = vector_pixels,
          .vector_channels = vector_channels,
          .channels_last = channels_last};
}

class SlabsRoute final : public CountedRoute<GroupNormProblem> {
 public:
  SlabsRoute() : CountedRoute(kSlabs) {}

  [[nodiscard]] std::string_view name() const override { return "slabs"; }
  [[nodiscard]] Features features() const override { return {}; }

  [[nodiscard]] std::string_view why_unsupported(const GroupNormProblem& problem,
                                                 const DeviceFacts& device) const override {
    if (block_columns(problem) > kThreads) return "a block needs a thread for each of its vectors of channels";
    if (problem.pixels > INT32_MAX / kSlabs.back() || problem.batch * problem.channels > INT32_MAX)
      return "its indices are 32-bit";
    return describe(problem, 1, device).shared_bytes() > device.shared_bytes
               ? "a block's runs do not fit in shared memory"
               : "";
  }

  /// On long runs the sums lose bits, and more blocks of shorter ones keep memory busier. With channels first, few
  /// lanes would read memory in small pieces.
  [[nodiscard]] bool is_preferred(const GroupNormProblem& problem, const DeviceFacts& device) const override {
    const int longest_run = vector_elements(problem) > 1 ? 128 : 1024;
    const Slabs params = describe(problem, kSlabs.back(), device);
    return params.longest_run() <= longest_run &&
           (params.channels_last || params.lanes.value >= lesser<uint32_t>(params.slab_vectors / 8, 8));
  }

  void launch(const GroupNormProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    Slabs params = describe(problem, plan.settings<int>(), context.device);
    params.slab_moments = reinterpret_cast<Moments*>(context.workspace);
    const auto kernel = visit_float_type(problem.x.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      return vector_elements(problem) > 1 ? group_norm_slabs<ChunkPasses<kType>>
                                          : group_norm_slabs<ElementPasses<kType>>;
    });
    const cuda::LaunchShape shape{
        .grid = static_cast<unsigned>(problem.batch * params.group_blocks.value * params.slabs.value),
        .block = static_cast<unsigned>(params.threads()),
        .shared_bytes = params.shared_bytes(),
        .use_pdl = true};
    params.sums = params.normalizes = true;
    if (params.slabs.value == 1) return cuda::launch(kernel, shape, params, context);
    if (plan.settings<int>() == kSlabs.back() &&
        cuda::launch_cooperatively(reinterpret_cast<const void*>(kernel), shape, &params, context)) {
      return;
    }
    for (const bool is_first : {true, false}) {
      params.sums = is_first;
      params.normalizes = !is_first;
      cuda::launch(kernel, shape, params, context);
    }
  }

 private:
  /// Several slabs pay only where one block would have more than this to read.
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
