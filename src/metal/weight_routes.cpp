#include "metal/weight_routes.hpp"

#include <stdexcept>

#include "kernels/gemm/host/launch.hpp"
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

std::string_view decoding_refusal(const GemmProblem& problem) {
  if (!problem.is_packed || problem.packed.block_scales != nullptr)
    return "it needs a packed weight with no block scales";
  const bool overflows = problem.packed.format == WeightFormat::mxfp4 && problem.a.dtype == DType::f16;
  return overflows ? "mxfp4 weights do not fit the range of fp16" : "";
}

class GemvRoute final : public PlainRoute<GemmProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "gemv"; }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    if (problem.is_conv || size_of(problem.a.dtype) != 2) return "it needs bf16 or fp16 matrices";
    return problem.m > gemv::kMostRows ? "it needs M of at most 8" : "";
  }

  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const override {
    if (problem.batch_invariant) return false;
    if (!problem.is_packed) return problem.w.col_stride == 1 && problem.staged_bytes == 0;
    return problem.m == 1 && (is_fp4(problem.packed.format) || problem.n <= problem.k);
  }

  void launch(const GemmProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const int lines = (problem.gated() ? 2 : 1) * gemv::kColumns;
    gpu::launch_gemm({.multiply = multiply}, problem, {.rows = gemv::kMostRows, .lines = lines}, context);
  }

 private:
  static void multiply(int /*instance*/, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
    const std::string kernel = "Gemv<" + type_name(params.a.dtype) + (params.packed.k > 0 ? ", true>" : ", false>");
    queue_of(context).dispatch({kernel, bytes_of(params), blocks, gemv::kThreads});
  }
};

class StagedRoute final : public GemmRoute {
 public:
  [[nodiscard]] std::string_view name() const override { return "direct_staged"; }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    return decoding_refusal(problem);
  }

  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& /*device*/) const override {
    return is_fp4(problem.packed.format);
  }

  /// Every tile adds the same products in the same order.
  [[nodiscard]] Plan plan(const GemmProblem& problem, const DeviceFacts& /*device*/,
                          std::string_view variant) const override {
    if (variant.empty()) {
      if (is_deep(problem)) return {.choices = {kDeep}};
      return {.choices = {problem.m >= kTallFromRows ? kTall : kShort}};
    }
    for (int tile = 0; tile < std::ssize(kTiles); ++tile) {
      if (kTiles[tile].name == variant) return {.choices = {tile}};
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
    return std::string(kTiles.at(plan.choices[0]).name);
  }

  void launch(const GemmProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    const int tile = plan.choices[0];
    gpu::launch_gemm({.multiply = multiply}, problem, {tile, kTiles.at(tile).rows, direct::kTile}, context);
  }

 private:
  static void multiply(int instance, const GemmParams& params, uint32_t blocks, const LaunchContext& context) {
    Queue& queue = queue_of(context);
    const StagedTile& tile = kTiles.at(instance);
    const gpu::DirectKind kind{.input = params.a.dtype};
    verify_op(kind, context.device);
    const std::string kernel = "Staged<" + op_name(kind, context.device) + ", " + type_name(kind.input) + ", " +
                               std::to_string(tile.rows) + ", " + std::to_string(tile.depth) + ">";
    queue.dispatch({kernel, bytes_of(params), blocks, direct::staged_threads(tile.rows),
                    static_cast<size_t>(direct::staged_bytes(tile.depth))});
  }
};

class ExpandedRoute final : public PlainRoute<GemmProblem> {
 public:
  explicit ExpandedRoute(const GemmRoute& dense) : dense_(dense) {}

  [[nodiscard]] std::string_view name() const override { return "direct_expanded"; }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    return decoding_refusal(problem);
  }

  /// Before M5, decoding and multiplying share the same units, so it pays to expand as soon as two tiles need a code.
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override {
    if (problem.batch_invariant) return false;
    if (device.architecture != kTensorArchitecture) return problem.m > direct::kTile;
    return is_fp4(problem.packed.format) && problem.m >= kExpandedFromRows && !is_deep(problem);
  }

  [[nodiscard]] size_t workspace_bytes(const GemmProblem& problem) const override {
    return problem.n * pitch(problem) * size_of(problem.a.dtype);
  }

  void launch(const GemmProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const direct::ExpandWeight<DType::bf16> job{problem.packed, context.workspace};  // laid out alike for each type
    dispatch_job(queue_of(context), "direct::ExpandWeight<" + type_name(problem.a.dtype) + ">", bytes_of(job),
                 job.count());
    GemmProblem expanded = problem;
    expanded.is_packed = false;
    expanded.w = {.data = context.workspace, .row_stride = pitch(problem), .col_stride = 1, .dtype = problem.a.dtype};
    dense_.launch(expanded, dense_.plan(expanded, context.device, ""), context);
  }

 private:
  static int64_t pitch(const GemmProblem& problem) { return round_up(problem.k, direct::kDecodedVec); }

  const GemmRoute& dense_;
};

}  // namespace

void append_weight_routes(std::vector<const GemmRoute*>& routes, const GemmRoute& dense) {
  static const GemvRoute gemv;
  static const ExpandedRoute expanded(dense);
  static const StagedRoute staged;
  routes.insert(routes.end(), {&gemv, &expanded, &staged});
}

}  // namespace tilewright::metal
