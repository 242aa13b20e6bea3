#include "cuda/gemm/sm90/host/can_implement.hpp"

#include <algorithm>

#include "cuda/gemm/host/tensor_map.hpp"
#include "cuda/gemm/sm90/tile.hpp"

namespace tilewright::hopper {
namespace {

constexpr int64_t kMaxExtent = (int64_t{1} << 31) - 1024;  // coordinates are 32-bit, and tiles overhang
constexpr int64_t kMaxExactInt8 = (1 << 17) - 1;

bool is_aligned(const void* data) { return reinterpret_cast<uintptr_t>(data) % 16 == 0; }

bool is_pitch(int64_t stride, DType dtype) {
  return stride > 0 && stride < (int64_t{1} << 38) && stride * size_of(dtype) % 16 == 0;
}

MatrixRef transposed(MatrixRef matrix) {
  std::swap(matrix.row_stride, matrix.col_stride);
  return matrix;
}

bool straddles(const MatrixRef& matrix) {
  return std::max(matrix.row_stride, matrix.col_stride) * size_of(matrix.dtype) % kRowBytes != 0;
}

/// wgmma transposes 16-bit operands only.
bool is_loadable(const GemmProblem& problem, const MatrixRef& matrix, int64_t rows) {
  return tma_addresses(matrix, problem.batch, rows) || (size_of(matrix.dtype) == 2 && !problem.is_packed &&
                                                        tma_addresses(transposed(matrix), problem.batch, problem.k));
}

bool axis_fits_im2col(int64_t extent, int64_t out_extent, int64_t pad, int64_t stride, int64_t reach) {
  const int64_t upper = upper_corner(extent, out_extent, pad, stride);
  return pad <= 128 && upper >= -128 && upper <= 127 && stride <= 8 && reach < 255;
}

std::string_view conv_refusal(const GemmProblem& problem) {
  const ConvGeometry& conv = problem.conv;
  const DType dtype = problem.a.dtype;
  if (!axis_fits_im2col(conv.width, conv.out_width, conv.pad_left, conv.stride_w,
                        int64_t{conv.filter_width - 1} * conv.dilation_w) ||
      !axis_fits_im2col(conv.height, conv.out_height, conv.pad_top, conv.stride_h,
                        int64_t{conv.filter_height - 1} * conv.dilation_h)) {
    return "the padding, stride or dilation is beyond TMA's im2col mode";
  }
  if (problem.batch > 1 && conv.channels * size_of(dtype) % kRowBytes != 0) {
    return "a group's channels must fill whole rows of 128 bytes";
  }
  const bool pitched = is_pitch(conv.channels, dtype) && (conv.width == 1 || is_pitch(conv.pixel_stride, dtype)) &&
                       (conv.height == 1 || is_pitch(conv.row_stride, dtype)) &&
                       (conv.images == 1 || is_pitch(conv.image_stride, dtype));
  if (!pitched || !is_aligned(problem.a.data) || !tma_addresses(problem.w, problem.batch, problem.n)) {
    return "pixels and filter taps must be aligned to 16 bytes";
  }
  return {};
}

std::string_view type_refusal(const GemmProblem& problem) {
  const DType dtype = problem.a.dtype;
  if (dtype == DType::f32 && (problem.is_packed || problem.precision == Precision::full)) {
    return "the tensor cores have no full-precision fp32";
  }
  if (dtype == DType::i8 && problem.k > kMaxExactInt8) return "int32 sums could overflow";
  if (!problem.is_packed) return {};
  if (problem.packed.layout != WeightLayout::fragments) return "the weight is not packed in fragments";
  if (problem.packed.format == WeightFormat::mxfp4 && dtype == DType::f16) return "mxfp4 exceeds the range of fp16";
  if (problem.packed.gated && !problem.gated()) return "the weight was packed for swiglu";
  if (problem.epilogue.row_scale.data != nullptr) return "packed weights take no row scales";
  return {};
}

}  // namespace

bool tma_addresses(const MatrixRef& matrix, int64_t batch, int64_t rows) {
  return matrix.col_stride == 1 && is_aligned(matrix.data) &&
         (rows == 1 || is_pitch(matrix.row_stride, matrix.dtype)) &&
         (batch == 1 || matrix.batch_stride == 0 || is_pitch(matrix.batch_stride, matrix.dtype));
}

std::string_view refusal_of(const GemmProblem& problem, const DeviceFacts& device) {
  if (device.architecture != 90) return "it needs a Hopper GPU";
  if (problem.k == 0) return "there is nothing to multiply";
  const double tiles = static_cast<double>(problem.batch) * static_cast<double>(ceil_div(problem.m, 16) + 1) *
                       static_cast<double>(ceil_div(problem.n, 64) + 1);
  if (std::max({problem.m, problem.n, problem.k}) > kMaxExtent || tiles > kMaxExtent / 2.0) {
    return "its coordinates are 32-bit";
  }
  if (const std::string_view reason = type_refusal(problem); !reason.empty()) return reason;
  const EpilogueParams& epilogue = problem.epilogue;
  if (epilogue.out.col_stride != 1 || (epilogue.residual.data != nullptr && epilogue.residual.col_stride != 1)) {
    return "rows of the output and the residual must be dense";
  }
  if (problem.is_conv) return conv_refusal(problem);
  if (!is_loadable(problem, problem.a, problem.m) ||
      (!problem.is_packed && !is_loadable(problem, problem.w, problem.n))) {
    return "rows must be dense and aligned to 16 bytes";
  }
  return {};
}

ProblemKey shape_of(const GemmProblem& problem, const DeviceFacts& device, const ClusterCounts& clusters) {
  const EpilogueParams& epilogue = problem.epilogue;
  ProblemKey shape{.batch = problem.batch, .m = problem.m, .n = problem.n, .tap_k = problem.k, .type = problem.a.dtype};
  shape.packed = problem.is_packed;
  shape.conv = problem.is_conv;
  shape.gated = problem.gated();
  if (problem.is_conv) {
    shape.tap_k = problem.conv.channels;
    shape.taps = problem.k / shape.tap_k;
    shape.a_straddles = problem.conv.pixel_stride * size_of(shape.type) % kRowBytes != 0;
  } else {
    shape.a_transposed = !tma_addresses(problem.a, problem.batch, problem.m);
    shape.a_straddles = straddles(problem.a);
  }
  if (problem.is_packed) {
    shape.format = problem.packed.format;
    shape.promotes = problem.packed.block_scales != nullptr;
    shape.must_defer = shape.gated && !problem.packed.gated;
    shape.can_defer = !problem.packed.gated;
  } else {
    shape.promotes = shape.type == DType::e4m3 && problem.precision == Precision::full;
    shape.w_transposed = !tma_addresses(problem.w, problem.batch, problem.n);
    shape.w_straddles = straddles(problem.w);
    const bool batched = problem.batch > 1 && problem.w.batch_stride != 0;
    shape.must_defer = shape.gated && (problem.n % 16 != 0 || shape.w_transposed || batched);
  }
  shape.activates = epilogue.activation != Activation::none;
  shape.long_activation = shape.gated || epilogue.activation == Activation::gelu || (shape.activates && shape.packed);
  shape.adds_residual = epilogue.residual.data != nullptr;
  shape.out_bytes = size_of(epilogue.out.dtype);
  // TMA clips a store only at multiples of 16 bytes.
  shape.tma_output =
      shape.out_bytes == 2 && problem.out_cols() % 8 == 0 && tma_addresses(epilogue.out, problem.batch, problem.m);
  shape.batch_invariant = problem.batch_invariant;
  shape.processors = device.processors;
  shape.shared_bytes = device.shared_bytes;
  shape.clusters = clusters;
  shape.memory_bandwidth = device.memory_bandwidth;
  return shape;
}

}  // namespace tilewright::hopper
