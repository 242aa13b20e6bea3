// The GPUs' `direct` body on one CPU thread, lane after lane. It is slow, and runs only when `algo` names it.
#include "cpu/routes.hpp"
#include "kernels/gemm/direct/host/catalogue.hpp"
#include "kernels/gemm/direct/host/routes.hpp"

namespace tilewright::cpu {
namespace {

template <class Parts>
void run_lane(const GemmParams& params, ThreadId id) {
  direct::body<Parts>(params, id);
}

template <size_t... Index>
constexpr auto list_kernels(std::index_sequence<Index...> /*unused*/) {
  return std::array{&run_lane<gpu::PlainParts<gpu::kDirectKinds[Index]>>...};
}

void multiply(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& /*context*/) {
  static constexpr auto kKernels = list_kernels(gpu::DirectIndices());
  for (uint32_t block = 0; block < blocks; ++block) {
    for (uint32_t local = 0; local < direct::kThreads; ++local) kKernels[instance](params, {block, local});
  }
}

struct LoneThread {
  static void barrier() {}
  static void pdl_wait() {}
};

void add_partials(const reduce::Params& shared_params, bool integer_acc, const LaunchContext& /*context*/) {
  reduce::Params params = shared_params;
  params.log2_threads_per_vec = 0;  // No thread may wait for another.
  const auto body = integer_acc ? reduce::body<LoneThread, int32_t> : reduce::body<LoneThread, float>;
  const int64_t blocks = reduce::block_count(params);
  for (uint32_t block = 0; block < blocks; ++block) {
    for (uint32_t local = 0; local < reduce::kThreads; ++local) body(params, {block, local}, nullptr);
  }
}

}  // namespace

void add_direct_routes(RouteTable& table) {
  static const gpu::DirectRoutes direct({multiply, add_partials}, /*eager=*/false);
  direct.add_to(table);
}

}  // namespace tilewright::cpu
