// The route "rows" of quantize_rows. Threads keep their elements in registers between finding the maximum and rounding.
#include "cuda/launch.hpp"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/quantize_rows.hpp"
#include "cuda/routes.hpp"
#include "kernels/common/fast_divmod.hpp"
#include "kernels/common/vec.hpp"
#include "kernels/common/visit_type.hpp"
#include "kernels/quantize/rounding.hpp"

namespace tilewright::cuda {
namespace {

using quantize::kVec;
using quantize::largest_of;

constexpr int kHeld = 4;  // A thread keeps this many vectors. The rest of a longer row is read again, from L2.
constexpr int kMostThreads = 512;
constexpr int kGroupSize = kScaleBlock;
constexpr int kGroupLanes = kGroupSize / kVec;
constexpr int kGroupThreads = 256;
constexpr int kGroupsHeld = 2;

TW_DEVICE uint32_t block_maximum(uint32_t value) {
  __shared__ uint32_t maxima[kMostThreads / 32];
  value = __reduce_max_sync(0xFFFFFFFFU, value);
  if (threadIdx.x % 32 == 0) maxima[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(0xFFFFFFFFU, threadIdx.x % 32 < blockDim.x / 32 ? maxima[threadIdx.x % 32] : 0);
}

/// One row of x and of q. `col` counts q's columns, and is a multiple of kVec.
template <DType Type, DType Code, bool ForPacked>
class Row {
 public:
  TW_DEVICE Row(const QuantizeRowsProblem& problem, int64_t row)
      : x_(static_cast<const Bits<kBytes>*>(problem.x.data) + (row * problem.x.row_stride)),
        q_(static_cast<uint8_t*>(problem.q.data) + (row * problem.q.row_stride)),
        cols_(static_cast<int>(problem.cols)) {}

  [[nodiscard]] TW_DEVICE bool has(int col) const { return (ForPacked ? col & ~15 : col) < cols_; }

  [[nodiscard]] TW_DEVICE Vec<Type, kVec> load(int col) const {
    if constexpr (ForPacked) {
      const int first = (col & ~15) + (col % 16 / 2);
      const Words<2> low = load_elements<2, 2>(x_ + first, 1, lesser(cols_ - first, 4));
      const Words<2> high = load_elements<2, 2>(x_ + first + 8, 1, lesser(cols_ - first - 8, 4));
      return {low.word[0], high.word[0], low.word[1], high.word[1]};
    } else {
      return load_elements<kBytes, kVec * kBytes / 4>(x_ + col, 1, lesser(cols_ - col, kVec));
    }
  }

  TW_DEVICE void store(int col, Vec<Type, kVec> vec, uint32_t largest) const {
    store_elements<1>(q_ + col, 1, ForPacked ? kVec : lesser(cols_ - col, kVec),
                      quantize::codes_of<Type, Code>(vec, largest));
  }

 private:
  static constexpr int kBytes = size_of(Type);

  const Bits<kBytes>* x_;
  uint8_t* q_;
  int cols_;
};

/// A block takes one row.
template <DType Type, DType Code, bool ForPacked>
__global__ void __launch_bounds__(kMostThreads, 2) quantize_rows(const __grid_constant__ QuantizeRowsProblem problem) {
  const Row<Type, Code, ForPacked> row(problem, blockIdx.x);
  const auto first = static_cast<int>(threadIdx.x * kVec);
  const auto stride = static_cast<int>(blockDim.x * kVec);
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  Vec<Type, kVec> held[kHeld] = {};
  TW_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (row.has(first + (i * stride))) held[i] = row.load(first + (i * stride));
  }
  uint32_t largest = 0;
  TW_NO_UNROLL
  for (int col = first + (kHeld * stride); row.has(col); col += stride)
    largest = max(largest, largest_of<Type>(row.load(col)));
  TW_UNROLL
  for (const auto& vec : held) largest = max(largest, largest_of<Type>(vec));
  largest = block_maximum(largest);

  if (threadIdx.x == 0) problem.scale[blockIdx.x * problem.scale_stride] = quantize::scale_of(largest, Code);
  TW_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (row.has(first + (i * stride))) row.store(first + (i * stride), held[i], largest);
  }
  TW_NO_UNROLL
  for (int col = first + (kHeld * stride); row.has(col); col += stride) row.store(col, row.load(col), largest);
}

struct GroupParams {
  QuantizeRowsProblem problem;
  FastDivmod groups_per_row;
  int groups;
};

/// Half a warp takes a group, and has kGroupsHeld of them in flight.
template <DType Type, DType Code, bool ForPacked>
__global__ void __launch_bounds__(kGroupThreads) quantize_groups(const __grid_constant__ GroupParams params) {
  constexpr int kGroupsAtOnce = kGroupThreads / kGroupLanes;
  const QuantizeRowsProblem& problem = params.problem;
  const auto for_each_group = [&](auto action) {
    TW_UNROLL
    for (int i = 0; i < kGroupsHeld; ++i) {
      int index = static_cast<int>((((blockIdx.x * kGroupsHeld) + i) * kGroupsAtOnce) + (threadIdx.x / kGroupLanes));
      const bool exists = index < params.groups;
      const int group = params.groups_per_row.divmod(index);
      const Row<Type, Code, ForPacked> row(problem, index);
      const int col = (group * kGroupSize) + static_cast<int>(threadIdx.x % kGroupLanes * kVec);
      action(i, row, col, exists && row.has(col),
             problem.scale + (index * problem.scale_stride) + (group * problem.scale_group_stride));
    }
  };
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  Vec<Type, kVec> held[kGroupsHeld] = {};
  for_each_group([&](int i, const auto& row, int col, bool present, float* /*scale*/) {
    if (present) held[i] = row.load(col);
  });
  for_each_group([&](int i, const auto& row, int col, bool present, float* scale) {
    uint32_t largest = largest_of<Type>(held[i]);
    TW_UNROLL
    for (int distance = kGroupLanes / 2; distance > 0; distance /= 2)
      largest = max(largest, __shfl_xor_sync(0xFFFFFFFFU, largest, distance));
    if (!present) return;
    row.store(col, held[i], largest);
    if (threadIdx.x % kGroupLanes == 0) *scale = quantize::scale_of(largest, Code);
  });
}

template <DType Type, DType Code, bool ForPacked>
void launch_quantize(const QuantizeRowsProblem& problem, const LaunchContext& context) {
  if (problem.group_size == 0) {
    const int64_t threads = round_up(greater<int64_t>(ceil_div(problem.cols, kVec * kHeld), 1), 32);
    return launch(quantize_rows<Type, Code, ForPacked>,
                  {.grid = static_cast<unsigned>(problem.rows),
                   .block = static_cast<unsigned>(lesser<int64_t>(threads, kMostThreads)),
                   .use_pdl = true},
                  problem, context);
  }
  const int64_t per_row = ceil_div(problem.cols, kGroupSize);
  const GroupParams params{problem, FastDivmod::of(per_row), static_cast<int>(problem.rows * per_row)};
  const auto blocks = static_cast<unsigned>(ceil_div(params.groups, kGroupsHeld * kGroupThreads / kGroupLanes));
  launch(quantize_groups<Type, Code, ForPacked>, {.grid = blocks, .block = kGroupThreads, .use_pdl = true}, params,
         context);
}

class RowsRoute final : public PlainRoute<QuantizeRowsProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "rows"; }
  [[nodiscard]] Features features() const override { return {Feature::row_groups}; }

  [[nodiscard]] std::string_view why_unsupported(const QuantizeRowsProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    if (problem.x.col_stride != 1 || problem.q.col_stride != 1) return "rows must be dense";
    if (problem.group_size != 0 && (problem.group_size != kGroupSize || problem.cols == 0))
      return "its groups have 128 elements";
    const int64_t units = problem.rows * (problem.group_size != 0 ? 2 * ceil_div(problem.cols, kGroupSize) : 1);
    return greater(units, 2 * problem.cols) > INT32_MAX ? "its indices are 32-bit" : "";
  }

  void launch(const QuantizeRowsProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    visit_float_type(problem.x.dtype, [&](auto type) {
      constexpr DType kType = decltype(type)::value;
      problem.q.dtype == DType::i8 ? launch_quantize<kType, DType::i8, false>(problem, context)
                                   : launch_quantize<kType, DType::e4m3, false>(problem, context);
    });
  }
};

}  // namespace

void quantize_rows_for_packed(const QuantizeRowsProblem& problem, const LaunchContext& context) {
  visit_type<DType::bf16, DType::f16>(
      problem.x.dtype, [&](auto type) { launch_quantize<decltype(type)::value, DType::e4m3, true>(problem, context); });
}

const QuantizeRowsRoute& quantize_rows_route() {
  static const RowsRoute route;
  return route;
}

}  // namespace tilewright::cuda
