#include "kernels/rows/host/routes.hpp"

#include <bit>
#include <cmath>

#include "core/alignment.hpp"
#include "core/backend.hpp"
#include "core/counted_route.hpp"
#include "core/views.hpp"

namespace tilewright::gpu {
namespace {

constexpr std::array kThreadChunks = {1, 2, rows::kHeld};

/// Threads take fewer chunks until there are this many, which is about what a large GPU holds at once.
constexpr int64_t kEnoughThreads = 1 << 16;

/// On an H100, interleaved rows are fastest with about this many threads each, over the root of their number.
constexpr double kInterleavedThreads = 1500;

constexpr int64_t kMostIndices = 1 << 30;

rows::Teams teams_of(int64_t count, int64_t threads) {
  const auto last = static_cast<uint32_t>(std::clamp<int64_t>(threads, 1, rows::kThreads) - 1);
  return {.rows = static_cast<int32_t>(count), .thread_bits = static_cast<int32_t>(std::bit_width(last))};
}

/// The tensor's rows must lie along at most two axes.
MatrixRef as_matrix(const RowsRef& tensor) {
  return {.data = tensor.data,
          .batch_stride = tensor.strides[1],
          .row_stride = tensor.strides[0],
          .col_stride = tensor.col_stride,
          .dtype = tensor.dtype};
}

int64_t chunks_in(int64_t cols, DType dtype) { return ceil_div(cols * size_of(dtype), kChunkBytes); }

bool has_chunks(const VectorRef& weight, DType dtype) {
  return weight.data == nullptr ||
         (weight.dtype == dtype && weight.stride == 1 && is_aligned(weight.data, kChunkBytes));
}

template <class Base, class Params>
class KernelRoute : public Base {
 public:
  using Launch = void (*)(const Params&, const LaunchContext&);

  template <class... Arguments>
  explicit KernelRoute(Launch kernel, const Arguments&... arguments) : Base(arguments...), kernel_(kernel) {}

  [[nodiscard]] bool is_portable() const final { return true; }
  [[nodiscard]] Features features() const final { return {}; }

 protected:
  void run(const Params& params, const LaunchContext& context) const { kernel_(params, context); }

 private:
  Launch kernel_;
};

/// A variant is a thread's number of chunks.
class NormRoute final : public KernelRoute<CountedRoute<RmsNormProblem>, rows::NormParams> {
 public:
  explicit NormRoute(Launch kernel) : KernelRoute(kernel, kThreadChunks) {}

  [[nodiscard]] std::string_view name() const override { return "one_pass"; }

  [[nodiscard]] std::string_view why_unsupported(const RmsNormProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    if (problem.axes.count > 2) return "its rows must lie along at most two axes";
    return greater(problem.rows, problem.cols) > kMostIndices ? "its indices are 32-bit" : "";
  }

  void launch(const RmsNormProblem& problem, const Plan& plan, const LaunchContext& context) const override {
    if (!is_staged(problem)) return normalize(problem, plan.settings<int>(), context);
    RmsNormProblem dense = problem;
    dense.x = dense.out = {context.workspace, {problem.cols}, 1, problem.x.dtype};
    const auto copy = [&](const RowsRef& source, const RowsRef& target) {
      backend_for(context.device.kind).copy(copy_between(view_of(source, problem), view_of(target, problem)), context);
    };
    copy(problem.x, dense.x);
    normalize(dense, plan.settings<int>(), context);
    copy(dense.out, problem.out);
  }

 private:
  static bool has_interleaved_rows(const RmsNormProblem& problem) {
    return problem.x.strides[0] == 1 && problem.cols > 1 && problem.x.col_stride != 1;
  }

  /// With few such rows, either the blocks would be few, or each would use only part of every sector. If the rows are
  /// long, two transposes then take less time.
  static bool is_staged(const RmsNormProblem& problem) {
    return has_interleaved_rows(problem) && problem.axes.count == 1 && problem.residual.data == nullptr &&
           problem.rows >= 4 && problem.rows < 4096 && problem.cols >= 2048;
  }

  static TensorView view_of(const RowsRef& tensor, const RmsNormProblem& problem) {
    TensorView view = TensorView::dense(tensor.data, tensor.dtype, {problem.rows, problem.cols});
    view.strides = {tensor.strides[0], tensor.col_stride};
    return view;
  }

  [[nodiscard]] size_t workspace_bytes(const RmsNormProblem& problem, int /*count*/) const override {
    return is_staged(problem) ? problem.rows * problem.cols * size_of(problem.x.dtype) : 0;
  }

  void normalize(const RmsNormProblem& problem, int thread_chunks, const LaunchContext& context) const {
    const bool interleaves_rows = has_interleaved_rows(problem);
    int64_t threads = ceil_div(chunks_in(problem.cols, problem.x.dtype), thread_chunks);
    // With more such rows in a block, it uses more of each sector, but the blocks are fewer and take longer.
    if (interleaves_rows) {
      const auto balanced = static_cast<uint64_t>(kInterleavedThreads / std::sqrt(problem.rows));
      threads = lesser(threads, greater<int64_t>(static_cast<int64_t>(std::bit_floor(balanced)), rows::kThreads / 32));
    }
    run({.x = as_matrix(problem.x),
         .residual = as_matrix(problem.residual),
         .out = as_matrix(problem.out),
         .sum = as_matrix(problem.sum),
         .weight = problem.weight,
         .teams = teams_of(problem.rows, threads),
         .rows_per_batch = FastDivmod::of(problem.axes.extents[0]),
         .cols = static_cast<int32_t>(problem.cols),
         .eps = problem.eps,
         .weight_offset = problem.weight_offset,
         .activation = problem.activation,
         .in_chunks = in_chunks(problem),
         .interleaves_rows = interleaves_rows},
        context);
  }

  [[nodiscard]] int usual_count(const RmsNormProblem& problem) const override {
    const int64_t all = problem.rows * chunks_in(problem.cols, problem.x.dtype);
    int chunks = kThreadChunks.back();
    while (chunks > 1 && all / chunks < kEnoughThreads) chunks /= 2;
    return chunks;
  }

  static bool in_chunks(const RmsNormProblem& problem) {
    const DType dtype = problem.x.dtype;
    const auto fits = [&](const RowsRef& tensor) {
      return tensor.data == nullptr ||
             (tensor.dtype == dtype &&
              has_vector_rows(as_matrix(tensor), problem.axes.extents[1], problem.axes.extents[0]));
    };
    return problem.cols * size_of(dtype) % kChunkBytes == 0 && fits(problem.x) && fits(problem.residual) &&
           fits(problem.out) && fits(problem.sum) &&
           (has_chunks(problem.weight, dtype) || has_chunks(problem.weight, DType::f32));
  }
};

class RotaryRoute final : public KernelRoute<PlainRoute<RotaryProblem>, rows::RotaryParams> {
 public:
  using KernelRoute::KernelRoute;

  [[nodiscard]] std::string_view name() const override { return "one_pass"; }

  [[nodiscard]] std::string_view why_unsupported(const RotaryProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    const DType dtype = problem.q.in.dtype;
    const auto fits = [&](const MatrixRef& matrix) {
      return matrix.dtype == dtype && has_vector_rows(matrix, problem.batch, problem.tokens);
    };
    const auto heads_fit = [&](const Heads& heads) {
      return fits(heads.in) && fits(heads.out) && keeps_alignment(heads.in_head_stride, heads.count, dtype) &&
             keeps_alignment(heads.out_head_stride, heads.count, dtype) && has_chunks(heads.weight, dtype);
    };
    if (problem.cols / 2 * size_of(dtype) % kChunkBytes != 0 || !heads_fit(problem.q) || !heads_fit(problem.k) ||
        !fits(problem.cos) || !fits(problem.sin)) {
      return "all operands must have one type, and each half of a head must be whole aligned chunks of 16 bytes";
    }
    if (chunks_in(problem.cols / 2, dtype) > rows::kThreads) return "a head may have at most 8192 bytes";
    return problem.rows() > kMostIndices ? "its indices are 32-bit" : "";
  }

  void launch(const RotaryProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    run({.problem = problem,
         .teams = teams_of(problem.rows(), chunks_in(problem.cols / 2, problem.q.in.dtype)),
         .heads = FastDivmod::of(problem.heads()),
         .tokens = FastDivmod::of(problem.tokens)},
        context);
  }
};

class TopKRoute final : public KernelRoute<PlainRoute<TopKProblem>, rows::TopKParams> {
 public:
  using KernelRoute::KernelRoute;

  [[nodiscard]] std::string_view name() const override { return "ranks"; }

  [[nodiscard]] std::string_view why_unsupported(const TopKProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    if (problem.axes.count > 1) return "its rows must be evenly spaced";
    if (problem.cols > rows::kMostLogits) return "a row may have at most 1024 logits";
    return problem.rows > kMostIndices ? "its indices are 32-bit" : "";
  }

  void launch(const TopKProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    run({.logits = as_matrix(problem.logits),
         .weights = as_matrix(problem.weights),
         .ids = as_matrix(problem.ids),
         .teams = teams_of(problem.rows, problem.cols),
         .cols = problem.cols,
         .k = problem.k,
         .renormalize = problem.renormalize},
        context);
  }
};

}  // namespace

RowRoutes::RowRoutes(RowKernels kernels)
    : rms_norm_(std::make_unique<NormRoute>(kernels.rms_norm)),
      rotary_(std::make_unique<RotaryRoute>(kernels.rotary)),
      top_k_(std::make_unique<TopKRoute>(kernels.top_k)) {}

}  // namespace tilewright::gpu
