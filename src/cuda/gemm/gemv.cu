// The route "gemv", for a few rows of fp32. Memory bounds those even on FMA, which needs no split copy of x.
#include "core/alignment.hpp"
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/prefetch.cuh"
#include "cuda/routes.hpp"
#include "kernels/epilogue/stock.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kMostWarps = 8;
constexpr int kMostRows = 8;
constexpr int kCols = 4;  ///< A block takes this many weight rows, and its threads share their k.

// A transposed weight's block takes one cache line of each k, and its threads share the k.
constexpr int kMostStripWarps = 16, kMostStripRows = 4;
constexpr int kStripLanes = 8, kStripCols = 4 * kStripLanes;

struct Gemv {
  MatrixRef x, w;
  EpilogueParams epilogue;
  int m, n, k;
};

TW_DEVICE void finish(const Gemv& params, int row, int col, float total) {
  const bool gated = is_gated(params.epilogue.activation);
  __builtin_assume(!gated);
  finish_element(params.epilogue, blockIdx.y, row, col, total, 0.0F);
}

/// Rows past the edges read the last one again.
template <int Rows>
__global__ void __launch_bounds__(32 * kMostWarps) gemv_kernel(const __grid_constant__ Gemv params) {
  __shared__ float warp_sums[kMostWarps][Rows * kCols];
  const auto first_col = static_cast<int>(blockIdx.x * kCols);
  const auto row_of = [](const MatrixRef& matrix, int row, int rows) {
    return reinterpret_cast<const float4*>(static_cast<const float*>(matrix.data) +
                                           offset_of(matrix, blockIdx.y, lesser(row, rows - 1), 0));
  };
  const auto chunks = static_cast<unsigned>(params.k / 4);
  const float4* weights[kCols];
  TW_UNROLL
  for (int col = 0; col < kCols; ++col) {
    weights[col] = row_of(params.w, first_col + col, params.n);
    if (threadIdx.x < chunks) ptx::prefetch_line_to_l2(weights[col] + threadIdx.x);
  }
  Gpu::pdl_wait();

  float sums[Rows * kCols] = {};
#pragma unroll 2
  for (unsigned chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) {
    float4 w[kCols];
    TW_UNROLL
    for (int col = 0; col < kCols; ++col) w[col] = __ldcs(weights[col] + chunk);
    TW_UNROLL
    for (int row = 0; row < Rows; ++row) {
      const float4 x = row_of(params.x, row, params.m)[chunk];
      TW_UNROLL
      for (int col = 0; col < kCols; ++col) {
        float& sum = sums[(row * kCols) + col];
        sum = fmaf(x.w, w[col].w, fmaf(x.z, w[col].z, fmaf(x.y, w[col].y, fmaf(x.x, w[col].x, sum))));
      }
    }
  }

  // In each round a lane hands half of its sums to another, so lane i ends with the warp's sum i.
  TW_UNROLL
  for (int distance = 16; distance > 0; distance /= 2) {
    const bool upper = (threadIdx.x & distance) != 0;
    TW_UNROLL
    for (int i = 0; i < lesser(distance, Rows * kCols); ++i) {
      const float other = distance < Rows * kCols ? sums[(i + distance) % (Rows * kCols)] : sums[i];
      sums[i] = (upper ? other : sums[i]) + __shfl_xor_sync(0xFFFFFFFFU, upper ? sums[i] : other, distance);
    }
  }
  if (threadIdx.x % 32 < Rows * kCols) warp_sums[threadIdx.x / 32][threadIdx.x % 32] = sums[0];
  __syncthreads();
  const auto row = static_cast<int>(threadIdx.x / kCols);
  const int col = first_col + static_cast<int>(threadIdx.x % kCols);
  if (row >= params.m || col >= params.n) return;
  float total = 0;
  for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) total += warp_sums[warp][threadIdx.x];
  finish(params, row, col, total);
}

template <int Rows>
__global__ void __launch_bounds__(32 * kMostStripWarps, 1) transposed_gemv_kernel(const __grid_constant__ Gemv params) {
  constexpr int kInFlight = 4;
  __shared__ float warp_sums[kMostStripWarps][Rows * kStripCols];
  const auto first_col = static_cast<int>(blockIdx.x * kStripCols);
  const auto own_col = static_cast<int>(threadIdx.x % kStripLanes * 4);
  const auto step = static_cast<int>(blockDim.x / kStripLanes);
  const float* const weights = static_cast<const float*>(params.w.data) +
                               offset_of(params.w, blockIdx.y, lesser(first_col + own_col, params.n - 4), 0);
  const float* const x = static_cast<const float*>(params.x.data) + offset_of(params.x, blockIdx.y, 0, 0);
  Gpu::pdl_wait();

  float sums[Rows * 4] = {};
  TW_NO_UNROLL
  for (auto first = static_cast<int>(threadIdx.x / kStripLanes); first < params.k; first += kInFlight * step) {
    float4 w[kInFlight];
    float inputs[kInFlight][Rows];
    TW_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const int k = first + (i * step);
      w[i] = k < params.k ? __ldcs(reinterpret_cast<const float4*>(weights + (k * params.w.col_stride))) : float4{};
      TW_UNROLL
      for (int row = 0; row < Rows; ++row)
        inputs[i][row] = k < params.k && row < params.m ? x[offset_of(params.x, 0, row, k)] : 0.0F;
    }
    TW_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      const float cols[4] = {w[i].x, w[i].y, w[i].z, w[i].w};
      TW_UNROLL
      for (int j = 0; j < Rows * 4; ++j) sums[j] = fmaf(inputs[i][j / 4], cols[j % 4], sums[j]);
    }
  }

  TW_UNROLL
  for (int j = 0; j < Rows * 4; ++j) {
    TW_UNROLL
    for (int distance = kStripLanes; distance < 32; distance *= 2)
      sums[j] += __shfl_xor_sync(0xFFFFFFFFU, sums[j], distance);
    if (threadIdx.x % 32 < kStripLanes) warp_sums[threadIdx.x / 32][(j / 4 * kStripCols) + own_col + (j % 4)] = sums[j];
  }
  __syncthreads();
  const int col = first_col + static_cast<int>(threadIdx.x % kStripCols);
  if (col >= params.n) return;
  TW_NO_UNROLL
  for (unsigned index = threadIdx.x; index < params.m * kStripCols; index += blockDim.x) {
    float total = 0;
    for (unsigned warp = 0; warp < blockDim.x / 32; ++warp) total += warp_sums[warp][index];
    finish(params, static_cast<int>(index / kStripCols), col, total);
  }
}

template <int Rows>
auto kernel_of(bool transposes) {
  return transposes ? transposed_gemv_kernel<Rows> : gemv_kernel<Rows>;
}

bool has_dense_k(const GemmProblem& problem) {
  return problem.k % 4 == 0 && has_vector_rows(problem.a, problem.batch, problem.m) &&
         has_vector_rows(problem.w, problem.batch, problem.n);
}

bool has_transposed_weight(const GemmProblem& problem) {
  return problem.m <= kMostStripRows && problem.n % 4 == 0 &&
         has_vector_rows(transposed(problem.w), problem.batch, problem.k);
}

class GemvRoute final : public PlainRoute<GemmProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "gemv"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs} | kDenseProducts | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    if (problem.m > kMostRows) return "it takes at most 8 rows";
    if (problem.batch > UINT16_MAX || greater(problem.n, problem.k) > (1 << 30)) return "the product is too large";
    return has_dense_k(problem) || has_transposed_weight(problem)
               ? ""
               : "rows, or with up to 4 of them the weight's columns, must be dense and whole aligned chunks of 16 "
                 "bytes";
  }

  /// Short rows leave most of a warp idle, and a copy of the weight takes longer than the product.
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override {
    if (problem.batch_invariant || problem.staged_bytes >= 4 * problem.n * problem.k) return false;
    if (!has_dense_k(problem)) {
      const int64_t strips = problem.batch * ceil_div(problem.n, kStripCols);
      const int64_t least_strips = device.processors * (problem.k > 1024 ? 7 : 4) / 8;
      return problem.k <= 256 || (strips >= least_strips && problem.n >= kStripCols);
    }
    const int64_t blocks = problem.batch * ceil_div(problem.n, kCols);
    return blocks >= device.processors ? problem.k >= 128 || blocks < 16 * device.processors : problem.k <= 8192;
  }

  void launch(const GemmProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const Gemv params{problem.a,
                      problem.w,
                      problem.epilogue,
                      static_cast<int>(problem.m),
                      static_cast<int>(problem.n),
                      static_cast<int>(problem.k)};
    const bool transposes = !has_dense_k(problem);
    const dim3 grid(ceil_div(params.n, transposes ? kStripCols : kCols), static_cast<unsigned>(problem.batch));
    // More warps shorten a block's loop, and fewer let all the blocks start at once.
    const int64_t room = int64_t{24} * context.device.processors / (int64_t{grid.x} * grid.y);
    const int64_t warps = std::clamp<int64_t>(lesser<int64_t>(ceil_div(params.k, transposes ? 16 : 128), room), 1,
                                              transposes ? kMostStripWarps : kMostWarps);
    const auto kernel =
        params.m == 1 ? kernel_of<1>(transposes) : (params.m <= 4 ? kernel_of<4>(transposes) : gemv_kernel<kMostRows>);
    cuda::launch(kernel, {.grid = grid, .block = static_cast<unsigned>(32 * warps), .use_pdl = true}, params, context);
  }
};

}  // namespace

const GemmRoute& gemv_route() {
  static const GemvRoute route;
  return route;
}

}  // namespace tilewright::cuda
