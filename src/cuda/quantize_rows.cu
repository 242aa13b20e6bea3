// The route "rows" of quantize_rows: a block keeps its row in registers between finding the maximum and rounding.
#include "cuda/launch.hpp"
#include "cuda/ptx/griddepcontrol.cuh"
#include "cuda/ptx/half2.cuh"
#include "cuda/routes.hpp"
#include "kernels/common/vec.hpp"
#include "kernels/common/visit_type.hpp"
#include "kernels/formats/quantize_jobs.hpp"

namespace tilewright::cuda {
namespace {

constexpr int kVec = 8;   // elements that a thread moves at a time
constexpr int kHeld = 4;  // runs that it keeps; the rest of a longer row is read again, from L2
constexpr int kMostThreads = 512;

/// The magnitude bits of a run's largest element, as an fp32.
template <DType Type>
TW_DEVICE uint32_t largest_of(Vec<Type, kVec> run) {
  uint32_t largest = 0;
  TW_UNROLL
  for (const uint32_t word : run.word) {
    largest = Type == DType::f32 ? max(largest, word & 0x7FFFFFFFU) : __vmaxu2(largest, word & 0x7FFF7FFFU);
  }
  if constexpr (Type == DType::f32) return largest;
  return magnitude_bits(decode<Type, 2>({max(largest >> 16, largest & 0xFFFFU)})[0]);
}

TW_DEVICE uint32_t block_maximum(uint32_t value) {
  __shared__ uint32_t maxima[kMostThreads / 32];
  value = __reduce_max_sync(0xFFFFFFFFU, value);
  if (threadIdx.x % 32 == 0) maxima[threadIdx.x / 32] = value;
  __syncthreads();
  return __reduce_max_sync(0xFFFFFFFFU, threadIdx.x % 32 < blockDim.x / 32 ? maxima[threadIdx.x % 32] : 0);
}

/// Values lie within the format's range, give or take one rounding.
template <DType Code>
TW_DEVICE uint32_t four_codes(const float* values) {
  if constexpr (Code == DType::i8) {
    uint32_t bytes[4];
    TW_UNROLL
    for (int i = 0; i < 4; ++i) bytes[i] = __float_as_uint(__fadd_rn(values[i], 0x1.8p23F));
    return __byte_perm(__byte_perm(bytes[0], bytes[1], 0x40), __byte_perm(bytes[2], bytes[3], 0x40), 0x5410);
  }
#if __CUDA_ARCH__ >= 890
  return ptx::cvt_e4m3x2_f32(values[0], values[1]) | (ptx::cvt_e4m3x2_f32(values[2], values[3]) << 16);
#else
  uint32_t codes = 0;
  TW_UNROLL
  for (int i = 0; i < 4; ++i) codes |= uint32_t{to_e4m3(values[i])} << (8 * i);
  return codes;
#endif
}

template <DType Type, DType Code>
__global__ void __launch_bounds__(kMostThreads, 2) quantize_rows(const __grid_constant__ QuantizeRowsProblem problem) {
  constexpr int kBytes = size_of(Type);
  constexpr float kLimit = Code == DType::i8 ? 127.0F : 448.0F;
  const auto* const x = static_cast<const Bits<kBytes>*>(problem.x.data) + (blockIdx.x * problem.x.row_stride);
  auto* const q = static_cast<uint8_t*>(problem.q.data) + (blockIdx.x * problem.q.row_stride);
  const auto cols = static_cast<int>(problem.cols);
  const auto first = static_cast<int>(threadIdx.x * kVec);
  const auto stride = static_cast<int>(blockDim.x * kVec);
  const auto load = [&](int col) {
    return load_elements<kBytes, kVec * kBytes / 4>(x + col, 1, lesser(cols - col, kVec));
  };
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();

  Vec<Type, kVec> held[kHeld] = {};
  TW_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (first + (i * stride) < cols) held[i] = load(first + (i * stride));
  }
  uint32_t bits = 0;
  for (int col = first + (kHeld * stride); col < cols; col += stride) bits = max(bits, largest_of<Type>(load(col)));
  TW_UNROLL
  for (const auto& run : held) bits = max(bits, largest_of<Type>(run));
  bits = block_maximum(bits);

  const float largest = __uint_as_float(bits);
  const bool finite = bits < kInfinityBits;
  if (threadIdx.x == 0) problem.scale[blockIdx.x * problem.scale_stride] = finite ? largest / kLimit : quiet_nan();
  const float lift = largest < 0x1p-100F ? 0x1p64F : 1.0F;  // keeps the factor finite
  const float factor = kLimit / (largest * lift);
  const auto store = [&](int col, Vec<Type, kVec> run) {
    Array<float, kVec> values = decode<Type, kVec>(run);
    TW_UNROLL
    for (float& value : values.items) value = __fmul_rn(value * lift, factor);
    const Words<2> codes{four_codes<Code>(&values[0]), four_codes<Code>(&values[4])};
    store_elements<1>(q + col, 1, lesser(cols - col, kVec), finite && bits != 0 ? codes : Words<2>{});
  };
  TW_UNROLL
  for (int i = 0; i < kHeld; ++i) {
    if (first + (i * stride) < cols) store(first + (i * stride), held[i]);
  }
  for (int col = first + (kHeld * stride); col < cols; col += stride) store(col, load(col));
}

template <DType Type>
auto kernel_for(DType code) {
  return code == DType::i8 ? quantize_rows<Type, DType::i8> : quantize_rows<Type, DType::e4m3>;
}

class RowsRoute final : public PlainRoute<QuantizeRowsProblem> {
 public:
  [[nodiscard]] std::string_view name() const override { return "rows"; }
  [[nodiscard]] Features features() const override { return {}; }

  [[nodiscard]] std::string_view why_unsupported(const QuantizeRowsProblem& problem,
                                                 const DeviceFacts& /*device*/) const override {
    if (problem.x.col_stride != 1 || problem.q.col_stride != 1) return "rows must be dense";
    return greater(problem.rows, 2 * problem.cols) > INT32_MAX ? "its indices are 32-bit" : "";
  }

  void launch(const QuantizeRowsProblem& problem, const Plan& /*plan*/, const LaunchContext& context) const override {
    const auto kernel = visit_float_type(problem.x.dtype,
                                         [&](auto type) { return kernel_for<decltype(type)::value>(problem.q.dtype); });
    const int64_t threads = round_up(greater<int64_t>(ceil_div(problem.cols, kVec * kHeld), 1), 32);
    cuda::launch(kernel,
                 {.grid = dim3(static_cast<unsigned>(problem.rows)),
                  .block = dim3(static_cast<unsigned>(lesser<int64_t>(threads, kMostThreads))),
                  .use_pdl = true},
                 problem, context);
  }
};

}  // namespace

const QuantizeRowsRoute& quantize_rows_route() {
  static const RowsRoute route;
  return route;
}

}  // namespace tilewright::cuda
