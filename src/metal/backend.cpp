#include "core/backend.hpp"

#include <cstring>
#include <stdexcept>

#include "kernels/conv1d/host/route.hpp"
#include "kernels/copy/host/plan.hpp"
#include "kernels/gemm/direct/host/routes.hpp"
#include "kernels/quantize/host/route.hpp"
#include "kernels/rows/host/routes.hpp"
#include "metal/host_routes.hpp"
#include "metal/kernels.hpp"
#include "metal/loan.hpp"
#include "metal/shaders/launch_shape.hpp"
#include "metal/weight_routes.hpp"

namespace tilewright::metal {
namespace {

constexpr std::array kTypeNames = {"f32", "f16", "bf16", "e4m3", "i8"};
constexpr std::array kSourceNames = {"dense", "conv", "aligned_conv", "packed", "block_scaled", "dense_blocks"};
#define TW_NAME(name) #name,
constexpr std::array kJobNames = {TW_FOR_EACH_JOB(TW_NAME)};
#undef TW_NAME

void launch_direct(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
  Queue& queue = queue_of(context);
  const gpu::DirectKind& kind = gpu::kDirectKinds[instance];
  with_mma_op(kind, context.device,
              [&](const std::string& op) { dispatch_direct(queue, kernel_name(kind, op), params, blocks); });
}

void launch_reduce(const reduce::Params& params, bool integer_acc, const LaunchContext& context) {
  queue_of(context).dispatch({integer_acc ? "Reduce<int32_t>" : "Reduce<float>", bytes_of(params),
                              reduce::block_count(params), reduce::kThreads, sizeof(reduce::Scratch)});
}

void launch_quantize(const quantize::Params& params, const LaunchContext& context) {
  queue_of(context).dispatch({"Quantize<" + type_name(params.x.dtype) + ">", bytes_of(params),
                              quantize::block_count(params), quantize::kThreads, sizeof(quantize::Scratch)});
}

void launch_rms_norm(const rows::NormParams& params, const LaunchContext& context) {
  queue_of(context).dispatch({"Normalize<" + type_name(params.x.dtype) + ">", bytes_of(params), params.teams.blocks(),
                              rows::kThreads, sizeof(rows::Sums)});
}

void launch_rotary(const rows::RotaryParams& params, const LaunchContext& context) {
  queue_of(context).dispatch({"Rotate<" + type_name(params.problem.q.in.dtype) + ">", bytes_of(params),
                              params.teams.blocks(), rows::kThreads, sizeof(rows::Sums)});
}

void launch_top_k(const rows::TopKParams& params, const LaunchContext& context) {
  queue_of(context).dispatch(
      {"TopK", bytes_of(params), params.teams.blocks(), rows::kThreads, sizeof(rows::TopKScratch)});
}

RouteTable list_routes() {
  static const gpu::DirectRoutes direct({launch_direct, launch_reduce});
  RouteTable table;
  add_weight_routes(table, direct.single);
  direct.add_to(table);
  static const gpu::OnePassQuantizeRoute one_pass(launch_quantize);
  table.add(one_pass, gpu::sliding_conv1d_route());
  static const gpu::RowRoutes row_routes({launch_rms_norm, launch_rotary, launch_top_k});
  row_routes.add_to(table);
  return table;
}

class MetalBackend final : public Backend {
 public:
  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::metal; }
  [[nodiscard]] std::span<const DeviceFacts> devices() const override { return metal::devices(); }
  [[nodiscard]] std::string why_no_devices() const override { return std::string(kWhyNoDevices); }
  [[nodiscard]] const RouteTable& routes() const override { return routes_; }
  void add_host_routes(RouteTable& cpu_routes) const override { metal::add_host_routes(cpu_routes); }
  [[nodiscard]] std::shared_ptr<void> keep_mapped(std::span<std::byte> storage) const override {
    return keep_wrapped(storage);
  }
  [[nodiscard]] std::unique_ptr<BufferStream> open_stream(const ProducerQueue* producer) const override {
    return std::make_unique<Queue>(producer);
  }

  void copy(const CopyProblem& problem, const LaunchContext& context) const override {
    const gpu::CopyPlan plan = gpu::plan_copy(problem);
    queue_of(context).dispatch(
        {(plan.transposes ? "Transpose<" : "CopyRows<") + std::to_string(plan.element_bytes) + ">",
         bytes_of(plan.params), plan.blocks, strided_copy::kThreads,
         plan.transposes ? sizeof(strided_copy::Tile<1>) / plan.element_bytes : 0});
  }

  void for_each(const Job& job, const LaunchContext& context) const override {
    std::visit(
        [&](const auto& body) {
          dispatch_job(queue_of(context), kJobNames[job.index()], bytes_of(body), body.count());
        },
        job);
  }

  /// Goes through a buffer of its own, because the caller's may be private to the GPU.
  void read_back(void* host, const void* device, size_t bytes, const LaunchContext& context) const override {
    Queue& queue = queue_of(context);
    if (bytes == 0) return queue.wait();
    const SharedMemory landing = queue.allocate(bytes);
    const CopyProblem::Extents shape{static_cast<int64_t>(bytes)};
    copy({device, landing.gpu, 1, 1, shape, shape, {1}, {1}}, context);
    queue.wait();
    std::memcpy(host, landing.host, bytes);
    queue.forget(landing.buffer);
  }

 private:
  RouteTable routes_ = list_routes();
};

}  // namespace

std::string type_name(DType dtype) { return std::string("DType::") + kTypeNames.at(static_cast<size_t>(dtype)); }

Queue& queue_of(const LaunchContext& context) {
  if (context.stream == nullptr) throw std::invalid_argument("tensors on a Metal device need a MetalStream");
  return *static_cast<Queue*>(context.stream);
}

std::string kernel_name(const gpu::DirectKind& kind, const std::string& op) {
  return "Direct<" + op + ", " + type_name(kind.input) +
         ", GemmSource::" + kSourceNames.at(static_cast<size_t>(kind.source)) +
         (kind.narrow ? ", int32_t>" : ", int64_t>");
}

void dispatch_direct(Queue& queue, const std::string& kernel, const GemmParams& params, uint32_t blocks) {
  queue.dispatch({kernel, bytes_of(params), blocks, direct::kThreads});
}

void dispatch_job(Queue& queue, const std::string& job, std::span<const std::byte> argument, int64_t count) {
  const int64_t blocks = lesser(ceil_div(count, apple::kJobThreads), apple::kMostJobBlocks);
  queue.dispatch({"ForEach<" + job + ">", argument, blocks, apple::kJobThreads});
}

const Backend& backend() {
  static const MetalBackend instance;
  return instance;
}

}  // namespace tilewright::metal
