#include "model/backend.hpp"

#include "model/machine.hpp"

namespace tilewright::model {
namespace {

template <int Bytes>
void run_copy_of(const gpu::CopyPlan& plan) {
  using Tile = strided_copy::Tile<Bytes>;
  run({plan.blocks, strided_copy::kThreads, 32, sizeof(Tile)}, [&](ThreadId id, void* shared) {
    if (plan.transposes) return strided_copy::transpose<Gpu, Bytes>(plan.params, id, static_cast<Tile*>(shared));
    strided_copy::rows<Gpu, Bytes>(plan.params, id);
  });
}

}  // namespace

void run_copy(const gpu::CopyPlan& plan) {
  std::array{run_copy_of<1>, run_copy_of<2>, run_copy_of<4>}[plan.element_bytes / 2](plan);
}

void run_reduce(const reduce::Params& params, bool integer_acc, const LaunchContext& /*context*/) {
  const auto body = integer_acc ? reduce::body<Gpu, int32_t> : reduce::body<Gpu, float>;
  run({reduce::block_count(params), reduce::kThreads, 32, sizeof(reduce::Scratch)},
      [&](ThreadId id, void* shared) { body(params, id, static_cast<reduce::Scratch*>(shared)); });
}

ModelBackend::ModelBackend(std::vector<DeviceFacts> devices, RouteTable routes, WeightLayout layout)
    : devices_(std::move(devices)), routes_(std::move(routes)), layout_(layout) {}

void ModelBackend::copy(const CopyProblem& problem, const LaunchContext& /*context*/) const {
  run_copy(gpu::plan_copy(problem));
}

/// A job's threads do not cooperate, so the CPU's loop is a faithful model.
void ModelBackend::for_each(const Job& job, const LaunchContext& context) const {
  cpu::backend().for_each(job, context);
}

void ModelBackend::read_back(void* host, const void* device, size_t bytes, const LaunchContext& context) const {
  cpu::backend().read_back(host, device, bytes, context);
}

}  // namespace tilewright::model
