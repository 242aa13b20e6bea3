// The `indexed` kernel: a matrix product or convolution in one launch, with every tensor as it lies. It reads an
// element at a time, at offsets from tables, and multiplies on tensor cores.
#include <utility>

#include "cuda/gemm/indexed/epilogue.cuh"
#include "cuda/gemm/indexed/host/launch.hpp"
#include "cuda/gemm/indexed/operand.cuh"
#include "cuda/launch.hpp"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/ptx/mma_sync.cuh"

namespace tilewright::cuda::indexed {
namespace {

template <Tile T>
TW_DEVICE void list_ks(const Params& params, const Tables<T>& tables, int first, int end, int phase) {
  if (threadIdx.x >= T.k) return;
  const Params::KEntries entries = params.k_entries(first + static_cast<int>(threadIdx.x), end, phase);
  tables.x_ks[threadIdx.x] = entries.x;
  tables.w_ks[threadIdx.x] = entries.w;
}

/// `half` picks eight of b's 16 columns. Split numbers leave out the products of their parts that are far below their
/// rounding. Tensor cores truncate their sums, so fp32 is added from zero, the smallest products first, and promoted.
template <DType Type, int Parts>
TW_DEVICE void multiply_add(float (&acc)[4], const Array<Chunk, Parts>& a, const Array<Chunk, Parts>& b, int half) {
  float partial[4] = {};
  float* const sum = Parts == split::kParts ? partial : acc;
  TW_UNROLL
  for (int smallness = Parts - 1; smallness >= 0; --smallness) {
    TW_UNROLL
    for (int a_part = 0; a_part <= smallness; ++a_part) {
      const Chunk& columns = b[smallness - a_part];
      ptx::MmaSync<Type>::run(sum[0], sum[1], sum[2], sum[3], a[a_part],
                              {columns.word[2 * half], columns.word[(2 * half) + 1]});
    }
  }
  if constexpr (Parts == split::kParts) {
    TW_UNROLL
    for (int i = 0; i < 4; ++i) acc[i] += partial[i];
  }
}

/// A warp's share of one k-tile, of which it has `k_left` or all.
template <DType Type, Tile T, int Parts, int Rows, int Cols>
TW_DEVICE void multiply(const OperandTile<T, Parts, false>& x, const OperandTile<T, Parts, true>& w, int k_left,
                        float (&acc)[Rows][Cols][4]) {
  TW_UNROLL
  for (int k = 0; k < T.k / T.warps_k; k += 16) {
    if (Parts > 1 && k >= k_left) break;
    Array<Chunk, Parts> a[Rows];
    TW_UNROLL
    for (int row = 0; row < Rows; ++row) a[row] = x.fragment(16 * row, k);
    TW_UNROLL
    for (int col = 0; col < Cols; col += 2) {
      const Array<Chunk, Parts> b = w.fragment(8 * col, k);
      TW_UNROLL
      for (int i = 0; i < 2 * Rows; ++i) multiply_add<Type>(acc[i / 2][col + (i % 2)], a[i / 2], b, i % 2);
    }
  }
}

/// `Type` is that of the parts.
template <Tile T, DType Type, int Parts>
TW_DEVICE void run_block(const Params& params) {
  extern __shared__ __align__(128) unsigned char memory[];
  const Tables<T> tables(static_cast<uint32_t>(__cvta_generic_to_shared(memory)));

  auto outer = static_cast<int>(blockIdx.x >> params.phase_bits);
  const auto phase = static_cast<int>(blockIdx.x - (outer << params.phase_bits));
  const int first_col = params.tiles_n.divmod(outer) * T.n;
  const int first_row = params.tiles_m.divmod(outer) * T.m;
  const int batch = params.batch.divmod(outer);
  const int k_begin = outer * params.k_between_splits;
  const int k_end = lesser(k_begin + params.k_of_block, params.k);

  // The last threads take the rows, because the first have the k of each k-tile.
  const auto thread = static_cast<int>(threadIdx.x);
  if (const int row = T.threads() - 1 - thread; row < T.m) {
    const RowOffsets offsets = params.row_offsets(first_row + row, phase);
    tables.x_rows[row] = offsets.x;
    tables.outputs[row] = {offsets.out, 0.0F};
    tables.residuals[row] = offsets.residual;
  }
  const int col = first_col + thread;
  if (thread < T.n) tables.w_rows[thread] = params.weight_row(col);

  constexpr int kWarpRows = T.m / T.warps_m, kWarpCols = T.n / T.warps_n;
  const int warp = thread / 32, k_warp = warp / (T.warps_m * T.warps_n);
  const int warp_row = warp % T.warps_m * kWarpRows, warp_col = warp / T.warps_m % T.warps_n * kWarpCols;
  const int warp_k = k_warp * (T.k / T.warps_k);
  OperandTile<T, Parts, false> x(params.x, params.x.offset_of_batch(outer, batch), tables.x_rows, tables.x_ks,
                                 tables.end, warp_row, warp_k);
  OperandTile<T, Parts, true> w(params.w, params.w.offset_of_batch(outer, batch), tables.w_rows, tables.w_ks,
                                tables.end + x.kBytes, warp_col, warp_k);
  list_ks(params, tables, k_begin, k_end, phase);
  __syncthreads();
  ptx::pdl_wait();
  // With an earlier trigger, the blocks of several later kernels would pile up, and then be spread unevenly.
  ptx::pdl_launch_dependents();
  x.load();
  w.load();
  const bool has_col = thread < T.n && col < params.n;
  const float bias = has_col ? element_or(params.bias, batch, col, 0.0F) : 0.0F;

  // The loads of the next k-tile are in flight while this one is multiplied.
  float acc[kWarpRows / 16][kWarpCols / 8][4] = {};
  TW_NO_UNROLL
  for (int k = k_begin; k < k_end; k += T.k) {
    const bool is_last = k + T.k >= k_end;
    __syncthreads();
    if (!is_last) list_ks(params, tables, k + T.k, k_end, phase);
    x.store();
    w.store();
    __syncthreads();
    if (!is_last) {
      x.load();
      w.load();
    }
    multiply<Type>(x, w, k_end - k - warp_k, acc);
  }

  if (thread < T.n) {
    tables.outputs[T.m + thread] = {has_col ? col * params.out.col_stride : kNoOutput, bias};
    tables.residuals[T.m + thread] = has_col ? col * params.residual.col_stride : 0;
  }
  __syncthreads();
  const OutputTile<T> out(params, tables);
  TW_UNROLL
  for (int i = 0; i < kWarpRows / 16; ++i) {
    TW_UNROLL
    for (int j = 0; j < kWarpCols / 8; ++j) out.stage(k_warp, warp_row + (16 * i), warp_col + (8 * j), acc[i][j]);
  }
  __syncthreads();
  out.finish(outer, batch, lesser(params.m - first_row, T.m), lesser(params.n - first_col, T.n));
}

template <int Index>
constexpr Tile kTile = kTiles[Index];

template <int Index, DType Type, int Parts>
__global__ void __launch_bounds__(kTile<Index>.threads(), kTile<Index>.resident_blocks(Parts))
    indexed_gemm(const __grid_constant__ Params params) {
  run_block<kTile<Index>, Type, Parts>(params);
}

template <DType Type, int Parts>
auto kernel_of(int tile) {
  return []<size_t... Index>(std::index_sequence<Index...>) {
    return std::array{&indexed_gemm<Index, Type, Parts>...};
  }(std::make_index_sequence<kTiles.size()>())[tile];
}

auto kernel_for(int tile, const Params& params) {
  if (params.parts == 1)
    return params.x.dtype == DType::f16 ? kernel_of<DType::f16, 1>(tile) : kernel_of<DType::bf16, 1>(tile);
  return params.parts == 2 ? kernel_of<DType::bf16, 2>(tile) : kernel_of<DType::bf16, split::kParts>(tile);
}

}  // namespace

void launch_kernel(int tile, const Params& params, int64_t blocks, const LaunchContext& context) {
  cuda::launch(kernel_for(tile, params),
               {.grid = static_cast<unsigned>(blocks),
                .block = static_cast<unsigned>(kTiles[tile].threads()),
                .shared_bytes = kTiles[tile].shared_bytes(params.parts),
                .use_pdl = true},
               params, context);
}

}  // namespace tilewright::cuda::indexed
