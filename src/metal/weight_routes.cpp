#include "metal/weight_routes.hpp"

#include <stdexcept>

#include "kernels/gemm/host/launch.hpp"
#include "kernels/gemm/stream/host/route.hpp"
#include "metal/kernels.hpp"
#include "metal/shaders/gemv.hpp"
#include "metal/shaders/staged.hpp"

namespace tilewright::metal {
namespace {

struct StagedTile {
  std::string_view name;
  int rows, depth;
};

enum Tile : uint8_t { kShort, kTall, kDeep };
constexpr std::array<StagedTile, 3> kTiles = {{{"64x32", 64, 32}, {"128x64", 128, 64}, {"128x256", 128, 256}}};

// These limits were tuned for another library's kernels on M5, and not for ours.
constexpr int64_t kTallFromRows = 256;
constexpr int64_t kDeepFromRows = 1024;
constexpr int64_t kDeepFromK = 18432;
constexpr int64_t kExpandedFromRows = 1536;

bool is_deep(const GemmProblem& problem) { return problem.m >= kDeepFromRows && problem.k >= kDeepFromK; }

bool is_4_bit(const GemmProblem& problem) { return info_of(problem.packed.format).bits == 4; }

/// These routes decode weights to the input's type, without block scales.
constexpr Features kDecodedProducts =
    Features{Feature::half_inputs, Feature::matrices, Feature::packed_weight, Feature::zero_points} | kStockEpilogue;

class GemvRoute final : public PlainRoute<GemmProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "gemv"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::half_inputs, Feature::weight_beyond_f16, Feature::zero_points} | kDenseProducts |
           kPackedProducts | kStockEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    return problem.m > gemv::kMostRows ? "it needs M of at most 8" : "";
  }

  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const override {
    if (problem.batch_invariant) return false;
    if (!problem.is_packed) return problem.w.col_stride == 1 && problem.staged_bytes == 0;
    return problem.m == 1 && (is_4_bit(problem) || problem.n <= problem.k);
  }

  void launch(const GemmProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const int cols = (problem.gated() ? 2 : 1) * gemv::kColumns;
    gpu::launch_gemm({.multiply = multiply}, problem, {.rows = gemv::kMostRows, .lines = cols}, context);
  }

 private:
  static void multiply(int /*instance*/, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
    const std::string kernel = "Gemv<" + type_name(params.a.dtype) + (params.packed.k > 0 ? ", true>" : ", false>");
    queue_of(context).dispatch({kernel, bytes_of(params), blocks, gemv::kThreads});
  }
};

std::string format_name(WeightFormat format) {
  switch (format) {
#define TW_CASE(name, Definition) \
  case WeightFormat::name: return "formats::" #Definition;
    TW_FOR_EACH_FORMAT(TW_CASE)
#undef TW_CASE
  }
  return {};
}

/// Its op has the layouts of the one that full-precision fp32 uses, so that one's check serves.
void launch_stream(int instance, const stream::Params& params, uint32_t blocks, int shared_bytes,
                   const LaunchContext& context) {
  const gpu::StreamKind& kind = gpu::kAppleStreamKinds.at(instance);
  const std::string arguments = type_name(kind.input) + ", " + std::to_string(kind.fragments());
  const std::string kernel = kind.packed ? "PackedStream<" + arguments + ", " + format_name(kind.format) + ">"
                                         : "DenseStream<" + arguments + ">";
  Queue& queue = queue_of(context);
  with_mma_op({.input = DType::f32}, context.device, [&](const std::string& /*op*/) {
    queue.dispatch(
        {kernel, bytes_of(params), blocks, params.waves * direct::kLanes, static_cast<size_t>(shared_bytes)});
  });
}

class StagedRoute final : public GemmRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "direct_staged"; }
  [[nodiscard]] Features features() const override { return kDecodedProducts; }

  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const override {
    return is_4_bit(problem);
  }

  /// Every tile adds the same products in the same order.
  [[nodiscard]] Plan plan(const GemmProblem& problem, const DeviceFacts& /*device*/,
                          std::string_view variant) const override {
    if (variant.empty()) {
      if (is_deep(problem)) return {0, int{kDeep}};
      return {0, int{problem.m >= kTallFromRows ? kTall : kShort}};
    }
    for (int tile = 0; tile < std::ssize(kTiles); ++tile) {
      if (kTiles[tile].name == variant) return {0, tile};
    }
    throw std::invalid_argument("it has no such tile");
  }

  [[nodiscard]] std::vector<std::string> variants(const GemmProblem& /*problem*/,
                                                  const DeviceFacts& /*device*/) const override {
    std::vector<std::string> names;
    names.reserve(kTiles.size());
    for (const StagedTile& tile : kTiles) names.emplace_back(tile.name);
    return names;
  }

  [[nodiscard]] std::string variant_of(const Plan& plan) const override {
    return std::string(kTiles.at(plan.settings<int>()).name);
  }

  void launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    const int tile = plan.settings<int>();
    gpu::launch_gemm({.multiply = multiply}, problem, {tile, kTiles.at(tile).rows, direct::kTile}, context);
  }

 private:
  static void multiply(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
    Queue& queue = queue_of(context);
    const StagedTile& tile = kTiles.at(instance);
    const gpu::DirectKind kind{.input = params.a.dtype};
    with_mma_op(kind, context.device, [&](const std::string& op) {
      const std::string kernel = "Staged<" + op + ", " + type_name(kind.input) + ", " + std::to_string(tile.rows) +
                                 ", " + std::to_string(tile.depth) + ">";
      queue.dispatch({kernel, bytes_of(params), blocks, direct::staged_threads(tile.rows),
                      static_cast<size_t>(direct::staged_bytes(tile.depth))});
    });
  }
};

class ExpandedRoute final : public GemmRoute {
 public:
  explicit ExpandedRoute(const GemmRoute& dense) : dense_(dense) {}

  [[nodiscard]] std::string_view name() const override { return "direct_expanded"; }
  [[nodiscard]] Features features() const override { return kDecodedProducts; }

  /// Before M5, decoding and multiplying share the same units, so it pays to expand as soon as two tiles need a code.
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override {
    if (problem.batch_invariant) return false;
    if (device.architecture != kTensorArchitecture) return problem.m > direct::kTile;
    return is_4_bit(problem) && problem.m >= kExpandedFromRows && !is_deep(problem);
  }

  /// The plan holds that of the dense product.
  [[nodiscard]] Plan plan(const GemmProblem& problem, const DeviceFacts& device,
                          std::string_view variant) const override {
    if (!variant.empty()) throw std::invalid_argument("the route has no variants");
    return {static_cast<size_t>(problem.n * pitch(problem) * size_of(problem.a.dtype)),
            dense_.plan(expanded(problem, nullptr), device, "")};
  }

  void launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    // Every type has this layout.
    const direct::ExpandWeight<DType::bf16> job{problem.packed, context.workspace};
    dispatch_job(queue_of(context), "direct::ExpandWeight<" + type_name(problem.a.dtype) + ">", bytes_of(job),
                 job.count());
    dense_.launch(expanded(problem, context.workspace), plan.settings<Plan>(), context);
  }

 private:
  static GemmProblem expanded(GemmProblem problem, void* weight) {
    problem.is_packed = false;
    problem.w = {.data = weight, .row_stride = pitch(problem), .col_stride = 1, .dtype = problem.a.dtype};
    return problem;
  }

  static int64_t pitch(const GemmProblem& problem) { return round_up(problem.k, direct::kDecodedVec); }

  const GemmRoute& dense_;
};

}  // namespace

void add_weight_routes(RouteTable& table, const GemmRoute& dense) {
  static const GemvRoute gemv;
  static const ExpandedRoute expanded(dense);
  static const StagedRoute staged;
  static const gpu::StreamRoute stream(launch_stream);
  table.add(gemv, stream, expanded, staged, unsorted_moe_route());
}

}  // namespace tilewright::metal
