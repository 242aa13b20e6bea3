// The route "small", for products that take less time than the launches that would copy or split their operands. It
// reads them as they lie, an element at a time, and multiplies by FMA.
#include "core/alignment.hpp"
#include "cuda/gpu.cuh"
#include "cuda/launch.hpp"
#include "cuda/routes.hpp"
#include "kernels/common/fast_divmod.hpp"
#include "kernels/common/visit_type.hpp"
#include "kernels/epilogue/stock.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 32, kTileK = 64;
constexpr int kEach = kTile * kTileK / kThreads;
constexpr int kCols = 4;  ///< A thread has this many outputs of one row.

/// Rows lie four banks apart, so that those which a warp reads at once share none.
using SharedTile = float[kTile][kTileK + 4];

struct Small {
  MatrixRef x, w;
  EpilogueParams epilogue;
  int m, n, k;
  FastDivmod tiles_m, tiles_n;
};

/// A thread's elements of one operand's k-tile. Neighbouring threads follow the dense axis.
template <DType Type>
class TileLoader {
 public:
  TW_DEVICE TileLoader(const MatrixRef& matrix, int batch, int first_row, int rows)
      : along_k_(matrix.col_stride == 1),
        row_(static_cast<int>(along_k_ ? threadIdx.x / kTileK : threadIdx.x % kTile)),
        k_(static_cast<int>(along_k_ ? threadIdx.x % kTileK : threadIdx.x / kTile)),
        rows_left_(rows - first_row - row_),
        matrix_(matrix),
        next_(static_cast<const Bits<kBytes>*>(matrix.data) + offset_of(matrix, batch, first_row + row_, k_)) {}

  /// Elements past the edges are zeros.
  TW_DEVICE void load(int k_left) {
    const int count = along_k_ ? (k_ < k_left ? ceil_div(rows_left_, kRowStep) : 0)
                               : (rows_left_ > 0 ? ceil_div(k_left - k_, kKStep) : 0);
    const int64_t step = along_k_ ? kRowStep * matrix_.row_stride : kKStep * matrix_.col_stride;
    TW_UNROLL
    for (int i = 0; i < kEach; ++i) loaded_[i] = i < count ? next_[i * step] : 0;
    next_ += kTileK * matrix_.col_stride;
  }

  TW_DEVICE void store(SharedTile& tile) const {
    TW_UNROLL
    for (int i = 0; i < kEach; ++i)
      (along_k_ ? tile[row_ + (i * kRowStep)][k_] : tile[row_][k_ + (i * kKStep)]) = load_float(loaded_, Type, i);
  }

 private:
  static constexpr int kBytes = size_of(Type);
  static constexpr int kRowStep = kThreads / kTileK, kKStep = kThreads / kTile;

  bool along_k_;
  int row_, k_, rows_left_;
  const MatrixRef& matrix_;
  const Bits<kBytes>* next_;
  Bits<kBytes> loaded_[kEach];
};

template <DType Type>
__global__ void __launch_bounds__(kThreads, 2) small_gemm(const __grid_constant__ Small params) {
  __shared__ __align__(kChunkBytes) SharedTile x_tile;
  __shared__ __align__(kChunkBytes) SharedTile w_tile;
  auto batch = static_cast<int>(blockIdx.x);
  const int first_col = params.tiles_n.divmod(batch) * kTile;
  const int first_row = params.tiles_m.divmod(batch) * kTile;
  const auto row = static_cast<int>((threadIdx.x % 16) + (threadIdx.x / 128 * 16));
  const auto col = static_cast<int>(threadIdx.x / 16 % 8 * kCols);
  const int cols = first_row + row < params.m ? lesser(params.n - first_col - col, kCols) : 0;
  TileLoader<Type> x(params.x, batch, first_row, params.m);
  TileLoader<Type> w(params.w, batch, first_col, params.n);
  const bool gated = is_gated(params.epilogue.activation);
  __builtin_assume(!gated);
  Gpu::pdl_wait();

  x.load(params.k);
  w.load(params.k);
  const auto columns = StockEpilogue::columns<kCols>(params.epilogue, batch, first_col + col, cols);
  Array<float, kCols> acc{};
  for (int k_left = params.k; k_left > 0; k_left -= kTileK) {
    x.store(x_tile);
    w.store(w_tile);
    __syncthreads();
    x.load(k_left - kTileK);
    w.load(k_left - kTileK);
#pragma unroll 4
    for (int k = 0; k < (cols > 0 ? lesser(k_left, kTileK) : 0); k += 4) {
      const float4 a = *reinterpret_cast<const float4*>(&x_tile[row][k]);
      TW_UNROLL
      for (int i = 0; i < kCols; ++i) {
        const float4 b = *reinterpret_cast<const float4*>(&w_tile[col + i][k]);
        acc[i] = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, acc[i]))));
      }
    }
    __syncthreads();
  }
  if (cols > 0) StockEpilogue::finish<kCols>(params.epilogue, columns, batch, first_row + row, acc, {});
}

int64_t blocks_of(const GemmProblem& problem) {
  return problem.batch * ceil_div(problem.m, kTile) * ceil_div(problem.n, kTile);
}

bool has_aligned_axis(MatrixRef matrix, int64_t batch, int64_t rows, int64_t k) {
  if (has_vector_rows(matrix, batch, rows)) return true;
  std::swap(matrix.row_stride, matrix.col_stride);
  return has_vector_rows(matrix, batch, k);
}

class SmallRoute final : public PlainRoute<GemmProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "small"; }
  [[nodiscard]] Features features() const override {
    return Features{Feature::f32_inputs, Feature::half_inputs} | kDenseProducts | kUngatedEpilogue;
  }

  [[nodiscard]] std::string_view why_unsupported(const GemmProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    return std::max({problem.m, problem.n, problem.k, blocks_of(problem)}) > (1 << 30) ? "its indices are 32-bit" : "";
  }

  /// Work is counted in steps of k for one block on each multiprocessor.
  [[nodiscard]] bool is_preferred(const GemmProblem& problem, const DeviceFacts& device) const override {
    constexpr int64_t kWorkOfABlock = 24, kWorkOfALaunch = 160;
    const int launches = (has_aligned_axis(problem.a, problem.batch, problem.m, problem.k) ? 0 : 1) +
                         (has_aligned_axis(problem.w, problem.batch, problem.n, problem.k) ? 0 : 1) +
                         (problem.a.dtype == DType::f32 && problem.precision == Precision::full ? 1 : 0);
    const int64_t work = ceil_div(blocks_of(problem), device.processors) * (problem.k + kWorkOfABlock);
    return !problem.batch_invariant && work <= launches * kWorkOfALaunch;
  }

  void launch(const GemmProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const Small params{.x = problem.a,
                       .w = problem.w,
                       .epilogue = problem.epilogue,
                       .m = static_cast<int>(problem.m),
                       .n = static_cast<int>(problem.n),
                       .k = static_cast<int>(problem.k),
                       .tiles_m = FastDivmod::of(ceil_div(problem.m, kTile)),
                       .tiles_n = FastDivmod::of(ceil_div(problem.n, kTile))};
    const auto kernel = visit_float_type(problem.a.dtype, [](auto type) { return &small_gemm<decltype(type)::value>; });
    cuda::launch(kernel, {.grid = static_cast<unsigned>(blocks_of(problem)), .block = kThreads, .use_pdl = true},
                 params, context);
  }
};

}  // namespace

const GemmRoute& small_route() {
  static const SmallRoute route;
  return route;
}

}  // namespace tilewright::cuda
