// The route "histogram" of the sort by expert. Each block counts its share of the pairs with atomics in shared memory.
// Those leave the order within an expert to chance, which changes no result.
#include "cuda/experts/block_scan.cuh"
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "cuda/routes.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kPairsPerThread = 2;  // A block takes more only once there are kMostBlocks.
constexpr int kMostBlocks = 64;
constexpr int kMostExperts = 8192;

struct Params {
  SortByExpertProblem sort;
  int32_t* counts;  ///< This is (blocks, experts). One block has no need of it.
  int32_t pairs_per_block;
};

TW_DEVICE void for_each_pair(const Params& params, auto action) {
  const int end = lesser(static_cast<int>(blockIdx.x + 1) * params.pairs_per_block, params.sort.routing.pairs());
  for (auto pair = static_cast<int>((blockIdx.x * params.pairs_per_block) + threadIdx.x); pair < end;
       pair += static_cast<int>(blockDim.x))
    action(pair, params.sort.routing.expert(pair));
}

TW_DEVICE void count_pairs(const Params& params, int* counters) {
  for (auto expert = threadIdx.x; expert < params.sort.routing.experts; expert += blockDim.x) counters[expert] = 0;
  __syncthreads();
  for_each_pair(params, [&](int /*pair*/, int expert) {
    if (expert >= 0) atomicAdd(&counters[expert], 1);
  });
  __syncthreads();
}

__global__ void __launch_bounds__(kMostThreads) count_kernel(const __grid_constant__ Params params) {
  extern __shared__ int counters[];
  Gpu::pdl_wait();
  count_pairs(params, counters);
  const int experts = params.sort.routing.experts;
  for (auto expert = threadIdx.x; expert < experts; expert += blockDim.x)
    params.counts[(blockIdx.x * experts) + expert] = counters[expert];
}

/// Each counter becomes the row at which the block's pairs of that expert start, and then hands those rows out.
__global__ void __launch_bounds__(kMostThreads) place_kernel(const __grid_constant__ Params params) {
  extern __shared__ int counters[];
  const SortByExpertProblem& sort = params.sort;
  const int experts = sort.routing.experts;
  Gpu::pdl_wait();
  if (gridDim.x == 1) count_pairs(params, counters);
  int total = 0;
  for (int first = 0; first <= experts; first += static_cast<int>(blockDim.x)) {
    const int expert = first + static_cast<int>(threadIdx.x);
    int in_all = gridDim.x == 1 && expert < experts ? counters[expert] : 0;
    int in_earlier_blocks = 0;
#pragma unroll 8
    for (unsigned block = 0; block < (gridDim.x > 1 && expert < experts ? gridDim.x : 0); ++block) {
      const int count = params.counts[(block * experts) + expert];
      in_all += count;
      in_earlier_blocks += block < blockIdx.x ? count : 0;
    }
    const int offset = exclusive_scan(in_all, total);
    if (expert < experts) counters[expert] = offset + in_earlier_blocks;
    if (expert <= experts && blockIdx.x == 0) sort.offsets[expert] = offset;
  }
  __syncthreads();
  for_each_pair(params, [&](int pair, int expert) {
    const int row = expert >= 0 ? atomicAdd(&counters[expert], 1) : -1;
    sort.positions[pair] = row;
    if (row >= 0) sort.sources[row] = pair / sort.routing.slots;
  });
}

/// A block has no more counters than pairs, so that the workspace stays linear in the pairs.
int blocks_for(const Routing& routing) {
  return lesser(ceil_div(routing.pairs(), greater(kPairsPerThread * kMostThreads, routing.experts)), kMostBlocks);
}

class HistogramRoute final : public PlainRoute<SortByExpertProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "histogram"; }
  [[nodiscard]] Features features() const override { return {}; }

  [[nodiscard]] std::string_view why_unsupported(const SortByExpertProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    return problem.routing.experts > kMostExperts ? "its counters must fit shared memory" : "";
  }

  [[nodiscard]] size_t workspace_bytes(const SortByExpertProblem& problem) const override {
    const int blocks = blocks_for(problem.routing);
    return blocks > 1 ? sizeof(int32_t) * blocks * problem.routing.experts : 0;
  }

  void launch(const SortByExpertProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const Routing& routing = problem.routing;
    const int blocks = blocks_for(routing);
    const Params params{problem, reinterpret_cast<int32_t*>(context.workspace), ceil_div(routing.pairs(), blocks)};
    const int threads = lesser(round_up(greater(routing.pairs(), routing.experts + 1), 32), kMostThreads);
    const LaunchShape shape{.grid = static_cast<unsigned>(blocks),
                            .block = static_cast<unsigned>(threads),
                            .shared_bytes = routing.experts * static_cast<int>(sizeof(int)),
                            .use_pdl = true};
    if (blocks > 1) cuda::launch(count_kernel, shape, params, context);
    cuda::launch(place_kernel, shape, params, context);
  }
};

}  // namespace

const Route<SortByExpertProblem>& histogram_sort_route() {
  static const HistogramRoute route;
  return route;
}

}  // namespace tilewright::cuda
